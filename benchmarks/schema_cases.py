"""Fifty varied schemas, each with a request that suits it, and grammars that must be refused."""

import json
from typing import Any

from draftlane import ChatOptions, Message, Reply, Request, Sampling, StructuredOutput, Tool

Schema = dict[str, Any]


def _object(optional: str = "", /, **properties: Schema) -> Schema:
    required = [name for name in properties if name not in optional.split()]
    return {"type": "object", "properties": properties, "required": required}


def _list(items: Schema, **bounds: int) -> Schema:
    return {"type": "array", "items": items, **bounds}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _any_of(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _enum(*values: object) -> Schema:
    return {"enum": list(values)}


def _pattern(pattern: str) -> Schema:
    return {"type": "string", "pattern": pattern}


TEXT, INTEGER, NUMBER, FLAG, NULL = ({"type": name} for name in ("string", "integer", "number", "boolean", "null"))
_POINT = _object(x=NUMBER, y=NUMBER)
_ADDRESS = _object(street=TEXT, city=TEXT)
_CIRCLE = _object(kind={"const": "circle"}, radius=NUMBER)
_SQUARE = _object(kind={"const": "square"}, side=NUMBER)
_SUM = _object(operator=_enum("+", "*"), left=_ref("term"), right=_ref("term"))

SCHEMAS: dict[str, tuple[str, Schema]] = {
    "flat": ("Describe Mars.", _object(name=TEXT, moons=INTEGER, is_rocky=FLAG)),
    "optional": ("Name a river.", _object("length_km country", name=TEXT, length_km=NUMBER, country=TEXT)),
    "all optional": ("Set the volume to 7.", _object("volume muted", volume=INTEGER, muted=FLAG)),
    "empty": ("Ping the server.", _object()),
    "nested": ("Describe a bakery in Lyon.", _object(name=TEXT, address=_ADDRESS)),
    "deeply nested": ("Serve on port 8080.", _object(app=_object(server=_object(http=_object(port=INTEGER))))),
    "list of text": ("List three fruits.", _object(fruits=_list(TEXT))),
    "list of objects": ("List two metals.", _object(metals=_list(_object(name=TEXT, symbol=TEXT)))),
    "matrix": ("Give the 2 by 2 identity matrix.", _object(rows=_list(_list(INTEGER)))),
    "tuple": (
        "Give gold's symbol and number.",
        _object(pair={"type": "array", "prefixItems": [TEXT, INTEGER], "items": False}),
    ),
    "map": ("Count the legs of a dog and a bird.", _object(legs={"type": "object", "additionalProperties": INTEGER})),
    "map by pattern": (
        "Set PORT to 80.",
        {"type": "object", "patternProperties": {"^[A-Z]+$": TEXT}, "additionalProperties": False},
    ),
    "open object": ("Describe a cat in two fields.", {"type": "object"}),
    "any value": ("Give the answer to 6 times 7.", _object(answer={})),
    "odd names": ("Give a price in euros.", _object(**{"prix (€)": NUMBER, 'say "hi"': TEXT, "a/b": FLAG})),
    "annotated": ("Name a colour.", _object(colour=TEXT | {"title": "Colour", "default": "red", "examples": ["blue"]})),
    "ref": ("Give a line from (0, 0) to (3, 4).", _object(start=_ref("p"), end=_ref("p")) | {"$defs": {"p": _POINT}}),
    "ref at the root": ("Give the point (1, 2).", {"$ref": "#/$defs/p", "$defs": {"p": _POINT}}),
    "chain of refs": (
        "Give a box's weight.",
        _object(box=_ref("a")) | {"$defs": {"a": _object(kg=_ref("b")), "b": NUMBER}},
    ),
    "definitions": ("Give an address.", _object(to={"$ref": "#/definitions/a"}) | {"definitions": {"a": _ADDRESS}}),
    "ref to a property": ("Give two cities.", _object(first=TEXT, second={"$ref": "#/properties/first"})),
    "tree": ("Give a folder src with two empty folders in it.", _object(name=TEXT, children=_list({"$ref": "#"}))),
    "linked list": (
        "Link the numbers 1 and 2, and then end.",
        _object(value=INTEGER, next=_any_of({"$ref": "#"}, NULL)),
    ),
    "expression": ("Write 1 + 2 * 3.", _object(sum=_ref("term")) | {"$defs": {"term": _any_of(NUMBER, _SUM)}}),
    "mutual recursion": (
        "Give a menu File with one item, Open.",
        _object(menu=_ref("menu"))
        | {
            "$defs": {
                "menu": _object(title=TEXT, items=_list(_ref("item"))),
                "item": _object("submenu", label=TEXT, submenu=_ref("menu")),
            }
        },
    ),
    "nullable": ("Give the capital of Antarctica.", _object(capital=_any_of(TEXT, NULL))),
    "list of types": ("Give an order's id.", _object(id={"type": ["string", "integer"]})),
    "union": ("Give a circle of radius 2.", _object(shape=_any_of(_CIRCLE, _SQUARE))),
    "tagged oneOf": ("Give a square of side 3.", _object(shape={"oneOf": [_CIRCLE, _SQUARE]})),
    "list of unions": ("Give one circle and one square.", _object(shapes=_list(_any_of(_CIRCLE, _SQUARE)))),
    "union at the root": ("Say that it worked.", _any_of(_object(result=TEXT), _object(error=TEXT, code=INTEGER))),
    "allOf": ("Name a dog and give its age.", {"allOf": [_object(name=TEXT), _object(age=INTEGER)]}),
    "enum": ("Classify: I loved it!", _object(sentiment=_enum("positive", "neutral", "negative"))),
    "mixed enum": ("Pick a level.", _object(level=_enum(1, 2.5, "max", None, True))),
    "enum of prefixes": ("Pick the slowest speed.", _object(speed=_enum("fast", "faster", "fastest", "f"))),
    "long enum": ("Pick gate 42.", _object(gate=_enum(*(f"gate-{number}" for number in range(80))))),
    "constants": ("Give the header.", _object(version={"const": 2}, tags={"const": ["a", {"b": None}]})),
    "list of enums": ("List the weekend.", _object(days=_list(_enum("Fri", "Sat", "Sun", "Mon"), maxItems=4))),
    "postcode": ("Give a US postcode.", _object(zip=_pattern("^[0-9]{5}(-[0-9]{4})?$"))),
    "colour": ("Give red in hex.", _object(hex=_pattern("^#[0-9a-f]{6}$"))),
    "version": ("Give a version number.", _object(version=_pattern(r"^v\d+\.\d+\.\d+$"))),
    "unanchored pattern": ("Name a Python file.", _object(file=_pattern(r"\.py$"))),
    "date and time": (
        "When did 2020 begin?",
        _object(day=TEXT | {"format": "date"}, at=TEXT | {"format": "date-time"}),
    ),
    "ids": ("Make up a host.", _object(id=TEXT | {"format": "uuid"}, ip=TEXT | {"format": "ipv4"})),
    "integer range": ("Rate a good film.", _object(stars=INTEGER | {"minimum": 1, "maximum": 5})),
    "negative range": ("How cold is a freezer?", _object(celsius=INTEGER | {"minimum": -40, "exclusiveMaximum": -9})),
    "number range": ("Give the chance of heads.", _object(chance=NUMBER | {"exclusiveMinimum": 0, "maximum": 1})),
    "multiple": ("How many eggs are in 3 dozen?", _object(eggs=INTEGER | {"multipleOf": 12})),
    "text lengths": (
        "Give a motto.",
        _object(code=TEXT | {"minLength": 3, "maxLength": 3}, motto=TEXT | {"maxLength": 40}),
    ),
    "list lengths": ("List some primes.", _object(primes=_list(INTEGER, minItems=4, maxItems=6))),
}

_DOUBLING = {f"d{n}": {"allOf": [_any_of(_ref(f"d{n + 1}"), {"minimum": n})] * 3} for n in range(40)}
EXPLOSIVE: dict[str, dict[str, Any]] = {
    "50,000 enum values": {"json": _enum(*(f"value {n}" for n in range(50_000)))},
    "a schema 5,000 deep": {"json": '{"items": ' * 5000 + "{}" + "}" * 5000},
    "a regex 50,000 deep": {"regex": "(" * 50_000 + "a" + ")" * 50_000},
    "a grammar 50,000 deep": {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "unions that multiply": {"json": {"$defs": _DOUBLING | {"d40": {}}, **_ref("d0")}},
    "a schema that is only itself": {"json": {"$ref": "#"}},
    "nested repeats": {"regex": "((((a{1000}){1000}){1000}){1000})"},
    "an ambiguous grammar": {"grammar": "start: s\ns: s s | s s s | s s s s | /./"},
}


def requests_for_schema(name: str, sampling: Sampling) -> list[Request]:
    """Two requests for a schema: one with it as a format, and one with it as a forced tool."""
    question, schema = SCHEMAS[name]
    tool = Tool("answer", parameters=schema)
    terms = dict[str, Any](max_tokens=512, sampling=sampling)
    return [
        Request(
            [Message("user", f"{question} Reply in JSON.")], structured_output=StructuredOutput(json=schema), **terms
        ),
        Request([Message("user", question)], chat=ChatOptions(tools=[tool], tool_choice=tool), **terms),
    ]


def value_of(reply: Reply) -> Any:
    return json.loads(reply.tool_calls[0].arguments if reply.finish_reason == "tool_calls" else reply.text)
