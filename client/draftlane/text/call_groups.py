"""Finds where a group of tool calls ends, a character at a time."""

from collections.abc import Mapping

from draftlane.text.call_formats.interface import Call, CallFormat, Schema
from draftlane.text.call_formats.tagged import TaggedFormat


class JsonGroup:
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
        return self._format.read_json("".join(self._head), "".join(self._value))

    def _add_to_value(self, character: str) -> None:
        self._value.append(character)
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped, self._is_in_string = character == "\\", character != '"'
        else:
            self._is_in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")


class TaggedGroup:
    """From an opener on, up to the first closer that is not in quotes."""

    def __init__(self, call_format: TaggedFormat, schemas: Mapping[str, Schema]) -> None:
        self._format, self._schemas, self.is_whole = call_format, schemas, False
        self._body: list[str] = []
        self._ending = self._quote = ""  # since the last quote; what closes the one that is open
        self._is_escaped = False
        self._longest = max(map(len, [call_format.closer, *call_format.quotes, *call_format.quotes.values()]))

    @property
    def text(self) -> str:
        return self._format.opener + "".join(self._body)

    @property
    def lacks_only_closer(self) -> bool:
        return not self._quote

    def add(self, character: str) -> bool:
        self._body.append(character)
        ending = self._ending = (self._ending + character)[-self._longest :]
        if self._is_escaped:
            self._is_escaped = False
        elif self._quote:
            self._is_escaped = character == "\\" and self._quote in self._format.escaped_in
            if ending.endswith(self._quote):
                self._ending = self._quote = ""
        elif ending.endswith(self._format.closer):
            self.is_whole = True
        elif opened := self._opened(ending):
            self._ending, self._quote = "", self._format.quotes[opened]
        return True

    def calls(self) -> list[Call]:
        return self._format.read_body("".join(self._body).removesuffix(self._format.closer), self._schemas)

    def _opened(self, ending: str) -> str | None:
        """Gemma's quote has a plain one within it."""
        return None if ending.endswith('<|"') else next(filter(ending.endswith, self._format.quotes), None)


Group = JsonGroup | TaggedGroup
