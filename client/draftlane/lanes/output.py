"""A lane's reply: its text, its log-probabilities and its counts."""

from array import array
from collections.abc import Container

from draftlane.protocol import hits_before_a_miss
from draftlane.request import FinishReason
from draftlane.text.detokenizer import Detokenizer
from draftlane_proto.messages import TokenLogprobs, Verdict, Window


class Output:
    """Indices count the reply's tokens. All is packed in arrays, since objects would take fifteen times the memory."""

    def __init__(self, detokenizer: Detokenizer, eos_token_ids: Container[int]) -> None:
        self.detokenizer, self._eos_token_ids = detokenizer, eos_token_ids
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = self.rounds = self.drafted = self.accepted = self.rejected = 0  # as in Reply
        self.first_pass_at = 0.0
        self.hidden_hold_ms = 0.0  # its share of the holds made while prompts were being read
        self.text_offsets = array("I")  # in characters, where each token's own text starts
        self.round_ends = array("I")
        self.digests: list[str] = []
        self._text, self._text_ends = bytearray(), array("I", [0])  # what each token let out, which may lag it
        self._logprobs, self._top_ends = array("f"), array("I", [0])
        self._top_tokens, self._top_logprobs = array("I"), array("f")

    @property
    def size_bytes(self) -> int:
        """Roughly, and with the tokens' share of the lane's history."""
        return len(self._text) + 80 * len(self.text_offsets) + 8 * (len(self._logprobs) + len(self._top_tokens))

    @property
    def has_logprobs(self) -> bool:
        return bool(self._logprobs)

    def add(self, token: int, *, may_stop: bool, is_last: bool) -> None:
        offset, text, stopped = self.detokenizer.num_characters, "", token in self._eos_token_ids
        if not stopped:
            text, stopped = self.detokenizer.add(token, may_stop=may_stop)
        if stopped or is_last:
            self.finish_reason = "stop" if stopped else "length"
            text += self.detokenizer.finish()
        self.text_offsets.append(offset)
        self._text += text.encode()
        self._text_ends.append(len(self._text))

    def end_round(self, verdict: Verdict, window: Window, count: int) -> None:
        """After the first `count` of the verdict's tokens have been added."""
        if not self.rounds:
            self.cached_tokens = verdict.status.cached_tokens
        for row in verdict.logprobs[:count]:
            self._add_logprobs(row)
        self.digests += verdict.digests[:count]
        self.round_ends.append(len(self.text_offsets))
        hits, trials = hits_before_a_miss(window.drafts, verdict.tokens[:count])
        self.rounds += 1
        self.drafted += len(window.drafts) + len(window.leaves)
        self.accepted += hits + (hits < trials and (hits, verdict.tokens[hits]) in window.leaves)
        self.rejected += trials - hits

    def _add_logprobs(self, row: TokenLogprobs) -> None:
        self._logprobs.append(row.logprob)
        self._top_tokens.extend([token for token, _ in row.top])
        self._top_logprobs.extend([logprob for _, logprob in row.top])
        self._top_ends.append(len(self._top_tokens))

    def text(self, start: int, end: int) -> str:
        return self._text[self._text_ends[start] : self._text_ends[end]].decode()

    def logprobs(self, index: int) -> TokenLogprobs:
        top = slice(self._top_ends[index], self._top_ends[index + 1])
        pairs = zip(self._top_tokens[top], self._top_logprobs[top], strict=True)
        return TokenLogprobs(self._logprobs[index], tuple(pairs))

    def all_logprobs(self, start: int, end: int) -> tuple[TokenLogprobs, ...]:
        return tuple(map(self.logprobs, range(start, end))) if self.has_logprobs else ()
