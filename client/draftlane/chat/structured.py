"""What a reply can be held to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from json import dumps
from typing import Any

from draftlane.chat.checks import json_object
from draftlane.errors import InvalidRequestError


@dataclass(frozen=True, kw_only=True)
class StructuredOutput:
    """Exactly one of these."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""
    size_bytes: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.json, self.regex, self.choice, self.grammar)) != 1:
            raise InvalidRequestError("a structured output needs exactly one of json, regex, choice and grammar")
        if self.json is not None:
            object.__setattr__(self, "json", json_object("the schema", self.json))
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise InvalidRequestError("choice must be a list that is not empty")
        for text in (self.regex or "", self.grammar or "", *(self.choice or ())):
            if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
                raise InvalidRequestError("a regex, choice or grammar must be valid Unicode text")
        object.__setattr__(self, "size_bytes", len(dumps([self.json, self.regex, self.choice, self.grammar])))

    @property
    def schema(self) -> Mapping[str, Any] | None:
        """The JSON schema as an object, however it was given."""
        assert not isinstance(self.json, str)
        return self.json

    def may_start_with(self, text: str) -> bool:
        """Whether an answer may start with this white space.

        JSON never does. For a regex or a grammar it cannot tell, and says True.
        """
        return self.json is None and (not self.choice or any(each.startswith(text) for each in self.choice))
