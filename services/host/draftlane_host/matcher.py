"""A grammar's state in one lane. It follows from the reply's tokens alone, so it can always be made again."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from draftlane_host.grammar_trial import cause_in, unenforceable
from draftlane_proto.sampling import MAX_DEPTH

# Every stream waits for a mask. Most take under a tenth of a millisecond, and a few take several, for
# each 50,000 tokens of the vocabulary.
_ALLOWED_SECONDS, _MOST_OVERTIME_SECONDS = 0.01, 0.2


@dataclass(frozen=True, kw_only=True)
class Compiled:
    digest: str
    start: LLMatcher  # only ever copied
    tokenizer: LLTokenizer
    eos_mask: int
    mask_bytes: int  # a bit for each of the model's logits, in whole words
    size_bytes: int


class Matcher:
    def __init__(self, grammar: Compiled, parent: "Matcher | None" = None) -> None:
        self.grammar = grammar
        self._native: LLMatcher = (parent._native if parent else grammar.start).deep_copy()
        self._reply: list[int] = parent._reply[:] if parent else []
        self._overtime_seconds: float = parent._overtime_seconds if parent else 0.0

    @property
    def is_over(self) -> bool:
        return self._native.is_stopped()

    def move_to(self, reply: list[int]) -> None:
        if reply[: len(self._reply)] != self._reply:
            self._native, self._reply = self.grammar.start.deep_copy(), []
        self.advance(reply[len(self._reply) :])

    def advance(self, tokens: Sequence[int]) -> None:
        """A token that the grammar forbids leaves it in an error. Once it is over, it goes on allowing the end."""
        for token in tokens:
            if not self._native.is_stopped():
                self._native.consume_token(token)
        self._reply += tokens

    def after(self, tokens: Sequence[int]) -> "Matcher":
        (twin := Matcher(self.grammar, self)).advance(tokens)
        return twin

    def mask(self, *, may_end: bool = True) -> bytes:
        """The tokens that may come next. Where only the end may, it does, whatever `may_end` says."""
        size, started = self.grammar.mask_bytes, time.thread_time()
        mask = self._native.compute_bitmask()[:size].ljust(size, b"\0")
        allowed = _ALLOWED_SECONDS * max(1, 8 * size / 50_000)
        self._overtime_seconds = max(0.0, self._overtime_seconds + time.thread_time() - started - allowed)
        if self._native.is_error():
            raise unenforceable(cause_in(self._native.get_error()))
        if self._overtime_seconds > _MOST_OVERTIME_SECONDS:
            raise unenforceable(f"it is too complex: its masks take over {1000 * allowed:.0f} ms each")
        if not may_end and (others := int.from_bytes(mask, "little") & ~self.grammar.eos_mask):
            return others.to_bytes(size, "little")
        return mask

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self._native.compute_ff_tokens()[:MAX_DEPTH]

    def likely(self) -> list[int]:
        """Once nothing is forced: the usual tokens for any bytes that must come, which a longer token could cover."""
        return self.grammar.tokenizer.tokenize_bytes(text) if (text := self._native.compute_ff_bytes()) else []


def allows(mask: bytes, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)
