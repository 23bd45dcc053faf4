"""Finds the parts of a JSON schema."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

DEFINITIONS = "$defs", "definitions"
_MAPS = "properties", "patternProperties", *DEFINITIONS
_OTHERS = "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"


def subschemas(root: Any) -> Iterator[dict[str, Any]]:
    """The schema and those within it, each before its own parts, which the caller may change meanwhile."""
    unseen = [root]
    while unseen:
        schema = unseen.pop()
        if isinstance(schema, list):
            unseen += schema
        elif isinstance(schema, dict):
            yield schema
            unseen += [schema[name] for name in _OTHERS if name in schema]
            unseen += [list(schema[name].values()) for name in _MAPS if isinstance(schema.get(name), dict)]


def pointer_steps(reference: object) -> list[str] | None:
    """The keys that a `$ref` follows from the root. None if it is not a JSON pointer into the same schema."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    return [step.replace("~1", "/").replace("~0", "~") for step in unquote(reference).split("/")[1:]]


def resolve(root: Schema, reference: object) -> Any:
    """What a `$ref` points to, or None."""
    if (steps := pointer_steps(reference)) is None:
        return None
    found: Any = root
    for step in steps:
        if isinstance(found, list) and step.isascii() and step.isdigit() and len(step) < 9 and int(step) < len(found):
            found = found[int(step)]
        elif isinstance(found, Mapping):
            found = found.get(step)
        else:
            return None
    return found


def list_in(schema: Schema, keyword: str) -> list[Any]:
    """A keyword's list. A client's schema may have anything there."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def map_in(schema: Schema, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}
