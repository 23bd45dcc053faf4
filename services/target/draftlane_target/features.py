"""One lane's features from a pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from draftlane_host.lane_table import CachedLane
from draftlane_proto.fusion import Features
from draftlane_runtime.cache.fork import Fork
from draftlane_runtime.runner import Span
from draftlane_runtime.taps import PlacedFusion


@dataclass(slots=True)
class Tapping:
    fusion: PlacedFusion
    recompute: range
    first_row: int = 0  # of the pass, once it is staged: those that are recomputed come first

    def spans(self, lane: CachedLane) -> list[Span]:
        """The spans that compute missing features again.

        A row has the same bits whenever it is computed, so these leave even shared pages as they were. They go through
        a copy of the page table, since the rows that share one table must be consecutive.
        """
        tokens = lane.history.tokens[self.recompute.start : self.recompute.stop]
        return [Span(tokens, self.recompute.start, Fork.whole(lane.pages), 0, fusion=self.fusion)] if tokens else []

    def take(self, fused: NDArray[Any], position: int, rows: Sequence[int], room: int) -> list[Features]:
        """Takes the lane's features from a pass, but only the latest `room` of them.

        `rows` are those of its window that the lane commits, from `position` on.
        """
        own_start = self.first_row + len(self.recompute)
        found = []
        earlier = range(self.first_row, own_start)
        for start, chosen in ((position, [own_start + row for row in rows]), (self.recompute.start, earlier)):
            if count := min(room, len(chosen)):
                first = chosen[-count]
                last = chosen[-1]  # only a leaf's row stands apart
                vectors = fused[first : last + 1] if last - first < count else fused[list(chosen[-count:])]
                found.append(Features(start + len(chosen) - count, vectors.tobytes()))
                room -= count
        return found
