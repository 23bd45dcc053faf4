"""What is known of one drafter replica with one model. The same replica may be good for one and poor for another."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, product
from typing import NamedTuple

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import DrafterChances

_MOST_VARIANTS = 256  # every round looks at each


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
        # By adapter and version of the head, with the longest unused first. An adapter goes by its name, since its next
        # version is much like its last.
        self._of_variants: OrderedDict[tuple[str, str, LaneClass], DrafterChances] = OrderedDict()
        self.drafts_made = 0
        self.drafts_accepted = 0
        self.too_slow = False  # compared with the model's other drafter replicas

    @property
    def chances(self) -> Iterable[DrafterChances]:
        return chain(self._chances.values(), self._of_variants.values())

    def chances_for(self, lane: Lane, *, has_gaps: bool) -> DrafterChances:
        lane_class = LaneClass(lane.is_sampled, has_grammar=bool(lane.grammar), has_gaps=has_gaps)
        if not (lane.adapter or lane.head_version):
            return self._chances[lane_class]
        key = lane.adapter.name if lane.adapter else "", lane.head_version, lane_class
        if key not in self._of_variants:
            self._of_variants[key] = DrafterChances()
            if len(self._of_variants) > _MOST_VARIANTS:
                self._of_variants.popitem(last=False)
        self._of_variants.move_to_end(key)
        return self._of_variants[key]
