"""What is known of one drafter replica with one model. The same replica may be good for one and poor for another."""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import DrafterChances


class LaneClass(NamedTuple):
    """The traits of a lane that change how often its drafts are accepted."""

    is_sampled: bool
    has_grammar: bool
    has_gaps: bool  # its head lacks some of its features


class DrafterRecord:
    def __init__(self, *, may_have_gaps: bool) -> None:
        either = False, True
        classes = product(either, either, either if may_have_gaps else [False])
        self._chances = {LaneClass(*traits): DrafterChances() for traits in classes}
        self.drafts_made = 0
        self.drafts_accepted = 0
        self.too_slow = False  # compared with the model's other drafter replicas

    @property
    def chances(self) -> Collection[DrafterChances]:
        return self._chances.values()

    def chances_for(self, lane: Lane, *, has_gaps: bool) -> DrafterChances:
        return self._chances[LaneClass(lane.is_sampled, has_grammar=bool(lane.grammar), has_gaps=has_gaps)]
