"""How one request's replies are written: whether they may think and call tools, and what they must match."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftlane.chat.messages import ToolCall
from draftlane.chat.options import ChatOptions, Tool
from draftlane.request import Request
from draftlane.text.call_formats.interface import CallFormat
from draftlane.text.call_parser import CallParser
from draftlane.text.grammar import write_grammar
from draftlane.text.reasoning import ReasoningParser, Thinking, choose_reasoning_format
from draftlane.text.tokenizer import PromptEncoder
from draftlane_proto.grammar import Grammar

_PROMPT_END_TOKENS = 16


@dataclass(frozen=True)
class ReplyFormat:
    chat: ChatOptions
    call_format: CallFormat | None
    thinking: Thinking | None
    grammar: Grammar | None
    shown_ids: frozenset[int]  # special tokens that the text keeps

    @classmethod
    def of(cls, request: Request, prompt: Sequence[int], encoder: PromptEncoder) -> "ReplyFormat":
        chat, template, markers, thinking = request.chat, encoder.template, list[str](), None
        if call_format := template.call_format(chat) if chat.callable_tools else None:
            markers += call_format.opener, call_format.closer, *call_format.inner_markers
        if request.is_chat and (found := choose_reasoning_format(chat.reasoning_parser, template.literal_text)):
            end = b"".join(map(encoder.token_bytes.of, prompt[-_PROMPT_END_TOKENS:])).decode(errors="replace")
            thinking = Thinking.after(end, found)
            markers += (found.marker, found.closer) if thinking else ()
        special_ids, added = encoder.token_bytes.special_ids, encoder.controls.ids
        ids = {marker: added[marker] for marker in markers if marker in added}
        # llguidance takes any added token in angle brackets for special.
        unspelt = {marker: token for marker, token in ids.items() if token in special_ids or marker[0] == "<"}
        grammar = write_grammar(request.structured_output, chat, call_format, thinking, unspelt)
        shown = special_ids.intersection(ids.values()) if request.skip_special_tokens else special_ids
        return cls(chat, call_format, thinking, grammar, shown)

    def parser(self, reply_name: str) -> "ReplyParser | None":
        """Calls' ids follow from the name and the calls."""
        return ReplyParser(self, reply_name) if self.call_format or self.thinking else None


class Parsed(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat, reply_name: str) -> None:
        chat, self._format = reply_format.chat, reply_format.call_format
        self._reasoning = ReasoningParser(reply_format.thinking) if reply_format.thinking else None
        only_one = isinstance(chat.tool_choice, Tool) or not chat.parallel_tool_calls
        schemas = {tool.name: tool.parameters for tool in chat.callable_tools}
        self._calls = CallParser(self._format, schemas, only_one=only_one) if self._format else None
        self._digest = hashlib.sha256(reply_name.encode())
        self.reasoning_tokens = self._num_tokens = 0

    @property
    def is_done(self) -> bool:
        return bool(self._calls and self._calls.is_done)

    def feed(self, text: str) -> Parsed:
        """One token's."""
        thought, self._num_tokens = "", self._num_tokens + 1
        if reasoning := self._reasoning:
            was_answering = reasoning.has_thought and not reasoning.is_thinking
            thought, text = reasoning.feed(text)
            if reasoning.has_thought and not was_answering:
                self.reasoning_tokens = self._num_tokens
        return self._with_ids(thought, *(self._calls.feed(text) if self._calls else (text, [])))

    def finish(self, *, is_cut_off: bool) -> Parsed:
        thought, text = self._reasoning.finish() if self._reasoning else ("", "")
        if not self._calls:
            return Parsed(thought, text, [])
        (text, calls), (rest, last_calls) = self._calls.feed(text), self._calls.finish(is_cut_off=is_cut_off)
        return self._with_ids(thought, text + rest, calls + last_calls)

    def _with_ids(self, thought: str, content: str, calls: Sequence[tuple[str, str]]) -> Parsed:
        named = []
        for name, arguments in calls:
            assert self._format
            self._digest.update(f"\0{name}\0{arguments}".encode())
            named.append(ToolCall(self._format.new_id(self._digest.hexdigest()), name, arguments))
        return Parsed(thought, content, named)
