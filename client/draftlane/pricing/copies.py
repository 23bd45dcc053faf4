"""The margin by which copies must beat plain decoding, when there are no other drafts."""

from draftlane.pricing.constants import (
    IDLE_SHORTFALL_MEMORY,
    LEAST_COPY_MARGIN,
    MOST_SHORTFALL,
    PRIOR_SHORTFALL,
    PRIOR_SHORTFALL_ROUNDS,
    SHORTFALL_MEMORY,
)


class CopyMargin:
    """Copies are bought where their chances and their rows' price look best, so they tend to fall short of both."""

    def __init__(self) -> None:
        self._shortfalls = 0.0
        self._rounds = 0.0

    @property
    def value(self) -> float:
        shortfall = (self._shortfalls + PRIOR_SHORTFALL_ROUNDS * PRIOR_SHORTFALL) / (
            self._rounds + PRIOR_SHORTFALL_ROUNDS
        )
        return LEAST_COPY_MARGIN + max(0.0, shortfall)

    def observe(self, *, expected_tokens: float, price_ms: float, tokens: int, ms: float) -> None:
        shortfall = ms / price_ms - tokens / expected_tokens
        self._shortfalls = SHORTFALL_MEMORY * self._shortfalls + max(-MOST_SHORTFALL, min(MOST_SHORTFALL, shortfall))
        self._rounds = SHORTFALL_MEMORY * self._rounds + 1

    def age(self) -> None:
        self._shortfalls *= IDLE_SHORTFALL_MEMORY
        self._rounds *= IDLE_SHORTFALL_MEMORY
