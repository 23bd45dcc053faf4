"""What the tagged formats share in writing a grammar for one tool's arguments. Its schema has been simplified."""

import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from draftlane.text.lark import ANY_TEXT, LarkWriter, either, literal, regex
from draftlane.text.schemas.simplify import LAYOUT, NOTES
from draftlane.text.schemas.types import ALL_KINDS, Kinds, SchemaTypes, choices_in
from draftlane.text.schemas.walk import DEFINITIONS, Schema, list_in, pointer_steps, resolve, subschemas

_IDLE_KEYWORDS = {*NOTES, *DEFINITIONS, *LAYOUT, "$schema", "discriminator", "contentEncoding"}


def has_only(schema: Any, *keywords: str) -> bool:
    """Whether it is a schema with no other keyword that says anything."""
    return isinstance(schema, dict) and schema.keys() <= {*keywords, *_IDLE_KEYWORDS}


class ArgumentRules:
    """Writes the grammar for a call's arguments. Each method that returns a string gives an expression in Lark."""

    def __init__(self, lark: LarkWriter, root: Schema) -> None:
        self.lark = lark
        self.root = root
        self.needs_check = False  # a format sets this if its reader may take a value for another type than was meant
        self._types = SchemaTypes(root, sys.maxsize)  # the size of the schema bounds its work
        self._strings: dict[int, str | None] = {}  # by the id of a schema
        self._by_reference: dict[str, str] = {}
        self._by_text: dict[str, str] = {}
        pointers = [pointer_steps(part["$ref"]) for part in subschemas(root) if "$ref" in part]
        self._can_be_split = all(steps and len(steps) > 1 and steps[0] in DEFINITIONS for steps in pointers)

    def kinds(self, schema: Any) -> Kinds:
        return self._types.kinds(schema)

    def fits(self, value: object, schema: Any) -> bool:
        """Whether a constant, which a format spells in its own way, is valid under the schema."""
        try:
            return SchemaTypes(self.root, most_steps=200).fits(value, schema)
        except ValueError:
            return False

    def root_objects(self) -> list[Any]:
        """The schemas for all the arguments: the root, or if that is only a reference or a union, its parts."""
        options: list[Any] = [self.root]
        if self._can_be_split and has_only(self.root, "type", "anyOf") and list_in(self.root, "anyOf"):
            options = self.root["anyOf"]
        is_reference = [self._can_be_split and has_only(each, "type", "$ref") and "$ref" in each for each in options]
        return [resolve(self.root, x["$ref"]) if does else x for x, does in zip(options, is_reference, strict=True)]

    def properties(self, schema: Any, name_pattern: str) -> dict[str, Any] | None:
        """Returns an object's properties, if it has no others, no rule over several, and only names that the format can
        write.
        """
        if not (self._can_be_split and has_only(schema, "type", "properties", "required", "additionalProperties")):
            return None
        listed = schema.get("properties")
        if not isinstance(listed, dict) or schema.get("additionalProperties") is not False:
            return None
        possible = {name: own for name, own in listed.items() if self.kinds(own)}
        are_listed = all(str(name) in possible for name in list_in(schema, "required"))
        return possible if are_listed and all(re.fullmatch(name_pattern, name) for name in possible) else None

    def map_values(self, schema: Any) -> Any:
        """The schema for the values of an object that may have any keys. None if it is another kind."""
        if not (self._can_be_split and has_only(schema, "type", "additionalProperties")):
            return None
        return values if self.kinds(values := schema.get("additionalProperties", True)) else None

    def in_order(self, items: Mapping[str, str], schema: Schema, separator: str) -> str:
        """The items by name, of which those that the schema does not require may be left out."""
        required = set(map(str, list_in(schema, "required")))
        lead = literal(separator) if separator else ""
        first = ""  # from some item on, if none came before it
        rest = ""  # from some item on, if one did
        for name, item in reversed(list(items.items())):
            own = self.lark.rule(item)
            is_optional = name not in required
            first = self.lark.rule(f"{own} {rest} | {first}" if is_optional and first else f"{own} {rest}")
            rest = self.lark.rule(f"({lead} {own}){'?' * is_optional} {rest}")
        return f"{first}{'?' * required.isdisjoint(items)}" if first else ""

    def repeated(self, item: str, separator: str, schema: Schema | None = None) -> str:
        """An expression that repeats the item as often as an array's schema allows."""
        least = schema.get("minItems", 0) if schema else 0
        most = schema.get("maxItems") if schema else None
        if most == 0:
            return ""
        more = f"({literal(separator)} {item}){{{max(0, least - 1)},{most - 1 if most else ''}}}" if most != 1 else ""
        return f"({item} {more}){'' if least else '?'}"

    def item_schema(self, schema: Any) -> Any:
        """The schema for the items of a plain array. None if it is another kind."""
        if not has_only(schema, "type", "items", "minItems", "maxItems") or isinstance(schema.get("items"), list):
            return None
        if not all(type(schema.get(name, 0)) is int for name in ("minItems", "maxItems")):
            return None
        return items if self.kinds(items := schema.get("items", True)) else None

    def each_option(self, schema: Any, write: Callable[[Any], str]) -> str:
        """Follows a schema that is only a reference or a union, and has `write` do the schemas that it leads to."""
        if schema is True or has_only(schema):
            schema = {"$ref": ""}  # anything may hold anything, so that needs a rule with a name too
        if has_only(schema, "$ref"):
            reference = schema["$ref"]
            if reference not in self._by_reference:
                self._by_reference[reference] = self.lark.new_name()
                body = self.each_option(resolve(self.root, reference), write) if reference else write({})
                self.lark.define(self._by_reference[reference], body)
            return self._by_reference[reference]
        if has_only(schema, "allOf") and len(parts := list_in(schema, "allOf")) == 1:
            return self.each_option(parts[0], write)
        if has_only(schema, "anyOf") and (options := list(filter(self.kinds, list_in(schema, "anyOf")))):
            return either([self.each_option(each, write) for each in options])
        return write(schema)

    def string(self, schema: Any) -> str | None:
        """A terminal for the strings that a schema allows, as they are, with no quotes. None if it allows none."""
        if "string" not in self.kinds(schema):
            return None
        if not isinstance(schema, dict):
            return ANY_TEXT
        if id(schema) not in self._strings:
            self._strings[id(schema)] = None  # what a reference to itself adds
            self._strings[id(schema)] = self._new_string(schema)
        return self._strings[id(schema)]

    def _new_string(self, schema: Schema) -> str | None:
        terms = list(map(self.string, self._types.conjuncts(schema)))
        if options := list_in(schema, "anyOf"):
            terms.append(_union(list(filter(None, map(self.string, options)))))
        if (choices := choices_in(schema)) is not None:
            terms.append(_union([literal(each) for each in choices if isinstance(each, str)]))
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"))
        if isinstance(pattern := schema.get("pattern"), str):
            terms.append(regex(pattern.removeprefix("^").removesuffix("$")))
        if None in terms:
            return None
        limits = [term for term in terms if term and term != ANY_TEXT]
        return self.lark.terminal(" & ".join(limits)) if limits else ANY_TEXT

    def json(self, schema: Any, kinds: Collection[str] = ALL_KINDS) -> str:
        """A part of the tool's schema, as JSON. With `kinds`, only its values of those types."""
        if schema is self.root:
            return self.lark.json(schema)
        part = schema if isinstance(schema, dict) else {"allOf": [schema]}
        if not self.kinds(schema) <= set(kinds):
            part = {"allOf": [part], "type": sorted(kinds)}
        if (text := json.dumps(part)) not in self._by_text:
            self._by_text[text] = self.lark.json({**part, **self._definitions_for(part), **LAYOUT})
        return self._by_text[text]

    def _definitions_for(self, part: Schema) -> dict[str, dict[str, Any]]:
        """The definitions that this part leads to.

        The others are left out, so that the parts of many arguments stay small.
        """
        needed: dict[str, dict[str, Any]] = {}
        unseen = [part]
        while unseen:
            for each in subschemas(unseen.pop()):
                section, name, *_ = pointer_steps(each.get("$ref")) or ("", "")
                definitions = self.root.get(section)
                if isinstance(definitions, dict) and name in definitions and name not in needed.get(section, ()):
                    needed.setdefault(section, {})[name] = definitions[name]
                    unseen.append(definitions[name])
        return needed


def _union(options: Sequence[str]) -> str | None:
    if not options:
        return None
    return ANY_TEXT if ANY_TEXT in options else either(options)
