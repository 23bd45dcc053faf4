"""Schemas as pydantic and zod emit them. Each is served, and any reply that would get a 200 is valid."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import random
import re
import uuid
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from draftlane import ChatOptions, Message, Request, StructuredOutput, Tool
from draftlane.text.call_parser import CallParser
from draftlane.text.schemas.checker import SchemaChecker
from tests.support.formats import encoder
from tests.support.grammars import Walker
from tests.support.templates import LIKE

ASKED = [Message("user", "Hi!")]


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    children: list["Tree"] = Field(max_length=1)


Colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
Point = collections.namedtuple("Point", ["x", "y"])
_NAMED = ["UUID1", "UUID4", "AnyUrl", "HttpUrl", "Base64Str", "SecretStr", "ByteSize", "Json", "JsonValue"]
_NAMED += ["AwareDatetime", "IPvAnyAddress", "IPvAnyNetwork", "PositiveFloat", "NegativeInt", "FilePath"]
PYDANTIC = {name: getattr(pydantic, name) for name in _NAMED} | {
    "set": set[bool],
    "frozenset": frozenset[Colour],
    "Path": Path,
    "bytes": bytes,
    "UUID": uuid.UUID,
    "Decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    "Fraction": fractions.Fraction,
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "IPv4Address": ipaddress.IPv4Address,
    "IPv6Address": ipaddress.IPv6Address,
    "IPv4Network": ipaddress.IPv4Network,
    "Pattern": re.Pattern,
    "tuple": tuple[int, bool],
    "namedtuple": Point,
    "deque": collections.deque[bool],
    "keyed by enum": dict[Colour, bool],
    "keyed by UUID": dict[uuid.UUID, bool],
    "keyed by pattern": dict[Annotated[str, Field(pattern="^[a-z]$")], bool],
    "short dict": Annotated[dict[str, bool], Field(min_length=1, max_length=2)],
    "pattern": Annotated[str, Field(pattern=r"\d-\w", max_length=8)],
    "multiple": Annotated[float, Field(multiple_of=0.5, gt=0)],
    "optional": Cat | None,
    "discriminated": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursive": Tree,
    "any": Any,
}
# pydantic asks more of these than their schemas say: a file that exists, a host, a regex that compiles, and so on.
SAYS_LESS = {"AnyUrl", "HttpUrl", "Base64Str", "ByteSize", "Json", "FilePath", "Pattern", "keyed by pattern"}
SAYS_LESS |= {"Decimal", "money", "Fraction", "IPv4Network", "IPvAnyNetwork", "timedelta", "multiple"}
MODELS = {name: pydantic.create_model("Holder", value=(kind, ...)) for name, kind in PYDANTIC.items()}
ZOD = json.loads((Path(__file__).parent / "emitted" / "zod.json").read_text())
SCHEMAS = {f"zod {name}": schema for name, schema in ZOD.items()}
SCHEMAS |= {name: model.model_json_schema() for name, model in MODELS.items()}
ENDINGS = '.txt"', 'a/b"', 'z"', 'aa"', '"'  # that a random walk would seldom find


@pytest.fixture(scope="module")
def checker():
    made = SchemaChecker()
    yield made
    made.close()


def require_valid(name, text):
    if name in MODELS and name not in SAYS_LESS:
        MODELS[name].model_validate_json(text)
    elif name != "zod emoji":  # Python's own regexes lack its classes
        schema = json.loads(re.sub(r"\(\?<(?=\w)", "(?P<", json.dumps(SCHEMAS[name])))
        jsonschema.validate(json.loads(text), schema)


def test_each_is_served_as_a_format(checker):
    own = encoder(LIKE["gemma3"])
    for name, schema in SCHEMAS.items():
        walker = Walker(Request(ASKED, structured_output=StructuredOutput(json=schema)), own)
        generator = random.Random(0)
        replies = filter(None, (walker.sample(generator, ENDINGS, most_tokens=300) for _ in range(500)))
        is_checked = walker.format.constraint.checks_answer
        passed = list(islice((text for text in replies if not (is_checked and checker.fault_in(text, schema))), 3))
        assert passed, name
        for text in passed:
            require_valid(name, text)


@pytest.mark.parametrize("template", ["qwen3.5", "gemma4", "lfm2.5"])
def test_each_is_served_as_a_strict_tool_in_a_tagged_format(template, checker):
    own = encoder(LIKE[template])
    num_passed = 0
    for name, schema in SCHEMAS.items():
        tool = Tool("f", "", schema, strict=True)
        walker = Walker(Request(ASKED, chat=ChatOptions(tools=[tool], tool_choice=tool)), own)
        if not (text := walker.sample(random.Random(0), ["\n</parameter>\n"], most_tokens=200)):
            continue
        parser = CallParser(walker.format.call_format, {"f": tool.parameters}, only_one=False)
        ((_, arguments),) = parser.feed(text)[1] + parser.finish(is_cut_off=False)[1]
        if not (walker.format.constraint.checked_tools and checker.fault_in(arguments, schema)):
            require_valid(name, arguments)
            num_passed += 1
    assert num_passed > 0.7 * len(SCHEMAS)
