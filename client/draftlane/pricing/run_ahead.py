"""Decides when the target is left to run ahead, and when drafts are worth ending a run."""

from draftlane.policy import Switch
from draftlane.pricing.constants import (
    LEAST_RUN_PASSES,
    LEAST_RUN_SAVING,
    MOST_RUN_PASSES,
    MOST_STOP_CREDIT,
    MOST_STOP_DEBT,
    RUN_HYSTERESIS,
    STOP_SHARE,
    UNPAID_PLANS,
)
from draftlane.pricing.drift import Recent


def is_worthwhile(saved_ms: float, pass_ms: float) -> bool:
    return saved_ms >= LEAST_RUN_SAVING * pass_ms > 0


class RunAhead:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._saved: Recent | None = None  # what a round takes beyond its pass, its queue and its holds
        self._pass_ms = 0.0
        self._has_run = False  # since it was last not worthwhile
        self._unpaid_plans = UNPAID_PLANS - 1  # with no drafts yet to go by, the first plan decides
        self._balance_ms = 0.0  # what rounds have saved over running ahead

    @property
    def is_used(self) -> bool:
        if self._switch != "auto":
            return self._switch == "on"
        return is_worthwhile(self._saved_ms * (RUN_HYSTERESIS if self._has_run else 1), self._pass_ms)

    @property
    def wants_drafts(self) -> bool:
        return self._unpaid_plans < UNPAID_PLANS

    @property
    def may_stop(self) -> bool:
        """Whether a run may be ended to try drafts.

        Each stop costs some rounds, and if those have not been repaid, the next has to wait.
        """
        return self._balance_ms >= -MOST_STOP_DEBT * self._saved_ms

    @property
    def passes(self) -> int:
        """How many passes to allow a run, so that the second half of them outlasts the call that renews it."""
        return min(MOST_RUN_PASSES, LEAST_RUN_PASSES + int(4 * self._saved_ms / max(0.1, self._pass_ms)))

    @property
    def _saved_ms(self) -> float:
        return self._saved.value if self._saved else 0.0

    def observe_plan(self, *, pays: bool) -> None:
        self._unpaid_plans = 0 if pays else self._unpaid_plans + 1

    def observe_pass(self, device_ms: float, *, has_prompt_rows: bool = False) -> None:
        """Learns a pass's time.

        One with prompt rows is longer than any in a run, so it counts only until there is another.
        """
        if not (has_prompt_rows and self._pass_ms):
            self._pass_ms = device_ms

    def observe_overhead(self, ms: float) -> None:
        self._saved = self._saved or Recent(ms, samples=3)
        self._saved.add(ms)
        self._has_run &= self.is_used

    def observe_gain(self, ms: float) -> None:
        """Learns what a round gained over the pass of a run that it could have been."""
        self._balance_ms = min(MOST_STOP_CREDIT * self._pass_ms, self._balance_ms + ms)

    def observe_run(self, ms: float) -> None:
        self._has_run = True
        self._balance_ms = max(self._balance_ms, min(0.0, self._balance_ms + STOP_SHARE * ms))
