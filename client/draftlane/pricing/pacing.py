"""Deciding takes time too. While no lane gets a draft, ever more rounds go by without a decision."""

from draftlane.pricing.constants import IDLE_ROUNDS_A_SKIP, MOST_SKIPPED_ROUNDS, REPLANNED_LOAD


class Pacing:
    def __init__(self) -> None:
        self._idle_rounds = 0  # consecutive rounds with no draft
        self._rounds_to_skip = 0
        self._planned_lanes = 0  # in the last round that was planned

    def plans_round(self, num_lanes: int) -> bool:
        """Counts a round, and returns whether it is to be planned."""
        if self._skips(num_lanes):
            return False
        self._rounds_to_skip = min(MOST_SKIPPED_ROUNDS, self._idle_rounds // IDLE_ROUNDS_A_SKIP)
        self._planned_lanes = num_lanes
        return True

    def skips_run_pass(self, num_lanes: int, *, may_stop: bool) -> bool:
        """Counts a pass of a run, and returns whether to skip it. A plan follows only if the run `may_stop`."""
        if self._skips(num_lanes):
            self._idle_rounds += 1
            return True
        if not may_stop:
            self._rounds_to_skip = MOST_SKIPPED_ROUNDS
        return False

    def note_purchase(self) -> None:
        """A plan that buys drafts may end a run, and then the round after it must be planned."""
        self._rounds_to_skip = 0

    def observe(self, *, is_idle: bool) -> None:
        self._idle_rounds = self._idle_rounds + 1 if is_idle else 0

    def _skips(self, num_lanes: int) -> bool:
        # This also holds while there are no lanes, which says nothing about drafts.
        if num_lanes <= REPLANNED_LOAD * self._planned_lanes:
            self._idle_rounds = 0
        if not (self._idle_rounds and self._rounds_to_skip):
            return False
        self._rounds_to_skip -= 1
        return True
