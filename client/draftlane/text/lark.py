"""Builds a grammar in llguidance's dialect of Lark, within the limit on a grammar's size."""

import json
import re
from collections.abc import Mapping, Sequence

from draftlane.errors import InvalidRequestError
from draftlane_proto.grammar import MAX_GRAMMAR_BYTES, Grammar, Part, Syntax

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    """Quotes the text as a string literal, which is the same in Lark and in JSON."""
    return json.dumps(text, ensure_ascii=False)


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


def regex(pattern: str) -> str:
    """A regex in Rust's syntax, whose slashes are not escaped."""
    return "/" + re.sub(r"[/\0-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", pattern) + "/"


def escaped(text: str) -> str:
    """A regex for exactly this text."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def require_small(size_bytes: int) -> None:
    if size_bytes > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(f"the schemas and grammars take more than the limit of {MAX_GRAMMAR_BYTES} bytes")


class LarkWriter:
    """Writes a grammar in Lark. Each method that returns a string gives an expression in it."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` has the markers that are special tokens. A grammar names those by id, and no text holds one."""
        self._special_ids = special_ids
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by the kind of definition and its body
        self._num_names = 0
        self._parts: dict[tuple[Syntax, str], Part] = {}
        self._size = 0

    def finish(self, start: str) -> Grammar:
        lines = [f"start: {start}", *self._lines]
        return Grammar((Part("reply", Syntax.LARK, "\n".join(lines)), *self._parts.values()))

    def part(self, syntax: Syntax, text: str) -> str:
        if (syntax, text) not in self._parts:
            self._count(text)
            self._parts[syntax, text] = Part(f"part{len(self._parts)}", syntax, text)
        return f"@{self._parts[syntax, text].name}"

    def json(self, schema: Mapping[str, object]) -> str:
        return self.part(Syntax.JSON_SCHEMA, json.dumps(schema, ensure_ascii=False, separators=(",", ":")))

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        """Defines one lexeme. Its body may use `&` and `~`, and other terminals, but no rule."""
        return self._named("T", body)

    def new_name(self, prefix: str = "r") -> str:
        """Names a rule before `define` gives its body, as a rule that refers to itself needs."""
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._count(self._lines[-1])

    def marker(self, text: str) -> str:
        return f"<[{self._special_ids[text]}]>" if text in self._special_ids else literal(text)

    def without(self, *markers: str) -> str:
        """A terminal for any text that has none of these. The parsers go by text, so a spelt-out marker counts too."""
        any_marker = "|".join(map(escaped, markers))
        return self.terminal(f"{ANY_TEXT} & ~{regex(f'(?s:.*)({any_marker})(?s:.*)')}")

    def then(self, terminal: str, marker: str) -> str:
        """A terminal that cannot hold the marker, and then the marker.

        The lexer is greedy and never goes back, so a marker that is text must be part of the same lexeme.
        """
        if marker in self._special_ids:
            return f"{terminal} {self.marker(marker)}"
        return self.terminal(f"{terminal} {literal(marker)}")

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def _count(self, text: str) -> None:
        """Refuses early, since each argument of a tool may bring all of that tool's definitions again."""
        self._size += len(text)
        require_small(self._size)
