"""Keeps the draft state of each of one target's lanes, and gives each lane a drafter."""

from collections import defaultdict
from collections.abc import Container, Iterable

from draftlane.lanes.lane import Lane
from draftlane.pricing.comparison import LaneScore
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.replicas.learner import LearnerReplica
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.state import DraftState
from draftlane_proto.scopes import LaneResult


class Roster:
    def __init__(
        self, target: TargetReplica, drafters: TargetDrafters, learner: LearnerReplica | None, *, wants_leaves: bool
    ) -> None:
        self.states: dict[Lane, DraftState] = {}
        self._target = target
        self._drafters = drafters
        self._learner = learner
        self._wants_leaves = wants_leaves

    @property
    def is_scoring(self) -> bool:
        """Whether a canary or a learner needs to know what each round does for its lanes."""
        if self._drafters.canary:
            return True
        return bool(self._learner) and any(state.pairing for state in self.states.values())

    def assign(self, lanes: Iterable[Lane]) -> list[DraftState]:
        """Returns the lanes' states. A lane with no usable drafter gets the replica that has the fewest lanes."""
        canary = self._drafters.canary
        choices = [group.replicas_for(self._target) for group in self._drafters.groups]
        states = []
        for lane in lanes:
            if lane not in self.states:
                self.states[lane] = DraftState(lane, self._wants_leaves)
            state = self.states[lane]
            if canary is not (state.entrant and state.entrant.canary):
                state.entrant = canary.enter(began_before=lane.output.rounds > 1) if canary else None
            choice = choices[1] if state.entrant and state.entrant.is_on_canary else choices[0]
            if state.drafter not in choice.keeping_lanes and (choice.taking_lanes or state.drafter):
                state.assign(min(choice.taking_lanes, key=lambda drafter: len(drafter.assignments), default=None))
                self._choose_version(state)
            states.append(state)
        for drafter in self._drafters:
            for chances in self._drafters.chances_of(drafter):
                chances.settle()
        return states

    def keep_only(self, lanes: Container[Lane]) -> list[DraftState]:
        """Takes every other lane off its drafter, and returns the states that they had."""
        gone = [self.states.pop(lane) for lane in list(self.states) if lane not in lanes]
        by_drafter = defaultdict(list)
        for state in gone:
            self._report(state)
            if state.drafter and state.assignment:
                by_drafter[state.drafter].append(state.assignment)
        for drafter, assignments in by_drafter.items():
            drafter.unassign(assignments)
        return gone

    def _choose_version(self, state: DraftState) -> None:
        """Only a lane that has had one version from its start, outside any canary, shows how good that version is."""
        lane = state.lane
        if not (lane.scope and self._learner and state.drafter and self._learner.teaches(state.drafter)):
            return
        pairing = self._learner.pair(lane.scope, state.drafter)
        lane.head_version = pairing.version
        if lane.output.rounds <= 1 and not state.entrant:
            state.pairing = pairing
            state.pairing_score = LaneScore()

    def _report(self, state: DraftState) -> None:
        lane = state.lane
        pairing = state.pairing
        score = state.pairing_score
        if not (self._learner and pairing and score and score.plain_ms):
            return
        if lane.done and lane.head_version == pairing.version:
            result = LaneResult(
                scope=lane.scope,
                version=pairing.version,
                rival=pairing.rival,
                tokens=lane.output_length - 1,
                rounds=lane.output.rounds - 1,
                hits=score.hits,
                trials=score.trials,
                plain_ms=score.plain_ms,
                spent_ms=score.spent_ms,
            )
            self._learner.report(result)
