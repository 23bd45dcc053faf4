"""Narrows a JSON schema to the replies that are worth making. Every one of those is valid under the original."""

from collections.abc import Iterator, Mapping
from typing import Any

from draftlane.chat.checks import json_object
from draftlane.errors import InvalidRequestError

# One way to space JSON: a model cannot pad, and all the punctuation is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAPS = "properties", "patternProperties", "$defs", "definitions"
_OTHERS = "items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"
_OF_OBJECTS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}


def narrowed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """An object that lists its properties gets no others, unless it says that it may, or schemas are combined."""
    root = json_object("the schema", schema)
    parts = list(_subschemas(root))
    if not any("$id" in part or "id" in part for part in parts):  # with one, a URL may mean a part of this schema
        for reference in (part["$ref"] for part in parts if not str(part.get("$ref", "#")).startswith("#")):
            raise InvalidRequestError(f"a $ref must point within its schema, since none is fetched: {reference!r}")
    if not any(map(_combines, parts)):
        for part in filter(_lists_its_properties, parts):
            part["additionalProperties"] = False
    return root | {"x-guidance": _LAYOUT}


def _subschemas(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    unseen: list[Any] = [root]
    while unseen:
        if isinstance(schema := unseen.pop(), list):
            unseen += schema
        elif isinstance(schema, dict):
            yield schema
            unseen += [schema.get(name) for name in _OTHERS]
            unseen += [list(schema[name].values()) for name in _MAPS if isinstance(schema.get(name), dict)]


def _combines(schema: dict[str, Any]) -> bool:
    """Then one part's properties may be another's extras."""
    has_several = isinstance(parts := schema.get("allOf"), list) and len(parts) > 1
    others = len(schema.keys() & {"$ref", "anyOf", "allOf"}) + bool(schema.keys() & {*_OF_OBJECTS, "items"})
    return has_several or "oneOf" in schema or others > 1


def _lists_its_properties(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() & {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}:
        return False
    return isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
