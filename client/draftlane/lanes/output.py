"""A lane's reply: its text, its log-probabilities and its counts."""

from array import array
from bisect import bisect_left
from collections.abc import Container

from draftlane.chat.messages import ToolCall
from draftlane.lanes.packed import LogprobTable, TextLog
from draftlane.protocol import hits_before_a_miss
from draftlane.request import FinishReason
from draftlane.text.detokenizer import Detokenizer
from draftlane.text.reply_format import Parsed, ReplyParser
from draftlane_proto.messages import Verdict, Window


class Output:
    """Indices count the reply's tokens."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        eos_token_ids: Container[int],
        stop_token_ids: Container[int] = (),
        parser: ReplyParser | None = None,
    ) -> None:
        self.detokenizer, self._parser = detokenizer, parser
        self._eos_token_ids, self._stop_token_ids = eos_token_ids, stop_token_ids
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = self.rounds = self.drafted = self.accepted = self.rejected = 0  # as in Reply
        self.first_pass_at = 0.0
        self.hidden_hold_ms = 0.0  # its share of the holds made while prompts were being read
        self.text_offsets = array("I")  # in characters, where each token's own text starts
        self.round_ends = array("I")
        self.digests: list[str] = []
        self.text, self.reasoning = TextLog(), TextLog()
        self.calls: list[ToolCall] = []
        self.call_tokens: list[int] = []  # that completed each
        self.logprobs, self.prompt_logprobs = LogprobTable(), LogprobTable()  # the latter from the second token on

    @property
    def size_bytes(self) -> int:
        """Roughly, and with the tokens' share of the lane's history, and of what the parser holds."""
        packed = self.text.size_bytes + self.reasoning.size_bytes + self.logprobs.size_bytes
        return packed + (160 if self._parser else 80) * len(self.text_offsets)

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def calls_in(self, start: int, end: int) -> range:
        """The indices of the calls that these tokens completed."""
        return range(bisect_left(self.call_tokens, start), bisect_left(self.call_tokens, end))

    def add(self, token: int, *, may_stop: bool, is_last: bool) -> None:
        detokenizer, text = self.detokenizer, ""
        self.text_offsets.append(detokenizer.num_characters)
        stopped = token in self._eos_token_ids or (may_stop and token in self._stop_token_ids)
        if not stopped or detokenizer.keeps_stops:
            text, has_matched = detokenizer.add(token, may_stop=may_stop)
            stopped |= has_matched
        if stopped or is_last:
            self.finish_reason = "stop" if stopped else "length"
            text += detokenizer.finish()
        if self._parser:
            self._add_parsed(self._parser, text)
        else:
            self.text.append(text)

    def _add_parsed(self, parser: ReplyParser, text: str) -> None:
        parsed, last = parser.feed(text), Parsed("", "", [])
        if parser.is_done:
            self.finish_reason = "stop"
        elif self.finish_reason:
            last = parser.finish(is_cut_off=self.finish_reason == "length")
        self.text.append(parsed.content + last.content)
        self.reasoning.append(parsed.reasoning + last.reasoning)
        self.calls += parsed.calls + last.calls
        self.call_tokens += [len(self.text_offsets) - 1] * (len(self.calls) - len(self.call_tokens))
        if self.calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"

    def end_round(self, verdict: Verdict, window: Window, count: int) -> None:
        """After the first `count` of the verdict's tokens have been added."""
        if not self.rounds:
            self.cached_tokens = verdict.status.cached_tokens
        if verdict.logprobs:
            self.logprobs.extend(verdict.logprobs[:count])
        self.digests += verdict.digests[:count]
        self.round_ends.append(len(self.text_offsets))
        hits, trials = hits_before_a_miss(window.drafts, verdict.tokens[:count])
        self.rounds += 1
        self.drafted += len(window.drafts) + len(window.leaves)
        self.accepted += hits + (hits < trials and (hits, verdict.tokens[hits]) in window.leaves)
        self.rejected += trials - hits
