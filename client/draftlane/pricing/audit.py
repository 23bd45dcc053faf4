"""Checks that holds save the time they were bought to save, and stops them for a while if they lose it instead."""

from collections import deque
from dataclasses import dataclass

from draftlane.pricing.confidence import ratio_interval
from draftlane.pricing.constants import (
    CHECK_AGREEMENT,
    CHECK_DECAY,
    CHECK_SHARE,
    FIRST_CHECK_SHARE,
    KEPT_CHECKS,
    LEAST_ALLOWANCE,
    LEAST_LANE_VARIANCE,
    LIGHTER_LOAD,
    MOST_ALLOWANCE,
    MOST_AUDIT_CREDIT,
    SAVINGS_MEMORY,
    TRIAL_SHARE,
    URGENT_CHECK_SHARE,
)


@dataclass(frozen=True, kw_only=True)
class Saving:
    """What one hold and the pass that verified it saved, compared with a round that had no hold.

    Catching up is not counted.
    """

    predicted_ms: float
    actual_ms: float
    plain_ms: float  # the time of a round with no hold


class Audit:
    def __init__(self) -> None:
        # Each check is the overrun of a pass that followed no hold, divided by that of the pass before it.
        self._checks: deque[float] = deque(maxlen=KEPT_CHECKS)
        self._plain_over_held = 1.0
        self._last_overrun: float | None = None  # of the last pass, if that followed a hold
        self._check_share = FIRST_CHECK_SHARE
        self._held_rounds = 0
        self._balance = 0.0  # what holds have saved, in rounds
        self._mean = 0.0  # of one hold's saving, in rounds
        self._variance = 0.0
        self._pause_ms = 0.0
        self._paused_lanes = 0

    @property
    def margin(self) -> float:
        """The gain that the next hold must offer. For less, the round is worth more as a check."""
        return self._check_share * self._held_rounds

    def allows_holds(self, lanes: int) -> bool:
        return self._pause_ms <= 0 or lanes < LIGHTER_LOAD * self._paused_lanes

    def plain_pass_ms(self, price_ms: float, overrun: float) -> float:
        """Estimates what a pass of this price would have taken just now, with no hold before it.

        The real pass took `overrun` times its own price. So the machine's noise is in both figures, and what a hold
        does to the next pass is only in the real one.
        """
        return price_ms * overrun * self._plain_over_held

    def observe_round(self, wall_ms: float, overrun: float | None, *, followed_hold: bool, held: bool) -> None:
        """Counts a round.

        `overrun` is its pass's time over its price, or None if other work was in the pass or beside it.
        """
        self._pause_ms -= wall_ms
        if self._held_rounds and not held:
            self._check_share = max(CHECK_SHARE, min(FIRST_CHECK_SHARE, self._check_share * CHECK_DECAY))
        self._held_rounds = self._held_rounds + 1 if held else 0
        if overrun and self._last_overrun and not followed_hold:
            self._take_check(overrun / self._last_overrun)
        self._last_overrun = overrun if followed_hold else None

    def _take_check(self, ratio: float) -> None:
        """Learns from one check, and believes only as much of a difference as noise cannot explain."""
        self._checks.append(ratio)
        believed = min(1.0, (ratio_interval(self._checks) or [1.0])[-1])
        if ratio < CHECK_AGREEMENT * believed:
            self._check_share = URGENT_CHECK_SHARE
        if believed < CHECK_AGREEMENT * self._plain_over_held:
            self._balance = min(0.0, self._balance)  # what was saved before was reckoned wrongly
        self._plain_over_held = believed

    def observe_saving(self, saving: Saving, lanes: int) -> None:
        """Adds a saving to the balance, and pauses holds if they have lost more than chance explains."""
        saved = max(-1.0, saving.actual_ms / saving.plain_ms)  # one accident cannot stop holds
        self._variance = SAVINGS_MEMORY * self._variance + (1 - SAVINGS_MEMORY) * (saved - self._mean) ** 2
        self._mean = SAVINGS_MEMORY * self._mean + (1 - SAVINGS_MEMORY) * saved
        self._balance = min(MOST_AUDIT_CREDIT, self._balance + saved)
        # Holds that pay as predicted fall this far behind by chance about once in e ** 8 starts.
        by_chance = (
            4 * max(self._variance, LEAST_LANE_VARIANCE / lanes) / max(1e-3, saving.predicted_ms / saving.plain_ms)
        )
        if self._balance < -min(MOST_ALLOWANCE, max(LEAST_ALLOWANCE, by_chance)):
            self._pause_ms = -self._balance * saving.plain_ms / TRIAL_SHARE
            self._paused_lanes = lanes
            self._balance = 0.0
            self._check_share = FIRST_CHECK_SHARE
