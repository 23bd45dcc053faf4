"""All that is known of one lane's drafts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import CopyChances, DrafterChances, Tally, confidence_bins
from draftlane.pricing.comparison import LaneScore
from draftlane.pricing.constants import LANE_MEMORY
from draftlane.pricing.grants import Grant
from draftlane.protocol import hits_before_a_miss
from draftlane.replicas.assignments import Assignment
from draftlane.replicas.canary import Entrant
from draftlane.replicas.drafter import DrafterReplica
from draftlane.speculation.prompt_lookup import PromptLookup
from draftlane_proto.history import common_length
from draftlane_proto.messages import Drafts, Leaf


@dataclass(slots=True, eq=False)
class DraftState:
    lane: Lane
    wants_leaves: bool
    lookup: PromptLookup = field(default_factory=PromptLookup)
    entrant: Entrant | None = None  # while a canary is on trial
    # These belong to the drafter replica that the lane is assigned to.
    drafter: DrafterReplica | None = None
    assignment: Assignment | None = None
    grant: Grant = field(default_factory=Grant)
    record: Tally = field(default_factory=Tally)
    # These are that drafter's drafts for the next round.
    chain: Sequence[int] = ()
    paid: Sequence[int] = ()  # the places in the chain that no grammar forced, which alone test the drafter
    confidences: Sequence[int] = ()  # the confidence bin of each paid place
    chain_chances: Sequence[float] = ()
    leaves: Sequence[tuple[float, Leaf]] = ()  # with their chances, likeliest first
    # These are the drafts that come from the lane's grammar and from prompt lookup.
    copy: Sequence[int] = ()
    copy_match: int = 0  # the length of the match behind the copy, or 0 if it begins with forced text
    copy_chances: Sequence[float] = ()

    def assign(self, drafter: DrafterReplica | None) -> None:
        """Moves the lane to a drafter, and forgets all that was learnt of it under the old one."""
        if self.drafter and self.assignment:
            self.drafter.unassign([self.assignment])
        self.assignment = drafter.assignments.add(self.lane) if drafter else None
        self.drafter = drafter
        self.grant = Grant()
        self.record = Tally()
        self.chain = ()
        self.chain_chances = ()
        self.leaves = ()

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
        """The record of the lane's drafter, over lanes like this one."""
        assert self.drafter
        assert self.assignment
        return self.drafter.chances_for(self.lane, has_gaps=self.assignment.has_gaps)

    def leaves_beside(self, drafts: Sequence[int], among: int | None = None) -> list[Leaf]:
        """The leaves that branch off these drafts, from `among` the lane's likeliest leaves."""
        return [leaf for _, leaf in self.leaves[:among] if leaf.accepted < common_length(drafts, self.chain)]

    def chances_of(self, drafts: Sequence[int]) -> Sequence[float]:
        """The chances of `drafts`, which are the start of the lane's chain or of its copy."""
        return (self.chain_chances if drafts == self.chain[: len(drafts)] else self.copy_chances)[: len(drafts)]

    def look_up(self, max_depth: int, copy_chances: CopyChances) -> None:
        if depth := min(max_depth, self.lane.tokens_left - 1):
            self.copy, self.copy_match = self.lookup.look_up(self.lane.history.tokens, depth)
            self.copy_chances = copy_chances.chances(self.copy_match, depth) if self.copy else ()

    def take_forced(self) -> None:
        """Makes the text that the lane's grammar forces its copy. A looked-up copy that extends that text is kept."""
        forced = self.lane.forced[: self.lane.tokens_left - 1]
        if not forced:
            return
        count = len(forced)
        chances = self.copy_chances
        later_chances = chances[count:] if common_length(self.copy, forced) == count else ()
        if not later_chances:
            self.copy = forced
        self.copy_match = 0
        self.copy_chances = [1.0] * count + [chance / chances[count - 1] for chance in later_chances]

    def take_chain(self, chain: Drafts, part: slice = slice(None)) -> None:
        """Takes a chain from the lane's drafter. `part` skips drafts that have already come true."""
        record = self.drafter_chances
        self.chain = chain.tokens[part]
        self.confidences = confidence_bins(chain.chances)[part]
        self.paid = range(len(self.chain))
        if self.lane.grammar:
            self._weigh_under_grammar(record, chain.free)
        else:
            self.chain_chances = record.calibrate(self.confidences)
        if chain.runners_up and self.wants_leaves:
            runners_up = zip(record.of_runners_up(self.chain_chances), chain.runners_up[part], strict=False)
            leaves = [
                (chance, Leaf(place, token))
                for place, (chance, token) in enumerate(runners_up)
                if token != self.chain[place]
            ]
            self.leaves = sorted(leaves, reverse=True)

    def _weigh_under_grammar(self, record: DrafterChances, free: Sequence[int]) -> None:
        forced = self.lane.forced
        self.chain = self.chain[: max(1, self.lane.tokens_left - 1)]
        agreed = common_length(self.chain, forced)
        self.paid = [place for place in range(agreed, len(self.chain)) if place not in free]
        self.confidences = [self.confidences[place] for place in self.paid]
        chances = [1.0, *record.calibrate(self.confidences if agreed == len(forced) else [])]
        chances += [0.0] * len(self.paid)  # these are reached only by a chain that contradicts the grammar
        self.chain_chances = [chances[bisect_right(self.paid, place)] for place in range(len(self.chain))]

    def learn(self, tokens: Sequence[int], copy_chances: CopyChances) -> None:
        """Scores the lane's chain and copy against the tokens that the target chose, and drops them."""
        hits = 0
        trials = 0
        if self.chain and (drafter := self.drafter):
            hits, trials = hits_before_a_miss(self.chain, tokens)
            record = self.drafter_chances
            if hits < trials and self.leaves:
                record.learn_runner_up(right=any(leaf == (hits, tokens[hits]) for _, leaf in self.leaves))
            totals = drafter.record_with(self.lane.model)
            totals.drafts_made += len(self.chain)
            totals.drafts_accepted += min(hits, len(tokens) - 1)
            hits = bisect_left(self.paid, hits)
            trials = bisect_left(self.paid, trials)
            record.learn(self.record, self.confidences, hits, trials)
            if score := self.score:
                score.hits += hits
                score.trials += trials
        self.record.add(hits, trials, LANE_MEMORY)
        if self.copy and self.copy_match:
            copy_chances.learn(self.copy_match, *hits_before_a_miss(self.copy, tokens))
        self.chain = ()
        self.chain_chances = ()
        self.leaves = ()
        self.copy = ()
        self.copy_chances = ()

    def learn_wasted_hold(self) -> None:
        """Counts a hold that brought no usable chain as a miss. Otherwise it would be bought again every round."""
        if self.drafter:
            self.drafter_chances.learn(self.record, confidence_bins([0.5]), 0, 1)
            self.record.add(0, 1, 1)
