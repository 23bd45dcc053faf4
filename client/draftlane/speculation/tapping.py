"""Asks the target for the features that heads need, while their holds are being bought. See docs/heads.md."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from draftlane.lanes.lane import Lane
from draftlane.replicas.assignments import Assignment
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.plan import Tap
from draftlane.speculation.policies import DraftPolicy
from draftlane.speculation.state import DraftState


@dataclass(slots=True)
class FeatureRequests:
    """Of one pass."""

    taps: dict[Lane, Tap] = field(default_factory=dict)
    prefilling: list[DraftState] = field(default_factory=list)  # of the lanes that ask
    recomputed_rows: int = 0


class Tapping:
    def __init__(self, policy: DraftPolicy, target: TargetReplica) -> None:
        self._policy = policy
        self._target = target
        self._idle_rounds: WeakKeyDictionary[DrafterReplica, float] = WeakKeyDictionary()
        self._calls: list[asyncio.Task[HoldResult | None]] = []

    def can_feed(self, drafter: DrafterReplica) -> bool:
        """A head's fusion is sent again if the target has lost it."""
        if (fusion := drafter.fusion) and drafter.suits(self._target.info):
            drafter.send_fusion(self._target.fusions)
        return not fusion or self._target.fusions.has(fusion)

    def note_hold(self, drafter: DrafterReplica) -> None:
        """One has been planned."""
        if drafter.fusion:
            self._idle_rounds[drafter] = 0

    def ask(self, states: Sequence[DraftState], prompt_tokens: Mapping[Lane, int], num_lanes: int) -> FeatureRequests:
        """For the lanes of a pass. Those that are not yet decoding have `prompt_tokens` to go."""
        by_head = defaultdict(list)
        asked = FeatureRequests()
        for state in states:
            if state.drafter and state.drafter.fusion and state.max_depth:
                by_head[state.drafter].append(state)
        for head, own in by_head.items():
            if head.fusion and not head.fault and self.can_feed(head):
                new = [state for state in own if state.lane in prompt_tokens]
                new = [s for s in new if self._policy.wants_features(s, num_lanes, prompt_tokens[s.lane])]
                self._idle_rounds[head] = 0 if new else self._idle_rounds.get(head, math.inf) + 1
                is_in_use = self._idle_rounds[head] <= self._policy.idle_rounds_of_features
                asking = [*new, *(state for state in own if is_in_use and state.lane not in prompt_tokens)]
                asked.taps |= dict.fromkeys([state.lane for state in asking], Tap(head.fusion.digest))
                asked.prefilling += new
        return asked

    def fill_gaps(self, asked: FeatureRequests, decoding: Sequence[DraftState], rows: int) -> None:
        """Has one lane's missing features recomputed, the latest first, in a pass that has `rows` so far."""
        taps = asked.taps
        spare = self._target.info.max_rows - rows
        decoding_rows = len(decoding)
        decoding = [s for s in decoding if self._target.info.can_recompute(len(s.lane.history))]
        lacking = [(s, s.assignment) for s in decoding if s.lane in taps and s.assignment and s.assignment.missing]
        for state, assignment in sorted(lacking, key=lambda each: each[1].num_missing) if spare else ():
            if count := min(spare, len(assignment.missing), self._policy.rows_to_recompute(state, decoding_rows, rows)):
                taps[state.lane] = Tap(taps[state.lane].digest, assignment.missing[-count:])
                assignment.missing = assignment.missing[:-count]
                asked.recomputed_rows = count
                return

    @contextmanager
    def absorbing(self, prefilling: Sequence[DraftState], pass_ms: float | None) -> Iterator[None]:
        """A long prompt's features go on to the head during its next pass, so they neither pile up nor hold it up."""
        waiting: dict[DrafterReplica, dict[Assignment, int]] = defaultdict(dict)
        for state in prefilling:
            head = state.drafter
            assignment = state.assignment
            if head and head.ready and assignment and head.assignments.num_features(assignment):
                waiting[head][assignment] = 0
        for head, depths in waiting.items():
            price_ms = pass_ms + head.costs.estimate(1, 1) if pass_ms and head.costs else None
            self._calls.append(
                asyncio.create_task(head.hold(depths, min_chance=0, price_ms=price_ms, vocabulary_size=0))
            )
        try:
            yield
        finally:
            while self._calls:
                self._calls.pop().cancel()

    async def wait_for_heads(self) -> None:
        for call in self._calls:
            await call
