"""One pass, from the moment that its drafts are granted until its verdicts have been read."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftlane.lanes.lane import Lane
from draftlane.speculation.kinds.interface import HoldCall, PassExtras
from draftlane.speculation.overlap import OverlapPlan
from draftlane.speculation.plan import Granted
from draftlane_proto.messages import Window


class Stopwatch:
    """Adds up the time that is spent inside it."""

    def __init__(self) -> None:
        self.ms = 0.0
        self._started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.ms += (time.perf_counter() - self._started) * 1000


@dataclass(slots=True, kw_only=True)
class DraftedPass:
    started: float  # on the event loop's clock
    decoding_lanes: int
    prompt_rows: int  # including any rows that the extras took
    draft_rows: int  # for drafts and leaves
    granted: Mapping[Lane, Granted]
    price_ms: float | None  # None if there are no prices
    extras: Sequence[PassExtras]
    overlap: OverlapPlan
    extra_calls: list[HoldCall] = field(default_factory=list)
    pricing: Stopwatch = field(default_factory=Stopwatch)

    def amend(self, lane: Lane, window: Window) -> None:
        """Puts a lane's drafts in its window, with whatever its drafter needs from the pass."""
        if granted := self.granted.get(lane):
            window.drafts = granted.drafts
            window.leaves = granted.leaves
        for extras in self.extras:
            extras.amend(lane, window)

    def close(self) -> None:
        """Cancels any drafter call that was started with the pass, and is still running."""
        for call in (*self.extra_calls, *self.overlap.calls):
            call.cancel()
