"""How many more tokens a reply is likely to have. Catching a drafter up on it is repaid over those alone."""

import math

from draftlane.pricing.acceptance import Tally
from draftlane.pricing.constants import PRIOR_REPLY_TOKENS, REPLY_LENGTH_MEMORY


class ReplyLengths:
    def __init__(self) -> None:
        self._endings = Tally()  # replies that ended before their limit, out of all tokens

    def observe(self, length: int, *, reached_limit: bool) -> None:
        self._endings.add(not reached_limit, length, REPLY_LENGTH_MEMORY)

    def tokens_to_come(self, length: int, limit: int) -> float:
        """Estimates the rest of a reply that has `length` tokens and may have `limit` more.

        One that has outlasted the average is taken to be half done.
        """
        average = max(length, 1 / self._endings.estimate(1 / PRIOR_REPLY_TOKENS, PRIOR_REPLY_TOKENS))
        return -average * math.expm1(-limit / average)
