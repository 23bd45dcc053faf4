"""Qwen3.5 and Qwen3-Coder: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

A string has no quotes, so only the tool's schema tells "1" from 1.
"""

import json
import re
from collections.abc import Mapping
from typing import ClassVar

from draftlane.text.call_formats import tagged
from draftlane.text.call_formats.interface import Call, Repeat, Schema, Spell, literal

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as its template writes them
_KINDS = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, list: {"array"}, dict: {"object"}}


class Qwen3Xml(tagged.TaggedFormat):
    name, opener, closer = "qwen3_coder", "<tool_call>", "</tool_call>"
    quotes: ClassVar[Mapping[str, str]] = {"<parameter=": "</parameter>", '"': '"'}

    def is_written_by(self, template_text: str) -> bool:
        return all(tag in template_text for tag in (self.opener, "<function=", "<parameter="))

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        rest = rf'"\n" call "\n" {spell(self.closer)}'
        return rest + more(rf'"\n" {spell(self.opener)} {rest}')

    def tagged_rule(self, rules: tagged.Rules, name: str, schema: Schema) -> str:
        if (listed := tagged.properties(schema)) is None:
            inside = rf'{rules.json(schema)} "\n"'
        else:
            items = {
                key: rf'{literal(f"<parameter={key}>")} "\n" {_value(rules, own)} "\n"' for key, own in listed.items()
            }
            inside = tagged.in_order(rules, items, schema, "")
        return rf'{literal(f"<function={name}>")} "\n" {inside} "</function>"'

    def read_body(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        if not (found := _FUNCTION.fullmatch(body.strip())):
            raise ValueError("not a call")
        name, inside, end, arguments = found[1], found[2].rstrip(), 0, {}
        if inside.lstrip().startswith("{"):
            return [(name, inside.lstrip())]
        listed = schemas.get(name, {}).get("properties")
        while parameter := _PARAMETER.match(inside, end):
            schema, end = listed.get(parameter[1]) if isinstance(listed, dict) else None, parameter.end()
            arguments[parameter[1]] = _as_json(parameter[2], schema if isinstance(schema, dict) else {})
        if end < len(inside):
            raise ValueError("not a call")
        return [(name, "{" + ", ".join(f"{literal(key)}: {value}" for key, value in arguments.items()) + "}")]


def _value(rules: tagged.Rules, schema: Schema) -> str:
    options = tagged.alternatives(schema)
    if any(map(tagged.is_any_string, options)):
        return rules.up_to("</parameter>")
    written = (
        tagged.either(list(map(literal, tagged.words(x)))) if tagged.words(x) else rules.json(x) for x in options
    )
    return tagged.either(list(written)) + r' "\n</parameter>"'


def _as_json(text: str, schema: Schema) -> str:
    options = tagged.alternatives(schema)
    types = [each.get("type") for each in options]
    kinds = {str(kind) for each in types for kind in (each if isinstance(each, list) else [each])}
    try:
        value = json.loads(written := _FROM_PYTHON.get(text, text))
    except (ValueError, RecursionError):
        return literal(text)
    if any(text in tagged.words(each) for each in options):
        return literal(text)
    if any(map(tagged.is_any_string, options)):  # all that a grammar has let through must be valid
        is_other = any(tagged.has_only(x, "type") and str(x.get("type")) in _kinds_of(value) for x in options)
        return written if is_other else literal(text)
    return written if isinstance(value, str) or "string" not in kinds or kinds & _kinds_of(value) else literal(text)


def _kinds_of(value: object) -> set[str]:
    return {"null"} if value is None else _KINDS.get(type(value), set())
