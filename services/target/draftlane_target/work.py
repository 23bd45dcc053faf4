"""One lane's part in a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from draftlane_host.grammars.matcher import Matcher
from draftlane_host.lane_table import CachedLane
from draftlane_proto.messages import Leaf, Verdict, Window
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_target.features import Tapping
from draftlane_target.leaves import Leaves
from draftlane_target.masks import Masks


@dataclass(slots=True)
class Work:
    window: Window
    verdict: Verdict
    lane: CachedLane
    version: int  # the lane's version. If that has changed when the pass ends, the lane keeps nothing of it.
    position: int
    tokens: list[int]  # those that are not yet cached
    adapter: int = NO_ADAPTER  # as in Span
    drafts: Sequence[int] = ()
    leaves: Leaves | None = None
    # Its rows of logits, once it is staged: its own, and then its leaves'. Any scored rows come before these.
    rows: range = range(0)
    successor: "Work | None" = None  # in the next pass, if that is queued already
    tapping: Tapping | None = None
    matcher: Matcher | None = None  # if it samples under a grammar
    masks: Masks | None = None  # once they are made

    def accepted_rows(self, sampled: Sequence[int]) -> Iterator[int]:
        """The rows of logits that the lane's new tokens come from. If one is a leaf's, the lane takes the leaf's page.

        A bad row after the first only ends the window: it fails the lane once it is the pending row, as it would have
        with no drafts.
        """
        for accepted, (row, draft) in enumerate(zip(self.rows, [*self.drafts, None], strict=False)):
            if (token := sampled[row]) < 0:
                return
            yield row
            if token != draft:
                if self.leaves and (leaf := Leaf(accepted, token)) in self.leaves.leaves:
                    leaf_row = self.rows[1 + len(self.drafts) + self.leaves.graft(leaf)]
                    if sampled[leaf_row] >= 0:
                        yield leaf_row
                return
