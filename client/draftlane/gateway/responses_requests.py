"""The body of OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from draftlane.chat.messages import DeveloperMessage, Message, ToolCall
from draftlane.gateway.body import ANY, Body
from draftlane.gateway.chat_requests import TOOL_CURES, Function, Templated, ToolMode, check_chat_sizes
from draftlane.gateway.errors import ApiError
from draftlane.gateway.options import ApiOptions
from draftlane.gateway.requests import Generation, NamedSchema, ReplyOptions, ResponseFormat, Task

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "text", "tool_choice", "tools"}


class ItemPart(Body):
    harmless = dict.fromkeys(("annotations", "logprobs", "parsed", "prompt_cache_breakpoint"), ANY)
    type: Literal["input_text", "output_text", "reasoning_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""


_Content = str | Annotated[list[ItemPart], Field(fail_fast=True)]


class Item(Body):
    harmless = dict.fromkeys(("id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"), ANY)
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Content = ""
    output: _Content = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""

    def message(self) -> Message:
        content = self.content or self.output
        text = content if isinstance(content, str) else "\n".join(part.text + part.refusal for part in content)
        if self.type == "function_call":
            return Message("assistant", "", tool_calls=(ToolCall(self.call_id, self.name, self.arguments),))
        if self.type == "function_call_output":
            return Message("tool", text, tool_call_id=self.call_id)
        if self.type == "reasoning":
            return Message("assistant", "", reasoning=text)
        if not self.role:
            raise ApiError(400, "a message needs a role", param="input")
        return (DeveloperMessage if self.role == "developer" else Message)(self.role, text)


class FlatTool(Function):
    cures = TOOL_CURES
    type: Literal["function"]


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Body):
    harmless = {"verbosity": ANY}
    format: TextFormat = TextFormat(type="text")


class Reasoning(Body):
    harmless = dict.fromkeys(("summary", "generate_summary"), ANY)
    effort: str | None = None


class ResponsesBody(Generation, Templated):
    harmless = {**Generation.harmless, "background": (False,), "top_logprobs": (0,), "max_tool_calls": ANY}
    harmless["include"] = (["reasoning.encrypted_content"],)
    input: str | Annotated[list[Item], Field(fail_fast=True, min_length=1)]
    instructions: str | None = None
    n: Literal[1] = 1
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[list[FlatTool], Field(fail_fast=True)] = []
    tool_choice: ToolMode | FlatTool = "auto"
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, Annotated[str, Field(max_length=512)]] = Field({}, max_length=16)

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        for name in ("previous_response_id", "conversation"):
            if fields.get(name) is not None:
                cause = f"{name} is not supported, since no response is stored: send the whole conversation as input"
                raise ApiError(400, cause, param=name, code="unsupported_parameter")
        super()._check_sizes(fields)
        check_chat_sizes(fields, "input")

    @property
    def reply_options(self) -> ReplyOptions:
        echoed = self.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        return replace(super().reply_options, echoed=echoed, echoed_bytes=len(json.dumps(echoed)))

    def _response_format(self) -> ResponseFormat:
        given = self.text.format
        return ResponseFormat(type=given.type, json_schema=given) if given.type != "text" else self.response_format

    def _task(self, api: ApiOptions) -> Task:
        given = (
            [Message("user", self.input)] if isinstance(self.input, str) else [each.message() for each in self.input]
        )
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += map(_joined, _turns(given))
        chat = self.chat_options(api, [each.tool() for each in self.tools], self.tool_choice, self.reasoning.effort)
        return Task([messages], self.max_output_tokens or self.max_tokens, None, chat=chat)


def _turns(items: Sequence[Message]) -> Iterator[list[Message]]:
    """Groups items into turns.

    An assistant turn's thinking, text and calls come as separate items. A second text begins another turn.
    """
    turn: list[Message] = []
    has_text = False
    for item in items:
        is_same_turn = turn and turn[0].role == item.role == "assistant" and not (has_text and item.content)
        if turn and not is_same_turn:
            yield turn
            turn = []
            has_text = False
        turn.append(item)
        has_text |= bool(item.content)
    if turn:
        yield turn


def _joined(turn: Sequence[Message]) -> Message:
    if len(turn) == 1:
        return turn[0]
    return Message(
        "assistant",
        "".join(item.content for item in turn),
        reasoning="\n".join(item.reasoning for item in turn if item.reasoning),
        tool_calls=tuple(call for item in turn for call in item.tool_calls),
    )
