"""All that is known of one lane's drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import CopyChances, DrafterChances, Tally, confidence_bins
from draftlane.pricing.comparison import LaneScore
from draftlane.pricing.grants import Grant
from draftlane.protocol import hits_before_a_miss
from draftlane.replicas.assignments import Assignment
from draftlane.replicas.canary import Entrant
from draftlane.replicas.drafter import DrafterReplica
from draftlane.speculation.prompt_lookup import PromptLookup
from draftlane_proto.history import common_length
from draftlane_proto.messages import Drafts, Leaf

_LANE_MEMORY = 0.95  # what a lane's own record keeps each round; with no holds, it decays to the drafter's average


@dataclass(slots=True, eq=False)
class DraftState:
    lane: Lane
    wants_leaves: bool
    lookup: PromptLookup = field(default_factory=PromptLookup)
    entrant: Entrant | None = None  # while a canary is on trial
    # With the drafter replica that it is assigned to:
    drafter: DrafterReplica | None = None
    assignment: Assignment | None = None
    grant: Grant = field(default_factory=Grant)
    record: Tally = field(default_factory=Tally)
    # For its next round, from that drafter:
    chain: Sequence[int] = ()
    confidences: Sequence[int] = ()
    chain_chances: Sequence[float] = ()
    leaves: Sequence[tuple[float, Leaf]] = ()  # with their chances, likeliest first
    # And from prompt lookup:
    copy: Sequence[int] = ()
    copy_match: int = 0
    copy_chances: Sequence[float] = ()

    def assign(self, drafter: DrafterReplica | None) -> None:
        """All that was learnt of the lane under its old drafter goes with that."""
        if self.drafter and self.assignment:
            self.drafter.unassign([self.assignment])
        self.drafter, self.assignment = drafter, drafter.assignments.add(self.lane) if drafter else None
        self.grant, self.record = Grant(), Tally()
        self.chain = self.chain_chances = self.leaves = ()

    @property
    def score(self) -> LaneScore | None:
        return self.entrant.canary.score_of(self.entrant) if self.entrant else None

    @property
    def max_depth(self) -> int:
        return self.drafter.assignments.max_depth(self.assignment) if self.drafter and self.assignment else 0

    @property
    def catch_up_tokens(self) -> int:
        return self.drafter.assignments.catch_up_tokens(self.assignment) if self.drafter and self.assignment else 0

    @property
    def drafter_chances(self) -> DrafterChances:
        """Its drafter's record, over lanes like this one."""
        assert self.drafter
        assert self.assignment
        return self.drafter.chances_for(self.lane, has_gaps=self.assignment.has_gaps)

    def leaves_beside(self, drafts: Sequence[int], among: int | None = None) -> list[Leaf]:
        """Of its likeliest leaves, those whose own draft is among these."""
        return [leaf for _, leaf in self.leaves[:among] if leaf.accepted < common_length(drafts, self.chain)]

    def chances_of(self, drafts: Sequence[int]) -> Sequence[float]:
        """`drafts` are the start of its chain, or of its copy."""
        return (self.chain_chances if drafts == self.chain[: len(drafts)] else self.copy_chances)[: len(drafts)]

    def look_up(self, max_depth: int, copy_chances: CopyChances) -> None:
        if depth := min(max_depth, self.lane.tokens_left - 1):
            self.copy, self.copy_match = self.lookup.look_up(self.lane.history.tokens, depth)
            self.copy_chances = copy_chances.chances(self.copy_match, depth) if self.copy else ()

    def take_chain(self, chain: Drafts, part: slice = slice(None)) -> None:
        """From its drafter. A later `part` is for when the drafts before it have come true."""
        record = self.drafter_chances
        self.chain, self.confidences = chain.tokens[part], confidence_bins(chain.chances)[part]
        self.chain_chances = record.calibrate(self.confidences)
        if chain.runners_up and self.wants_leaves:
            leaves = zip(record.of_runners_up(self.chain_chances), enumerate(chain.runners_up[part]), strict=True)
            self.leaves = sorted(
                [(c, Leaf(*leaf)) for c, leaf in leaves if leaf[1] != self.chain[leaf[0]]], reverse=True
            )

    def learn(self, tokens: Sequence[int], copy_chances: CopyChances) -> None:
        """Scores both its drafts against what the target chose, and drops them."""
        hits = trials = 0
        if self.chain and (drafter := self.drafter):
            (hits, trials), record = hits_before_a_miss(self.chain, tokens), self.drafter_chances
            record.learn(self.record, self.confidences, hits, trials)
            if hits < trials and self.leaves:
                record.learn_runner_up(right=any(leaf == (hits, tokens[hits]) for _, leaf in self.leaves))
            drafter.drafts_made += len(self.chain)
            drafter.drafts_accepted += min(hits, len(tokens) - 1)
            if score := self.score:
                score.hits, score.trials = score.hits + hits, score.trials + trials
        self.record.add(hits, trials, _LANE_MEMORY)
        if self.copy:
            copy_chances.learn(self.copy_match, *hits_before_a_miss(self.copy, tokens))
        self.chain = self.chain_chances = self.leaves = self.copy = self.copy_chances = ()

    def learn_wasted_hold(self) -> None:
        """A bad answer, or no room, counts as a miss. Otherwise that hold would be bought again every round."""
        if self.drafter:
            self.drafter_chances.learn(self.record, confidence_bins([0.5]), 0, 1)
            self.record.add(0, 1, 1)
