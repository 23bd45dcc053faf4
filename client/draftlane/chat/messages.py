"""The turns of a chat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftlane.chat.checks import require_text
from draftlane.errors import InvalidRequestError


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object."""

    def __post_init__(self) -> None:
        require_text("a tool call's id, name and arguments", self.id, self.name, self.arguments)

    def as_dict(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    name: str | None = field(default=None, repr=False)  # reports hold a digest of the repr
    """The speaker's, for templates that show it."""
    tool_calls: Sequence[ToolCall] = field(default=(), kw_only=True, repr=False)
    tool_call_id: str = field(default="", kw_only=True, repr=False)
    """Of the call that a `tool` message answers."""
    reasoning: str = field(default="", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        require_text("a message's role, content and name", self.role, self.content, self.name or "")
        require_text("a message's tool_call_id and reasoning", self.tool_call_id, self.reasoning)
        if not all(isinstance(call, ToolCall) for call in self.tool_calls):
            raise InvalidRequestError("a message's tool_calls must be a list of ToolCall")

    @property
    def texts(self) -> list[str]:
        calls = (text for call in self.tool_calls for text in (call.id, call.name, call.arguments))
        return [self.content, self.name or "", self.tool_call_id, self.reasoning, *calls]

    def as_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": self.role, "content": self.content}
        fields |= {} if self.name is None else {"name": self.name}
        optional = {"tool_calls": [call.as_dict() for call in self.tool_calls], "tool_call_id": self.tool_call_id}
        optional |= dict.fromkeys(("reasoning", "reasoning_content"), self.reasoning)
        return fields | {name: value for name, value in optional.items() if value}


class DeveloperMessage(Message):
    """A message with OpenAI's role `developer`. To a template that does not know that role, it is a system message."""
