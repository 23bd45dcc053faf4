"""How many more tokens a reply is likely to have. Catching a drafter up on it is repaid over those alone."""

import math

from draftlane.pricing.acceptance import Tally

_PRIOR_TOKENS = 256  # the average reply, until some have ended
_MEMORY = 0.97  # what is kept of the record with each reply


class ReplyLengths:
    def __init__(self) -> None:
        self._endings = Tally()  # before their limit, out of all tokens

    def observe(self, length: int, *, reached_limit: bool) -> None:
        self._endings.add(not reached_limit, length, _MEMORY)

    def tokens_to_come(self, length: int, limit: int) -> float:
        """`limit` is the most that it can still have. One that has outlasted the average is taken to be half done."""
        average = max(length, 1 / self._endings.estimate(1 / _PRIOR_TOKENS, _PRIOR_TOKENS))
        return -average * math.expm1(-limit / average)
