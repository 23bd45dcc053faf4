"""Turns a schema's `pattern`, which is in JavaScript's or Python's syntax, into regexes that llguidance takes."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from draftlane.errors import InvalidRequestError

ANYTHING = "(?s:.*)"
_MOST_DEPTH = 100
_ESCAPE = r"\\(?:u[dD][89abAB]..\\u[dD][c-fC-F]..|[pPxu]\{[^}]{1,64}\}|k<\w{1,64}>|u....|x..|c[A-Za-z]|[1-9][0-9]?|.)"
_TOKEN = re.compile(
    rf"""(?P<escape>{_ESCAPE})
    |(?P<set>\[\^\]|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+(?:\]|\\?\Z))
    |(?P<flags>\(\?[imsuxU-]+\))
    |(?P<open>\((?:\?(?:<?[=!]|P?<\w+>|[imsuxU-]*:))?)
    |(?P<repeat>(?:[*+?]|\{{[0-9]+(?:,[0-9]*)?\}})\??)
    |(?P<other>.)""",
    re.DOTALL | re.VERBOSE,
)
_IN_SET = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]+:\]|.", re.DOTALL)
_ASCII_SETS = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\z", r"\Z")
_LOOKAROUNDS = "(?=", "(?!", "(?<=", "(?<!"


@dataclass(frozen=True)
class Translation:
    regexes: list[str]  # each of which the whole string must match
    is_exact: bool  # if not, they also match strings that the pattern does not


@dataclass
class _Item:
    """A character, a set, an assertion or a group, with what repeats it."""

    kind: str
    text: str
    options: list[list["_Item"]] = field(default_factory=list)  # of a group
    repeat: str = ""


def translate(pattern: str) -> Translation:
    options = _parse(_TOKEN.finditer(pattern), depth=0)
    writer = _Writer()
    lookaheads = _take_leading_lookaheads(options[0]) if len(options) == 1 else []
    regexes = [writer.options(options, at_start=True, at_end=True)]
    for lookahead in lookaheads:
        regexes.append(writer.options([[_Item("other", "^"), *each] for each in lookahead], at_start=True, at_end=True))
    return Translation(regexes, writer.is_exact)


def _parse(tokens: Iterator[re.Match[str]], depth: int) -> list[list[_Item]]:
    """Reads up to the end of the group."""
    if depth > _MOST_DEPTH:
        raise InvalidRequestError(f"a pattern is too complex: it nests over {_MOST_DEPTH} groups")
    options: list[list[_Item]] = [[]]
    for token in tokens:
        kind = str(token.lastgroup)
        if token[0] == ")" and depth:
            return options
        if token[0] == "|":
            options.append([])
        elif kind == "repeat" and options[-1]:
            options[-1][-1].repeat += token[0]
        else:
            options[-1].append(_Item(kind, token[0], _parse(tokens, depth + 1) if kind == "open" else []))
    if depth:
        raise InvalidRequestError("a pattern has a group that is not closed")
    return options


def _take_leading_lookaheads(items: list[_Item]) -> list[list[list[_Item]]]:
    """Straight after `^`, a lookahead is just another pattern for the same string."""
    if not (items and items[0].text in _STARTS):
        return []
    end = next((at for at in range(1, len(items)) if items[at].text != "(?=" or items[at].repeat), len(items))
    taken = [item.options for item in items[1:end]]
    del items[1:end]
    return taken


class _Writer:
    def __init__(self) -> None:
        self.is_exact = True

    def options(self, options: list[list[_Item]], *, at_start: bool, at_end: bool) -> str:
        """A pattern may match anywhere. So at each end of it that has no anchor, any text may come."""
        return "|".join(self._sequence(items, at_start=at_start, at_end=at_end) for items in options)

    def _sequence(self, items: list[_Item], *, at_start: bool, at_end: bool) -> str:
        flags = items[0].text if items and items[0].kind == "flags" else ""
        items = items[bool(flags) :]
        if at_start and items and items[0].text in _STARTS:
            items = items[1:]
            at_start = False
        if at_end and items and items[-1].text in _ENDS:
            items = items[:-1]
            at_end = False
        pieces = []
        for place, item in enumerate(items):
            starts = at_start and place == 0
            ends = at_end and place == len(items) - 1
            if item.options and not item.repeat and item.text not in _LOOKAROUNDS:
                pieces.append(self._group(item, at_start=starts, at_end=ends))
            else:
                pieces.append(ANYTHING * starts + self._item(item) + ANYTHING * ends)
        return flags + ("".join(pieces) or ANYTHING * (at_start or at_end))

    def _group(self, group: _Item, *, at_start: bool, at_end: bool) -> str:
        opener = group.text if group.text.endswith(":") else "(?:"
        return f"{opener}{self.options(group.options, at_start=at_start, at_end=at_end)})"

    def _item(self, item: _Item) -> str:
        if item.text in (*_STARTS, *_ENDS, *_LOOKAROUNDS, r"\b", r"\B"):
            self.is_exact = False
            return ""
        if re.match(r"\\(k<|[1-9])", item.text):  # a back-reference
            self.is_exact = False
            return ANYTHING
        if item.options:
            return self._group(item, at_start=False, at_end=False) + item.repeat
        if item.kind == "set":
            return _set(item.text) + item.repeat
        return (_escape(item.text) if item.kind == "escape" or item.text in "{}" else item.text) + item.repeat


def _set(text: str) -> str:
    """Rust gives `[`, `&` and `~` meanings within a set."""
    if text == "[^]":
        return "(?s:.)"
    members = ("\\x08" if each == r"\b" else each for each in _IN_SET.findall(text[1:]))
    return "[" + "".join(_escape(each) if each[0] == "\\" or each in "[&~" else each for each in members)


def _escape(text: str) -> str:
    """An escape, or one character that needs one, as Rust writes it."""
    body = text.removeprefix("\\")
    if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", text):  # a surrogate pair
        return json.loads(f'"{text}"')  # type: ignore[no-any-return]
    if len(body) == 2 and body[0] == "c":
        return f"\\x{ord(body[1]) % 32:02x}"
    if body == "0":
        return r"\x00"
    if len(body) == 1 and not (body.isascii() and body.isalnum()):
        return f"\\x{{{ord(body):x}}}"
    return _ASCII_SETS.get(text, text)
