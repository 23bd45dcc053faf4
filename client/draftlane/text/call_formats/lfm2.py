"""LFM2: `<|tool_call_start|>[name(key="text", other=1), ...]<|tool_call_end|>`, as in Python."""

import json
import re
from collections.abc import Mapping
from typing import ClassVar

from draftlane.text.call_formats import tagged
from draftlane.text.call_formats.interface import Call, Repeat, Schema, Spell, literal

# Python's own parser would refuse names such as get-time, and keys such as from.
_STRINGS = tagged.JSON_STRING + "|" + tagged.JSON_STRING.replace('"', "'")
_PIECE = re.compile(rf"(?P<text>{_STRINGS})|(?P<word>[\w.-]+)(?P<then>\(\*\*|[(=])?|\)", re.DOTALL)
_ESCAPE = re.compile(r'\\(["\\/bfnrtu])|\\x([0-9a-fA-F]{2})|\\(\')|([\\"])')
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}


class Lfm2(tagged.TaggedFormat):
    name, opener, closer = "lfm2", "<|tool_call_start|>", "<|tool_call_end|>"
    quotes: ClassVar[Mapping[str, str]] = {'"': '"', "'": "'"}
    escaped_in = "\"'"
    preamble = """
        {%- set _own = namespace(messages=[]) -%}
        {%- for message in messages -%}
            {%- set _text -%}
                {{- message.content -}}
                {%- for call in message.tool_calls or [] -%}
                    {{- ("<|tool_call_start|>[" if loop.first else ", ") ~ call.function.name ~ "(" -}}
                    {%- for key, value in call.function.arguments.items() -%}
                        {{- ", " * (not loop.first) ~ key ~ "=" ~ value | tojson -}}
                    {%- endfor -%}
                    {{- ")" ~ "]<|tool_call_end|>" * loop.last -}}
                {%- endfor -%}
            {%- endset -%}
            {%- set _own.messages = _own.messages + [dict(message, content=_text)] -%}
        {%- endfor -%}
        {%- set messages = _own.messages -%}"""

    def is_written_by(self, template_text: str) -> bool:
        return any(sign in template_text for sign in (self.opener, "<|tool_list_start|>", "List of tools: ["))

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        return '"[" call' + more('", " call') + f' "]" {spell(self.closer)}'

    def tagged_rule(self, rules: tagged.Rules, name: str, schema: Schema) -> str:
        if (listed := tagged.properties(schema)) is None:
            return f'{literal(f"{name}(**")} {rules.json(schema)} ")"'
        items = {key: f"{literal(f'{key}=')} {rules.json(own)}" for key, own in listed.items()}
        return f'{literal(f"{name}(")} {tagged.in_order(rules, items, schema, ", ")} ")"'

    def read_body(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        closing = ")"

        def as_json(piece: re.Match[str]) -> str:
            nonlocal closing
            if text := piece["text"]:
                return literal(json.loads(f'"{_ESCAPE.sub(_as_json_escape, text[1:-1])}"', strict=False))
            if not (word := piece["word"]):
                return closing
            if piece["then"] in ("(", "(**"):
                closing = "}}" if piece["then"] == "(" else "}"
                return f'{{"name": {literal(word)}, "arguments": ' + "{" * (len(closing) - 1)
            return f"{literal(word)}: " if piece["then"] else _FROM_PYTHON.get(word, word)

        return self.read_json("", _PIECE.sub(as_json, body.strip()))


def _as_json_escape(found: re.Match[str]) -> str:
    """Any other backslash is itself, as in Python."""
    return found[0] if found[1] else f"\\u00{found[2]}" if found[2] else found[3] or f"\\{found[4]}"
