"""Separates tool calls from a reply's text, with the same result however that is split."""

import string
from collections.abc import Container
from contextlib import suppress

from draftlane.chat.checks import json_object
from draftlane.text.call_formats.interface import CallFormat
from draftlane.text.markers import split_at

Call = tuple[str, str]  # a name and its arguments


class CallParser:
    """A call is held back until it is whole. One that is cut off, malformed or of an unknown tool is ordinary text."""

    def __init__(self, call_format: CallFormat, names: Container[str], *, only_one: bool) -> None:
        self.is_done = False
        self._format, self._names, self._only_one = call_format, names, only_one
        self._group: _Group | None = None
        self._blank: list[str] | None = []  # since the start or the last call, or None once there is more than that
        self._partial, self._has_called = "", False  # of an opener
        self._content: list[str] = []
        self._calls: list[Call] = []

    def feed(self, text: str) -> tuple[str, list[Call]]:
        while text and not self.is_done:
            text = self._in_group(self._group, text) if self._group else self._in_text(text)
        content, calls, self._content, self._calls = "".join(self._content), self._calls, [], []
        return content, calls

    def finish(self, *, is_cut_off: bool) -> tuple[str, list[Call]]:
        """A model that ends its turn may leave out the last closer."""
        if group := self._group:
            self._end_group(group, is_whole=group.lacks_only_closer and not is_cut_off)
        self._emit(self._partial)
        if self._blank and not self._has_called:
            self._content += self._blank
        return self.feed("")

    def _in_text(self, text: str) -> str:
        """Each of these two returns what it has not taken."""
        if self._blank is not None and not self._partial:
            rest = text.lstrip(string.whitespace + self._format.separators * self._has_called)
            self._blank.append(text[: len(text) - len(rest)])
            if (text := rest).startswith("{") and not self._format.needs_opener:
                self._group = _Group(self._format, "")
                return text
        before, self._partial, after = split_at(self._format.opener, self._partial + text)
        self._emit(before)
        self._group = None if after is None else _Group(self._format, self._format.opener)
        return after or ""

    def _in_group(self, group: "_Group", text: str) -> str:
        for index, character in enumerate(text):
            if not (fits := group.add(character)) or group.is_whole:
                self._end_group(group, is_whole=fits)
                return text[index + fits :]
        return ""

    def _end_group(self, group: "_Group", *, is_whole: bool) -> None:
        self._group, calls = None, group.calls() if is_whole else []
        if calls and all(name in self._names for name, _ in calls):
            self._calls += calls[:1] if self._only_one else calls
            self._blank, self._has_called, self.is_done = [], True, self._only_one
        else:
            self._emit(group.text)

    def _emit(self, text: str) -> None:
        if text:
            self._content += [*(self._blank or ()), text]
            self._blank = None


class _Group:
    """From an opener on. The JSON's end is found by its brackets, so a marker within a string is only text."""

    def __init__(self, call_format: CallFormat, opener: str) -> None:
        self._format, self._opener = call_format, opener
        self._head: list[str] = []
        self._value: list[str] = []
        self._tail: list[str] = []
        self._head_length = self._depth = self._num_closed = 0  # the last counts the closer's characters
        self._is_in_string = self._is_escaped = False

    @property
    def text(self) -> str:
        return "".join([self._opener, *self._head, *self._value, *self._tail])

    @property
    def lacks_only_closer(self) -> bool:
        return bool(self._value) and not (self._depth or self._num_closed)

    @property
    def is_whole(self) -> bool:
        return bool(self._value) and not self._depth and self._num_closed == len(self._format.closer)

    def add(self, character: str) -> bool:
        """False, if it cannot go on with that."""
        if self._depth or (not self._value and character in self._format.json_starts):
            self._add_to_value(character)
        elif not self._value:
            self._head_length += not character.isspace()
            if self._head_length > self._format.longest_head:
                return False
            self._head.append(character)
        else:
            is_next = character == self._format.closer[self._num_closed]
            if not (is_next or (character.isspace() and not self._num_closed)):
                return False
            self._tail.append(character)
            self._num_closed += is_next
        return True

    def calls(self) -> list[Call]:
        with suppress(ValueError):
            json_object("a call", f'{{"": {(value := "".join(self._value))}}}')
            calls = self._format.read("".join(self._head), value)
            for _, arguments in calls:
                json_object("arguments", arguments)
            return calls
        return []

    def _add_to_value(self, character: str) -> None:
        self._value.append(character)
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped, self._is_in_string = character == "\\", character != '"'
        else:
            self._is_in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
