"""Random schemas for a tool, spelt in all the ways that programs spell them, each with arguments that it allows."""

_PIECES = [
    "a",
    "é",
    " ",
    "\n",
    '"',
    "'",
    "94110",
    "true",
    "None",
    "1.5",
    "<b>",
    ", ",
    ":",
    "{",
    "}",
    "[",
    "]",
    "(",
    "\\d",
]
_WHOLE = ['"use strict"', "94110", "null", "['x']", '{"a": 1}', "a\\nb", "it's", "", "\n", "x </parameter> y"]


def _text(generator):
    if generator.random() < 0.4:
        return generator.choice(_WHOLE)
    return "".join(generator.choices(_PIECES, k=generator.randrange(1, 6)))


def _plain(generator, depth):
    kind = generator.choice(
        ["string"] * 4 + ["integer", "number", "boolean", "null"] + ["array", "object"] * (depth < 2)
    )
    if kind == "string":
        text = _text(generator)
        limits = [{}, {"minLength": len(text)}, {"maxLength": len(text) + 1}, {"pattern": "^[^#]*$"}]
        return {"type": "string"} | generator.choice(limits), text
    if kind == "array":
        schema, value = _plain(generator, depth + 1)
        return {"type": "array", "items": schema}, [value] * generator.randrange(3)
    if kind == "object":
        return _object(generator, depth + 1, {})
    values = {"integer": [0, -7, 2**40], "number": [1.5, -0.25, 3], "boolean": [True, False], "null": [None]}
    return {"type": kind}, generator.choice(values[kind])


def _respelt(generator, schema, value, definitions):
    """A union never pairs a string with another type: the XML format writes those alike."""
    other = {"const": "other"} if isinstance(value, str) else {"type": "array", "minItems": 9}
    name = f"d{len(definitions)}"
    spellings = [schema, schema, {"allOf": [schema]}, {"oneOf": [other, schema]}, {"anyOf": [schema, other]}]
    spellings += [{"$ref": f"#/$defs/{name}"}, schema | {"type": [schema["type"]]}]
    spellings += [{"const": value}, {"enum": [value]}] * isinstance(value, str | bool)
    if "$ref" in (chosen := generator.choice(spellings)):
        definitions[name] = schema
    return chosen


def _object(generator, depth, definitions):
    names = sorted(generator.sample(["a", "b", "from", "file-path", "x1"], generator.randrange(4)))
    parts = {name: _plain(generator, depth) for name in names}
    listed = {name: part[0] if depth else _respelt(generator, *part, definitions) for name, part in parts.items()}
    required = [name for name in names if generator.random() < 0.5]
    value = {name: parts[name][1] for name in names if name in required or generator.random() < 0.7}
    return {"type": "object", "properties": listed, "required": required}, value


def random_arguments(generator):
    schema, value = _object(generator, 0, definitions := {})
    return schema | ({"$defs": definitions} if definitions else {}), value
