"""Times the retries of a poor drafter. It gets no holds, so without a retry its estimate would never change."""

from draftlane.pricing.constants import LEAST_COOLDOWN_ROUNDS, LEAST_TRIAL_SHARE, TRIAL_SHARE


class Cooldown:
    def __init__(self) -> None:
        self.loss_ms = 0.0  # what holds have cost beyond what they saved, since they last broke even
        self._trial_share = TRIAL_SHARE  # halved by each try that fails
        self._ms = 0.0  # since the last hold
        self._rounds = 0

    @property
    def in_debt(self) -> bool:
        """Whether holds have stopped before repaying their cost, as a marginal drafter's do again and again."""
        return self._rounds >= 2 and self._ms * self._trial_share < self.loss_ms

    def charge(self, net_ms: float) -> None:
        if self.loss_ms + net_ms < 0:
            self._trial_share = TRIAL_SHARE
        self.loss_ms = max(0.0, self.loss_ms + net_ms)

    def is_over_after(self, round_ms: float, *, held: bool) -> bool:
        """Counts one round. The cooldown is over once the last try's loss is a small share of the time since."""
        self._ms, self._rounds = (0.0, 0) if held else (self._ms + round_ms, self._rounds + 1)
        if self._rounds < LEAST_COOLDOWN_ROUNDS or self._ms * self._trial_share < self.loss_ms:
            return False
        if self.loss_ms:
            self._trial_share = max(LEAST_TRIAL_SHARE, self._trial_share / 2)
        self.loss_ms = 0.0
        self._ms = 0.0
        self._rounds = 0
        return True
