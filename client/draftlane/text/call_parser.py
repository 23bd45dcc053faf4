"""Separates tool calls from a reply's text, with the same result however that is split."""

import string
from collections.abc import Mapping
from contextlib import suppress

from draftlane.chat.checks import json_object
from draftlane.text.call_formats.interface import Call, CallFormat, Schema
from draftlane.text.call_formats.tagged import TaggedFormat
from draftlane.text.call_groups import Group, JsonGroup, TaggedGroup
from draftlane.text.markers import split_at


class CallParser:
    """A call is held back until it is whole. One that is cut off, malformed or of an unknown tool is ordinary text."""

    def __init__(self, call_format: CallFormat, schemas: Mapping[str, Schema], *, only_one: bool) -> None:
        self.is_done = False
        self._format, self._schemas, self._only_one = call_format, schemas, only_one
        self._group: Group | None = None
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
                self._group = JsonGroup(self._format, "")
                return text
        before, self._partial, after = split_at(self._format.opener, self._partial + text)
        self._emit(before)
        self._group = None if after is None else self._open_group()
        return after or ""

    def _open_group(self) -> Group:
        if isinstance(self._format, TaggedFormat):
            return TaggedGroup(self._format, self._schemas)
        return JsonGroup(self._format, self._format.opener)

    def _in_group(self, group: Group, text: str) -> str:
        for index, character in enumerate(text):
            if not (fits := group.add(character)) or group.is_whole:
                self._end_group(group, is_whole=fits)
                return text[index + fits :]
        return ""

    def _end_group(self, group: Group, *, is_whole: bool) -> None:
        self._group, calls = None, self._calls_in(group) if is_whole else []
        if calls and all(name in self._schemas for name, _ in calls):
            self._calls += calls[:1] if self._only_one else calls
            self._blank, self._has_called, self.is_done = [], True, self._only_one
        else:
            self._emit(group.text)

    @staticmethod
    def _calls_in(group: Group) -> list[Call]:
        with suppress(ValueError):
            for _, arguments in (calls := group.calls()):
                json_object("arguments", arguments)
            return calls
        return []

    def _emit(self, text: str) -> None:
        if text:
            self._content += [*(self._blank or ()), text]
            self._blank = None
