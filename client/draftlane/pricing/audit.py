"""Checks that holds save the time they were bought to save, and stops them for a while if they lose it instead."""

from collections import deque
from dataclasses import dataclass

from draftlane.pricing.confidence import ratio_interval
from draftlane.pricing.cooldown import TRIAL_SHARE

# A hold is skipped now and then, since only a round without one shows what such a round costs. This share of the time
# goes to that: at first, once checks have agreed with the prices, and straight after one that did not.
_FIRST_CHECK_SHARE = 0.08
_CHECK_SHARE = 0.004
_URGENT_CHECK_SHARE = 0.25
_CHECK_DECAY = 0.4
_AGREEMENT = 0.9
_CHECKS = 8
# In rounds: the most savings that may excuse later losses, and the limits of the loss that is put down to chance.
_MOST_CREDIT = 8.0
_LEAST_ALLOWANCE = 2.0
_MOST_ALLOWANCE = 8.0
_MEMORY = 0.9
_LANE_VARIANCE = 0.5  # at least, of one lane's savings: a run of misses looks steady, and is not
_LIGHTER_LOAD = 0.6  # of the lanes at which holds failed; with fewer, there is more to gain, and they are tried again


@dataclass(frozen=True, kw_only=True)
class Saving:
    """Of one hold and the pass that verified it, over a round with no hold. Catching up is not counted."""

    predicted_ms: float
    actual_ms: float
    plain_ms: float  # that round's length


class Audit:
    def __init__(self) -> None:
        # Each is a pass's overrun after no hold, over that of the held one before it.
        self._checks: deque[float] = deque(maxlen=_CHECKS)
        self._plain_over_held = 1.0
        self._last_overrun: float | None = None  # of the last pass over its price, if that followed a hold
        self._check_share = _FIRST_CHECK_SHARE
        self._held_rounds = 0
        self._balance = 0.0  # what holds have saved, in rounds
        self._mean = 0.0  # of one hold's saving, in rounds
        self._variance = 0.0
        self._pause_ms = 0.0
        self._paused_lanes = 0

    @property
    def margin(self) -> float:
        """The gain that the next hold needs, or else the round is worth more as a check."""
        return self._check_share * self._held_rounds

    def allows_holds(self, lanes: int) -> bool:
        return self._pause_ms <= 0 or lanes < _LIGHTER_LOAD * self._paused_lanes

    def plain_pass_ms(self, price_ms: float, overrun: float) -> float:
        """What a pass of this price would have taken just now with no hold before it, when the real one took `overrun`
        times its own. So the machine's noise is in both, and what a hold does to the next pass is in one."""
        return price_ms * overrun * self._plain_over_held

    def observe_round(self, wall_ms: float, overrun: float | None, *, followed_hold: bool, held: bool) -> None:
        """`overrun` is None if something else was in the pass or beside it."""
        self._pause_ms -= wall_ms
        if self._held_rounds and not held:
            self._check_share = max(_CHECK_SHARE, min(_FIRST_CHECK_SHARE, self._check_share * _CHECK_DECAY))
        self._held_rounds = self._held_rounds + 1 if held else 0
        if overrun and self._last_overrun and not followed_hold:
            self._take_check(overrun / self._last_overrun)
        self._last_overrun = overrun if followed_hold else None

    def _take_check(self, ratio: float) -> None:
        """Only as much of a difference is believed as noise cannot explain."""
        self._checks.append(ratio)
        believed = min(1.0, (ratio_interval(self._checks) or [1.0])[-1])
        if ratio < _AGREEMENT * believed:
            self._check_share = _URGENT_CHECK_SHARE
        if believed < _AGREEMENT * self._plain_over_held:
            self._balance = min(0.0, self._balance)  # what was saved before was reckoned wrongly
        self._plain_over_held = believed

    def observe_saving(self, saving: Saving, lanes: int) -> None:
        saved = max(-1.0, saving.actual_ms / saving.plain_ms)  # one accident cannot stop holds
        self._variance = _MEMORY * self._variance + (1 - _MEMORY) * (saved - self._mean) ** 2
        self._mean = _MEMORY * self._mean + (1 - _MEMORY) * saved
        self._balance = min(_MOST_CREDIT, self._balance + saved)
        # Holds that pay as predicted fall this far behind by chance about once in e ** 8 starts.
        by_chance = 4 * max(self._variance, _LANE_VARIANCE / lanes) / max(1e-3, saving.predicted_ms / saving.plain_ms)
        if self._balance < -min(_MOST_ALLOWANCE, max(_LEAST_ALLOWANCE, by_chance)):
            self._pause_ms = -self._balance * saving.plain_ms / TRIAL_SHARE
            self._paused_lanes = lanes
            self._balance = 0.0
            self._check_share = _FIRST_CHECK_SHARE
