"""Running totals, for metrics."""

from dataclasses import dataclass

from draftlane.pricing.audit import Saving
from draftlane.speculation.plan import Observation


@dataclass(slots=True)
class Totals:
    """One coordinator's counts, summed over all its targets of one model."""

    rounds: int = 0
    passes_run_ahead: int = 0
    drafted_windows: int = 0
    drafted: int = 0
    accepted: int = 0
    holds_offered: int = 0
    holds_kept: int = 0
    target_network_ms: float = 0.0
    drafter_network_ms: float = 0.0
    predicted_saving_ms: float = 0.0
    actual_saving_ms: float = 0.0
    preemptions: int = 0
    failovers: int = 0

    def add_window(self, drafted: int, accepted: int) -> None:
        self.drafted_windows += drafted > 0
        self.drafted += drafted
        self.accepted += accepted

    def add_round(self, seen: Observation, saving: Saving | None) -> None:
        if saving:
            self.predicted_saving_ms += saving.predicted_ms
            self.actual_saving_ms += saving.actual_ms
        self.rounds += 1
        self.passes_run_ahead += seen.ran_ahead
        self.holds_offered += sum(map(bool, seen.plan.offered))
        self.holds_kept += sum(map(bool, seen.plan.kept))
        self.target_network_ms += seen.step.network_ms
        if seen.hold:
            self.drafter_network_ms += seen.hold.network_ms
