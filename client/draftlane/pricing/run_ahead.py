"""Decides when the target is left to run ahead, and when drafts are worth ending that. See docs/pricing.md."""

from draftlane.policy import Switch
from draftlane.pricing.drift import Recent

# Of a pass. For less, it is not worth the pass that is wasted at the end of a reply, or that a new request waits for.
_LEAST_SAVING = 0.05
_HYSTERESIS = 2  # once it is used, the saving may fall by this factor. Each stop measures it again, with new noise.
_UNPAID_PLANS = 3  # in a row, before a run starts: one or two are a check of the prices, or the end of a reply
_STOP_SHARE = 0.001  # of the time, at most, goes to stops that are not repaid
_LEAST_PASSES = 32
_MOST_PASSES = 256
_MOST_CREDIT = 16  # in passes
_MOST_DEBT = 4  # in what running ahead saves a round


def is_worthwhile(saved_ms: float, pass_ms: float) -> bool:
    return saved_ms >= _LEAST_SAVING * pass_ms > 0


class RunAhead:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._saved: Recent | None = None  # what a round takes beyond its pass, its queue and its holds
        self._pass_ms = 0.0
        self._has_run = False  # since it was last not worthwhile
        self._unpaid_plans = _UNPAID_PLANS - 1  # with no drafts yet to go by, the first plan decides
        self._balance_ms = 0.0  # what rounds have saved over running ahead

    @property
    def is_used(self) -> bool:
        if self._switch != "auto":
            return self._switch == "on"
        return is_worthwhile(self._saved_ms * (_HYSTERESIS if self._has_run else 1), self._pass_ms)

    @property
    def wants_drafts(self) -> bool:
        return self._unpaid_plans < _UNPAID_PLANS

    @property
    def may_stop(self) -> bool:
        """Each stop takes some rounds without drafts. If those have not been repaid, the next has to wait."""
        return self._balance_ms >= -_MOST_DEBT * self._saved_ms

    @property
    def passes(self) -> int:
        """An allowance, whose second half outlasts the call that renews it."""
        return min(_MOST_PASSES, _LEAST_PASSES + int(4 * self._saved_ms / max(0.1, self._pass_ms)))

    @property
    def _saved_ms(self) -> float:
        return self._saved.value if self._saved else 0.0

    def observe_plan(self, *, pays: bool) -> None:
        self._unpaid_plans = 0 if pays else self._unpaid_plans + 1

    def observe_pass(self, device_ms: float, *, has_prompt_rows: bool = False) -> None:
        """One with prompt rows is longer than any in a run, and so errs on the safe side until there is another."""
        if not (has_prompt_rows and self._pass_ms):
            self._pass_ms = device_ms

    def observe_overhead(self, ms: float) -> None:
        self._saved = self._saved or Recent(ms, samples=3)
        self._saved.add(ms)
        self._has_run &= self.is_used

    def observe_gain(self, ms: float) -> None:
        """Of a round that could have been a pass of a run."""
        self._balance_ms = min(_MOST_CREDIT * self._pass_ms, self._balance_ms + ms)

    def observe_run(self, ms: float) -> None:
        self._has_run = True
        self._balance_ms = max(self._balance_ms, min(0.0, self._balance_ms + _STOP_SHARE * ms))
