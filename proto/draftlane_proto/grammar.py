"""What a reply must match. See Grammar in model.proto."""

import hashlib
import json
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from draftlane_proto.errors import InvalidRequestError

MAX_GRAMMAR_BYTES = 2**18


class Syntax(IntEnum):
    LARK = 1
    JSON_SCHEMA = 2
    REGEX = 3
    LARK_OR_GBNF = 4
    PREFIX = 5
    POSSIBLE_PREFIX = 6


class Part(NamedTuple):
    name: str
    syntax: int
    text: str


@dataclass(frozen=True)
class Grammar:
    parts: tuple[Part, ...]

    def __post_init__(self) -> None:
        if (size := self.size_bytes) > MAX_GRAMMAR_BYTES:
            raise InvalidRequestError(
                f"the schemas and grammars take {size} bytes, over the limit of {MAX_GRAMMAR_BYTES}"
            )

    @cached_property
    def size_bytes(self) -> int:
        return sum(len((part.name + part.text).encode()) for part in self.parts)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.parts, separators=(",", ":")).encode()).hexdigest()
