"""Keeps the collecting of samples within a share of the target's time."""

from draftlane.pricing.constants import CHOICES_MS_A_ROW, CHOICES_MS_A_SCORE, COLLECTING_WINDOW_MS


def choices_ms(rows: int, vocabulary_size: int) -> float:
    """Estimates what listing the top choices costs. It is part of a call that cannot time it apart."""
    return rows * (CHOICES_MS_A_ROW + CHOICES_MS_A_SCORE * vocabulary_size)


class CollectionBudget:
    """Every pass earns its share, and collecting spends it. A lane's cost is not known ahead, so it may run a debt."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._credit_ms = 0.0

    @property
    def may_start(self) -> bool:
        return self._credit_ms >= 0

    @property
    def must_stop(self) -> bool:
        return self._credit_ms < -self._share * COLLECTING_WINDOW_MS

    def observe(self, pass_ms: float, cost_ms: float = 0.0) -> None:
        """`pass_ms` includes the cost."""
        credit_ms = self._credit_ms + self._share * pass_ms - min(pass_ms, cost_ms)
        self._credit_ms = min(credit_ms, self._share * COLLECTING_WINDOW_MS)
