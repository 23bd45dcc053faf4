"""Gemma 4: `<|tool_call>call:name{key:<|"|>text<|"|>,other:1}<tool_call|>`. Keys are bare, and nothing is escaped."""

import re
from collections.abc import Mapping
from typing import ClassVar

from draftlane.text.call_formats import tagged
from draftlane.text.call_formats.interface import Call, Repeat, Schema, Spell, literal

_QUOTE = '<|"|>'
_CALL = re.compile(r"call:([^{]+)(\{.*)", re.DOTALL)
_PIECE = re.compile(rf'<\|"\|>(.*?)<\|"\|>|{tagged.JSON_STRING}|(?<=[{{,])([^"<{{}}\[\],:]+):|\bNone\b', re.DOTALL)


class Gemma4(tagged.TaggedFormat):
    name, opener, closer, inner_markers = "gemma4", "<|tool_call>", "<tool_call|>", (_QUOTE,)
    quotes: ClassVar[Mapping[str, str]] = {_QUOTE: _QUOTE, '"': '"'}

    def is_written_by(self, template_text: str) -> bool:
        return self.opener in template_text

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        rest = f"call {spell(self.closer)}"
        return rest + more(f"{spell(self.opener)} {rest}")

    def tagged_rule(self, rules: tagged.Rules, name: str, schema: Schema) -> str:
        return f"{literal(f'call:{name}')} {_value(rules, schema)}"

    def read_body(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        if not (found := _CALL.fullmatch(body.strip())):
            raise ValueError("not a call")
        return [(found[1], _PIECE.sub(_as_json, found[2]))]


def _value(rules: tagged.Rules, schema: Schema) -> str:
    quote, items = rules.spell(_QUOTE), schema.get("items")
    if (options := tagged.alternatives(schema)) != [schema]:
        return tagged.either([_value(rules, each) for each in options])
    if tagged.is_any_string(schema):
        return f"{quote} {rules.up_to(_QUOTE)}"
    if choices := tagged.words(schema):
        return f"{quote} {tagged.either(list(map(literal, choices)))} {quote}"
    if (listed := tagged.properties(schema)) is not None:  # its template sorts them
        pairs = {key: f"{literal(f'{key}:')} {_value(rules, listed[key])}" for key in sorted(listed, key=str.lower)}
        return f'"{{" {tagged.in_order(rules, pairs, schema, ",")} "}}"'
    if tagged.has_only(schema, "type", "items") and schema.get("type") == "array" and isinstance(items, dict):
        item = rules.named(_value(rules, items))
        return f'"[" ({item} ("," {item})*)? "]"'
    return rules.json(schema)


def _as_json(piece: re.Match[str]) -> str:
    if piece[1] is not None:
        return literal(piece[1])
    return f"{literal(piece[2].strip())}:" if piece[2] else "null" if piece[0] == "None" else piece[0]
