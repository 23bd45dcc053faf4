"""Finds where a group of tool calls ends, a character at a time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from draftlane.text.call_formats.interface import Call, CallFormat
from draftlane.text.call_formats.tagged import TaggedFormat
from draftlane.text.schemas.walk import Schema

_SEEN_CHARACTERS = 256  # at each end of a body, by which its format says whether it is complete


class Group(ABC):
    """Reads the text that follows an opener: a body of calls, and then a closer."""

    def __init__(self, call_format: CallFormat, opener: str, closer: str, *, needs_closer: bool) -> None:
        self.is_over = False
        self.is_whole = False  # it is over, and its body is complete
        self.leftover = ""  # once it is over: what it has been given that is not its own
        self._has_body = False
        self._format = call_format
        self._opener = opener
        self._closer = closer
        self._needs_closer = needs_closer
        self._body: list[str] = []
        self._tail: list[str] = []

    @property
    def text(self) -> str:
        return "".join([self._opener, *self._body, *self._tail])

    def add(self, character: str) -> None:
        if self._has_body:
            self._add_to_tail(character)
        elif not self._add_to_body(character):
            self.is_over = True
            self.leftover = character
        elif self._has_body and not self._closer:
            self.is_over = True
            self.is_whole = True

    def finish(self, *, is_cut_off: bool) -> None:
        """Ends the group at the end of the reply. A model that ends its turn may leave out the last closer."""
        self.is_over = True
        self.is_whole = not is_cut_off and not self.leftover and self._may_end_here()
        self._tail.append(self.leftover)
        self.leftover = ""

    @abstractmethod
    def calls(self) -> list[Call]:
        """Raises ValueError if it holds none."""

    @abstractmethod
    def _add_to_body(self, character: str) -> bool:
        """False if the body cannot go on with that."""

    def _may_end_here(self) -> bool:
        return self._has_body

    def _add_to_tail(self, character: str) -> None:
        if character.isspace() and not self.leftover:
            self._tail.append(character)
            return
        self.leftover += character
        if self.leftover == self._closer:
            self._tail.append(self.leftover)
            self.leftover = ""
            self.is_over = True
            self.is_whole = True
        elif self.leftover == self._format.opener:  # the next call has begun, so only the closer is missing
            self.is_over = True
            self.is_whole = True
        elif not (self._closer.startswith(self.leftover) or self._format.opener.startswith(self.leftover)):
            self.is_over = True
            self.is_whole = not self._needs_closer


class JsonGroup(Group):
    """The JSON's end is found by its brackets, so a marker within a string is only text."""

    def __init__(self, call_format: CallFormat, opener: str) -> None:
        self._has_opener = opener == call_format.opener
        super().__init__(call_format, opener, call_format.closer if self._has_opener else "", needs_closer=True)
        self._head_length = 0  # apart from white space
        self._value_start: int | None = None
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False

    def calls(self) -> list[Call]:
        head = "".join(self._body[: self._value_start])
        value = "".join(self._body[self._value_start :])
        return self._format.read_json(head, value, has_opener=self._has_opener)

    def _add_to_body(self, character: str) -> bool:
        if self._value_start is None:
            if character == "{" or (character == "[" and not self._head_length):
                self._value_start = len(self._body)
            else:
                self._head_length += not character.isspace()
                if self._head_length > self._format.longest_head:
                    return False
        self._body.append(character)
        if self._value_start is not None:
            self._follow_json(character)
        return True

    def _follow_json(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped = character == "\\"
            self._is_in_string = character != '"'
        else:
            self._is_in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
            self._has_body = not self._depth


class TaggedGroup(Group):
    """The body runs up to the first place outside quotes where its format says that it ends."""

    def __init__(self, call_format: TaggedFormat, opener: str, schemas: Mapping[str, Schema]) -> None:
        closer = "" if call_format.last_tag == call_format.closer else call_format.closer
        super().__init__(call_format, opener, closer, needs_closer=False)
        self._tagged = call_format
        self._schemas = schemas
        self._unmatched_start = call_format.body_start
        self._ending = ""  # since the last quote
        self._quote = ""  # that closes the one that is open
        self._is_escaped = False

    def calls(self) -> list[Call]:
        return self._tagged.read_body("".join(self._body).removesuffix(self._format.closer), self._schemas)

    def _may_end_here(self) -> bool:
        return not self._quote

    def _add_to_body(self, character: str) -> bool:
        if self._unmatched_start and not (character.isspace() and self._unmatched_start == self._tagged.body_start):
            if character != self._unmatched_start[0]:
                return False
            self._unmatched_start = self._unmatched_start[1:]
        self._body.append(character)
        self._ending = (self._ending + character)[-_SEEN_CHARACTERS:]
        if self._is_escaped:
            self._is_escaped = False
        elif self._quote:
            self._is_escaped = character == "\\" and self._quote == '"'
            if self._ending.endswith(self._quote):
                self._ending = ""
                self._quote = ""
        elif self._ending.endswith(self._tagged.last_tag):
            beginning = "".join(self._body[:_SEEN_CHARACTERS])
            self._has_body = self._tagged.ends_after(beginning, self._ending.removesuffix(self._tagged.last_tag))
        elif quote := self._tagged.quote_opened_by(self._ending):
            self._ending = ""
            self._quote = quote
        return True
