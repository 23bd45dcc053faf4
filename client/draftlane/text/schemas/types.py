"""Which types of value a schema allows, however it spells that. Some formats write "1" and 1 alike."""

import operator
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from draftlane.text.schemas.walk import Schema, list_in, map_in, resolve

Kinds = frozenset[str]
"""Of JSON's types. Here `number` is one that is not an `integer`."""

ALL_KINDS: Kinds = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))
_BY_CLASS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
# Tools that are written by hand often have a programming language's names.
_BY_NAME = {
    **{kind: {kind} for kind in ALL_KINDS},
    **{name: {"integer", "number"} for name in ("number", "float", "double")},
    **{kind.__name__: {name} for kind, name in _BY_CLASS.items() if kind is not float},
}
_OF_STRINGS = {"minLength", "maxLength", "pattern"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


class Naming(Enum):
    """What a tool's schema says of an argument's name."""

    EXPECTED = auto()  # it lists the name, or says that there may be others
    FORBIDDEN = auto()
    UNMENTIONED = auto()


def kind_of(value: object) -> str:
    return _BY_CLASS.get(type(value), "null")


class SchemaTypes:
    """Answers for the parts of one schema. It raises ValueError once it has taken `most_steps`."""

    def __init__(self, root: Schema, most_steps: int) -> None:
        self._root = root
        self._steps_left = most_steps
        self._kinds: dict[int, tuple[Any, Kinds]] = {}  # by id. The schema is kept, so that its id stays its own.

    def kinds(self, schema: Any) -> Kinds:
        if not isinstance(schema, dict):
            return frozenset() if schema is False else ALL_KINDS
        if id(schema) not in self._kinds:
            self._step()
            self._kinds[id(schema)] = schema, frozenset()  # what a reference to itself adds
            kinds = _own_kinds(schema).intersection(*map(self.kinds, self.conjuncts(schema)))
            for options in _unions(schema):
                kinds &= frozenset().union(*map(self.kinds, options))
            self._kinds[id(schema)] = schema, kinds
        return self._kinds[id(schema)][1]

    def conjuncts(self, schema: Schema) -> list[Any]:
        """The other schemas that a value must also match."""
        referred = [resolve(self._root, schema["$ref"])] if "$ref" in schema else []
        return referred + list_in(schema, "allOf")

    def argument(self, name: str) -> Any:
        """The schema for one property of the root."""
        return self._property(self._root, name) or True

    def _property(self, schema: Any, name: str) -> Any:
        """The schema of one property, or None if the schema says nothing of it."""
        if not isinstance(schema, dict):
            return None
        self._step()
        # No client's regex may run here, so a name that is not listed may be any of the rest.
        rest = [*map_in(schema, "patternProperties").values(), schema.get("additionalProperties")]
        found = [map_in(schema, "properties").get(name, _any_of(rest))]
        found += [self._property(each, name) for each in self.conjuncts(schema)]
        found += [_any_of([self._property(each, name) for each in options]) for options in _unions(schema)]
        return {"allOf": parts} if (parts := [each for each in found if each is not None]) else None

    def naming(self, name: str) -> Naming:
        if self._property(self._root, name) or not self._root.keys() - {"type", "title", "description"}:
            return Naming.EXPECTED
        return Naming.FORBIDDEN if self._root.get("additionalProperties") is False else Naming.UNMENTIONED

    def fits(self, value: Any, schema: Any) -> bool:
        """False only if the value is surely invalid. It looks at types, choices, ranges and the parts of containers."""
        self._step()
        if kind_of(value) not in self.kinds(schema):
            return False
        if not isinstance(schema, dict):
            return True
        return (
            _fits_own_keywords(value, schema)
            and all(self.fits(part, own) for part, own in _parts_of(value, schema))
            and all(self.fits(value, each) for each in self.conjuncts(schema))
            and all(any(self.fits(value, each) for each in options) for options in _unions(schema))
        )

    def _step(self) -> None:
        self._steps_left -= 1
        if self._steps_left < 0:
            raise ValueError("the schema is too complex")


def _unions(schema: Schema) -> list[list[Any]]:
    return [options for keyword in ("anyOf", "oneOf") if (options := list_in(schema, keyword))]


def _any_of(options: list[Any]) -> Any:
    possible = [each for each in options if each is not None and each is not False]
    return {"anyOf": possible} if possible else None


def choices_in(schema: Schema) -> list[Any] | None:
    """The values that its own `const` or `enum` allows."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _own_kinds(schema: Schema) -> Kinds:
    kinds = ALL_KINDS
    if "type" in schema:
        names = list_in(schema, "type") or [schema["type"]]
        kinds = frozenset().union(*(_BY_NAME.get(str(name).lower(), ALL_KINDS) for name in names))
    if (choices := choices_in(schema)) is not None:
        kinds &= frozenset(map(kind_of, choices))
    elif "type" not in schema and schema.keys() & _OF_STRINGS:
        kinds = frozenset(["string"])
    return kinds | {"null"} if schema.get("nullable") is True else kinds


def _fits_own_keywords(value: Any, schema: Schema) -> bool:
    if value is None and schema.get("nullable") is True:
        return True
    if (choices := choices_in(schema)) is not None and value not in choices:
        return False
    if kind_of(value) in ("integer", "number"):
        bounds = [(holds, schema[name]) for name, holds in _BOUNDS.items() if type(schema.get(name)) in (int, float)]
        return all(holds(value, bound) for holds, bound in bounds)
    return not isinstance(value, dict) or all(str(name) in value for name in list_in(schema, "required"))


def _parts_of(value: Any, schema: Schema) -> Iterator[tuple[Any, Any]]:
    """The items or properties of a value, each with its own schema."""
    if isinstance(value, list):
        leading = list_in(schema, "prefixItems") or list_in(schema, "items")
        yield from zip(value, leading, strict=False)
        yield from ((item, schema.get("items")) for item in value[len(leading) :])
    elif isinstance(value, dict):
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        yield from ((item, map_in(schema, "properties").get(name, others)) for name, item in value.items())
