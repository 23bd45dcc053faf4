"""Rewrites a JSON schema as one that llguidance can enforce.

Each step either keeps the meaning or narrows it, so that every reply is valid under the original. A keyword for which
there is no such step is dropped, and then the finished reply has to be checked.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftlane.chat.checks import json_object
from draftlane.errors import InvalidRequestError
from draftlane.text.schemas.formats import FORMATS, STANDARD_FORMATS
from draftlane.text.schemas.patterns import translate
from draftlane.text.schemas.walk import Schema, list_in, map_in, resolve, subschemas

# One way to space JSON: a model cannot pad, and all the punctuation is forced.
LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
NOTES = frozenset(("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"))

_UNENFORCED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_OF_OBJECTS = {"properties", "patternProperties", "additionalProperties", "required", "minProperties"}
_OF_STRINGS = {"type", "pattern", "minLength", "maxLength"}
_LARGEST_BOUND = 2**53  # llguidance cannot write a regex for a range that is much wider


@dataclass(frozen=True)
class Simplified:
    schema: dict[str, Any]
    needs_check: bool  # it allows some replies that the original does not


def simplify(schema: Schema) -> Simplified:
    root = json_object("the schema", schema)
    _refuse_remote_references(root)
    simplifier = _Simplifier(root)
    for part in subschemas(root):
        simplifier.rewrite(part)
    parts = list(subschemas(root))
    for part in parts:
        if isinstance(reference := part.get("$ref"), str) and resolve(root, reference) is None:
            part["$ref"] = reference.replace("/oneOf/", "/anyOf/")
    if not any(map(_combines, parts)):
        for part in filter(_lists_its_properties, parts):
            part["additionalProperties"] = False
    return Simplified(root | LAYOUT, simplifier.needs_check)


def _refuse_remote_references(root: dict[str, Any]) -> None:
    parts = list(subschemas(root))
    if not any("$id" in part or "id" in part for part in parts):  # with one, a URL may mean a part of this schema
        for reference in (part["$ref"] for part in parts if not str(part.get("$ref", "#")).startswith("#")):
            raise InvalidRequestError(f"a $ref must point within its schema, since none is fetched: {reference!r}")


class _Simplifier:
    def __init__(self, root: dict[str, Any]) -> None:
        self.needs_check = False
        self._root = root
        self._translated: set[int] = set()  # the ids of the parts whose patterns are ours

    def rewrite(self, part: dict[str, Any]) -> None:
        _drop_what_is_always_true(part)
        if part.get("not") in ({}, True):
            part.clear()
            part["allOf"] = [False]
        self._rewrite_names(part)
        self._rewrite_one_of(part)
        self._rewrite_string(part)
        self._rewrite_bounds(part)
        for keyword in (*_UNENFORCED, *(() if _can_count_properties(part) else ("minProperties", "maxProperties"))):
            if keyword in part:
                del part[keyword]
                self.needs_check = True

    def _rewrite_names(self, part: dict[str, Any]) -> None:
        """A map whose keys are a few names becomes an object with those. One with a pattern for them gets that."""
        names = part.get("propertyNames")
        if isinstance(names, dict) and names.keys() - NOTES == {"$ref"}:
            names = resolve(self._root, names["$ref"])
        if not isinstance(names, dict) or part.keys() & {"properties", "patternProperties"}:
            return
        values = part.get("additionalProperties", True)
        keywords = names.keys() - NOTES - {"type"}
        if keywords in ({"enum"}, {"const"}):
            listed = [name for name in (*list_in(names, "enum"), names.get("const")) if isinstance(name, str)]
            part["properties"] = dict.fromkeys(listed, self._defined(values))
        elif "pattern" in keywords or str(names.get("format")) in FORMATS:
            part["patternProperties"] = {names.get("pattern") or f"^(?:{FORMATS[names['format']]})$": values}
            self.needs_check |= len(keywords) > 1
        else:
            return
        part["additionalProperties"] = False
        del part["propertyNames"]

    def _defined(self, schema: Any) -> Any:
        """A reference to a schema, which is moved among the definitions, so that many places can have it."""
        definitions = self._root.setdefault("$defs", {})
        if not (isinstance(schema, dict) and isinstance(definitions, dict)):
            return schema
        for part in subschemas(schema):
            self.rewrite(part)
        name = f"values of map {len(definitions)}"
        definitions[name] = schema
        return {"$ref": f"#/$defs/{name.replace(' ', '%20')}"}

    def _rewrite_one_of(self, part: dict[str, Any]) -> None:
        if "oneOf" not in part:
            return
        options = part.pop("oneOf")
        self.needs_check |= not (isinstance(options, list) and self._are_told_apart(options, part))
        if "anyOf" in part:
            part["allOf"] = [*list_in(part, "allOf"), {"anyOf": options}]
        else:
            part["anyOf"] = options

    def _are_told_apart(self, options: list[Any], union: dict[str, Any]) -> bool:
        """Whether some property has other values in each option. Where it has a default, it is made required."""
        objects = [resolve(self._root, x["$ref"]) if isinstance(x, dict) and "$ref" in x else x for x in options]
        if not (objects and all(isinstance(each, dict) and each.get("type") == "object" for each in objects)):
            return False
        tag = map_in(union, "discriminator").get("propertyName")
        if not isinstance(tag, str):
            tag = next((name for name in map(str, list_in(objects[0], "required")) if _tags(objects[0], name)), "")
        tags = [_tags(each, tag) for each in objects]
        if not all(tags) or len(set().union(*tags)) < sum(map(len, tags)):
            return False
        for each in objects:
            if tag not in list_in(each, "required"):
                each["required"] = [tag, *list_in(each, "required")]
        return True

    def _rewrite_string(self, part: dict[str, Any]) -> None:
        if id(part) in self._translated:
            return
        name = str(part.pop("format", ""))
        regexes = []
        if isinstance(pattern := part.get("pattern"), str):
            regexes += self._translate(pattern)
        if name in STANDARD_FORMATS or (name in FORMATS and not regexes):
            regexes.append(FORMATS[name])
        if regexes:
            first, *others = ({"pattern": f"^(?:{regex})$"} for regex in regexes)
            part |= first | ({"allOf": [*list_in(part, "allOf"), *others]} if others else {})
            self._translated.update(map(id, others))
        if by_pattern := map_in(part, "patternProperties"):
            translations = [self._translate(key) for key in by_pattern]
            self.needs_check |= any(each[1:] for each in translations)
            keys = (f"^(?:{each[0]})$" for each in translations)
            part["patternProperties"] = dict(zip(keys, by_pattern.values(), strict=True))
        self._translated.add(id(part))

    def _translate(self, pattern: str) -> list[str]:
        translation = translate(pattern)
        self.needs_check |= not translation.is_exact
        return translation.regexes

    def _rewrite_bounds(self, part: dict[str, Any]) -> None:
        for keywords, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
            for keyword in keywords:
                with suppress(KeyError, TypeError):
                    if sign * part[keyword] > _LARGEST_BOUND:
                        part[keyword] = sign * _LARGEST_BOUND


def _drop_what_is_always_true(part: dict[str, Any]) -> None:
    names = part.get("propertyNames")
    is_idle = {
        "propertyNames": names is True or (isinstance(names, dict) and _is_any_string(names)),
        "uniqueItems": not part.get("uniqueItems") or part.get("maxItems") in (0, 1),
        "not": part.get("not") is False,
        "minProperties": part.get("minProperties") == 0,
        "unevaluatedProperties": part.get("unevaluatedProperties") in (True, {}),
        "unevaluatedItems": part.get("unevaluatedItems") in (True, {}),
    }
    for keyword in filter(is_idle.get, is_idle):
        part.pop(keyword, None)


def _can_count_properties(part: Schema) -> bool:
    """Whether llguidance can enforce a limit on the number of properties.

    It can if all that are listed are required, or if a closed object needs or allows one more.
    """
    required = set(map(str, list_in(part, "required")))
    if map_in(part, "properties").keys() <= required:
        return True
    is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
    one_more = len(required) + 1
    return (
        is_closed
        and part.get("minProperties", 0) in range(one_more + 1)
        and part.get("maxProperties") in (None, one_more)
    )


def _is_any_string(schema: Schema) -> bool:
    return schema.keys() <= {"type", *NOTES} and schema.get("type", "string") == "string"


def _tags(option: Schema, name: str) -> set[str | float]:
    """The values that an object allows for a property, if those are a few strings or numbers."""
    own = map_in(map_in(option, "properties"), name)
    values = [own["const"]] if "const" in own else list_in(own, "enum")
    return set(values) if all(isinstance(value, str | int | float) for value in values) else set()


def _combines(schema: Schema) -> bool:
    """Whether one part's properties may be another's extras. Then no object is closed."""
    parts = [each for each in list_in(schema, "allOf") if isinstance(each, dict) and not each.keys() <= _OF_STRINGS]
    others = len(schema.keys() & {"$ref", "anyOf"}) + bool(schema.keys() & {*_OF_OBJECTS, "items"})
    return len(parts) + others > 1


def _lists_its_properties(schema: Schema) -> bool:
    """Whether an object lists its properties. Such an object gets no others, unless it says that it may."""
    listed = schema.get("properties")
    required = schema.get("required", [])
    if schema.keys() & {"additionalProperties", "patternProperties", "minProperties", "const", "enum"}:
        return False
    return isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required)
