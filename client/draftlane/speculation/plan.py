"""What a round decides, and what comes of it."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from draftlane.lanes.lane import Lane
from draftlane.protocol import Timing
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane_proto.messages import Leaf


class Tap(NamedTuple):
    """A lane's request for features."""

    digest: str = ""
    recompute: range = range(0)


class Granted(NamedTuple):
    drafts: Sequence[int] = ()
    leaves: Sequence[Leaf] = ()


@dataclass(frozen=True, slots=True)
class Plan:
    """For each lane, in order: what it could have had, and the depth of the hold it gets."""

    lanes: Sequence[Lane] = ()
    bounds: Sequence[int] = ()
    reserved: Sequence[int] = ()
    offered: Sequence[int] = ()
    kept: Sequence[int] = ()
    copying: Sequence[bool] = ()
    min_chance: float = 0.0
    hold_ms: float | None = None  # None if unpriced
    is_paused: bool = False  # holds have lost time, whatever their prices
    prepared: Container[Lane] = ()  # have a chain already, from a right guess
    has_drafts: bool = False  # apart from any holds, and worth a round


@dataclass(frozen=True, slots=True)
class Overlapped:
    """What came of drafting ahead during a pass."""

    lanes: int
    guesses: int
    depth: int
    hits: int
    timings: Mapping[DrafterReplica, Timing]  # of the calls that were answered
    waited_ms: float  # after the pass

    @property
    def timing(self) -> Timing | None:
        """Of the slowest."""
        return max(self.timings.values(), key=lambda timing: timing.total_ms, default=None)


@dataclass(frozen=True, slots=True)
class Observation:
    decoding_lanes: int
    prompt_rows: int  # recomputed ones too
    drafted: int  # leaves too
    accepted: int
    step: Timing
    plan: Plan
    holds: Sequence[HoldResult]  # made side by side, one for each replica
    wall_ms: float
    overlapped: Overlapped | None = None
    ran_ahead: bool = False  # the target did not wait for this pass to be asked for
    is_in_run: bool = False  # as is the pass that starts one

    @property
    def hold(self) -> Timing | None:
        """The one that the round waited for."""
        return max((hold.timing for hold in self.holds), key=lambda timing: timing.total_ms, default=None)

    @property
    def catch_up_tokens(self) -> int:
        return sum(hold.catch_up_tokens for hold in self.holds)

    @property
    def rows(self) -> int:
        return self.decoding_lanes + self.prompt_rows + self.drafted
