"""One drafted round, from the moment that its lanes are picked until its accounts are done."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftlane.lanes.lane import Lane
from draftlane.pricing.prices import Prices
from draftlane.protocol import Timing
from draftlane.replicas.drafter import HoldResult
from draftlane.speculation.collection import Collecting
from draftlane.speculation.kinds.interface import HoldCall, PassExtras
from draftlane.speculation.overlap import OverlapPlan
from draftlane.speculation.plan import Batch, Granted, Observation, Outputs, Overlapped, Plan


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
    batch: Batch
    extras: Sequence[PassExtras]
    collecting: Collecting | None = None  # which is then the last of the extras
    pricing: Stopwatch = field(default_factory=Stopwatch)
    # These are set when it is sent.
    started: float = 0.0  # on the event loop's clock
    prompt_rows: int = 0  # including any rows that the extras took
    draft_rows: int = 0  # for drafts and leaves
    resting_lanes: int = 0
    granted: Mapping[Lane, Granted] = field(default_factory=dict)
    prices: Prices | None = None
    price_ms: float | None = None
    overlap: OverlapPlan = field(default_factory=OverlapPlan)
    extra_calls: list[HoldCall] = field(default_factory=list)
    # These are set as the round goes on.
    plan: Plan = field(default_factory=Plan)  # for the next pass
    outputs: Outputs = field(default_factory=Outputs)
    overlapped: Overlapped | None = None
    holds: Sequence[HoldResult] = ()
    is_staggered: bool = False
    ended: float = 0.0

    def add_drafts(self) -> None:
        """Puts each lane's drafts in its window, with whatever its drafter needs from the pass."""
        windows = self.batch.windows
        for lane, granted in self.granted.items():
            windows[lane].drafts, windows[lane].leaves = granted
        for extras in self.extras:
            for lane, window in windows.items():
                extras.amend(lane, window)

    def observation(self, step: Timing) -> Observation:
        chosen = self.outputs.chosen
        return Observation(
            decoding_lanes=len(self.batch.decoding),
            prompt_rows=self.prompt_rows,
            drafted=self.draft_rows,
            accepted=sum(map(len, chosen.values())) - len(chosen),
            step=step,
            plan=self.plan,
            holds=self.holds,
            wall_ms=(self.ended - self.started) * 1000,
            overlapped=self.overlapped,
            gave_tokens=bool(chosen),
            pass_prices=self.prices,
            resting_lanes=self.resting_lanes,
            is_staggered=self.is_staggered,
        )

    def close(self) -> None:
        """Cancels any drafter call that was started with the pass, and is still running."""
        for call in (*self.extra_calls, *self.overlap.calls):
            call.cancel()
