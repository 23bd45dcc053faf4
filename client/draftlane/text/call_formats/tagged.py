"""What the formats share that write each argument in a syntax of their own, between an opener and a closer.

In a grammar, the shapes that tools usually have get that syntax. Any other value, or object of arguments, is written
as JSON, so that all of a schema is enforced. The readers take both.
"""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

from draftlane.text.call_formats.interface import Call, CallFormat, Schema, literal

_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "x-guidance"}
_DEFINITIONS = "$defs", "definitions"
JSON_STRING = r'"(?:\\.|[^"\\])*(?:"|\\?\Z)'  # one that is left open matches too, or each quote would scan to the end


class Rules(Protocol):
    """The grammar that is being written. Each method gives Lark."""

    def spell(self, marker: str) -> str: ...

    def up_to(self, marker: str) -> str: ...

    def named(self, rule: str) -> str: ...

    def json(self, schema: Schema) -> str:
        """For a part of the tool's schema."""


class TaggedFormat(CallFormat):
    quotes: ClassVar[Mapping[str, str]]  # what opens and closes text in which the closer means nothing
    escaped_in: ClassVar[str] = '"'  # those that a backslash keeps open

    @abstractmethod
    def read_body(self, body: str, schemas: Mapping[str, Schema]) -> list[Call]:
        """Raises ValueError if it holds no calls."""

    @abstractmethod
    def tagged_rule(self, rules: Rules, name: str, schema: Schema) -> str:
        """One call, for a schema that is narrowed."""


def has_only(schema: Schema, *keywords: str) -> bool:
    return schema.keys() <= {*keywords, *_NOTES, *_DEFINITIONS}


def properties(schema: Schema) -> dict[str, Any] | None:
    """Of an object that has no others, and no rule over several."""
    listed = schema.get("properties")
    if not (has_only(schema, "type", "properties", "required", "additionalProperties") and isinstance(listed, dict)):
        return None
    is_closed = schema.get("additionalProperties") is False and schema.get("type", "object") == "object"
    can_be_split = not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema))
    required = schema.get("required", [])
    are_listed = isinstance(required, list) and all(str(name) in listed for name in required)
    are_plain = all(isinstance(each, dict) and re.fullmatch(r"[\w.-]+", name) for name, each in listed.items())
    return listed if is_closed and can_be_split and are_listed and are_plain else None


def alternatives(schema: Schema) -> list[Schema]:
    options = schema.get("anyOf")
    if (
        has_only(schema, "anyOf")
        and isinstance(options, list)
        and options
        and all(isinstance(x, dict) for x in options)
    ):
        return options
    is_list = has_only(schema, "type") and isinstance(schema.get("type"), list) and schema["type"]
    return [{"type": kind} for kind in schema["type"]] if is_list else [schema]


def is_any_string(schema: Schema) -> bool:
    return has_only(schema, "type") and schema.get("type") == "string"


def words(schema: Schema) -> list[str]:
    """If it is a choice among strings that no format would have to escape."""
    values = (
        schema.get("enum") if has_only(schema, "type", "enum") and schema.get("type", "string") == "string" else None
    )
    are_words = isinstance(values, list) and all(isinstance(x, str) and re.fullmatch(r"[\w ./-]+", x) for x in values)
    return values if are_words and values else []


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def in_order(rules: Rules, items: Mapping[str, str], schema: Schema, separator: str) -> str:
    """The items by name, of which those that the schema does not require may be left out."""
    required, first, rest = set(map(str, schema.get("required", ()))), "", ""
    is_optional, lead = True, literal(separator) if separator else ""
    for name, item in reversed(list(items.items())):
        item, may_lack = rules.named(item), name not in required
        first = rules.named(f"{item} {rest} | {first}" if may_lack and first else f"{item} {rest}")
        rest, is_optional = rules.named(f"({lead} {item}){'?' * may_lack} {rest}"), is_optional and may_lack
    return f"{first}{'?' * is_optional}" if first else ""


def with_definitions(part: Schema, root: Schema) -> dict[str, Any]:
    needed = ("x-guidance", *_DEFINITIONS) if "$ref" in json.dumps(part) else ("x-guidance",)
    return {**part, **{name: root[name] for name in needed if name in root}}


def loosened(schema: Schema) -> dict[str, Any]:
    """For a tool that is not strict: its arguments' names, and which are strings."""
    if not isinstance(listed := schema.get("properties"), dict):
        return {"type": "object"}
    kinds = {
        name: {"type": "string"} if isinstance(x, dict) and x.get("type") == "string" else {}
        for name, x in listed.items()
    }
    return {"type": "object", "properties": kinds}
