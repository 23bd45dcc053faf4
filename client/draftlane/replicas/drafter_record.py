"""What is known of one drafter replica with one model. The same replica may be good for one and poor for another."""

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import DrafterChances


class DrafterRecord:
    def __init__(self, *, is_head: bool) -> None:
        self.chances = [DrafterChances() for _ in range(8 if is_head else 4)]  # see `chances_for`
        self.drafts_made = 0
        self.drafts_accepted = 0
        self.too_slow = False  # beside the model's other drafter replicas

    def chances_for(self, lane: Lane, *, has_gaps: bool) -> DrafterChances:
        return self.chances[lane.is_sampled + 2 * bool(lane.grammar) + 4 * has_gaps]
