"""All that is known of one lane's drafts."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import CopyChances, DrafterChances, Tally, confidence_bins
from draftlane.pricing.comparison import LaneScore
from draftlane.pricing.constants import LANE_MEMORY, LONGEST_MATCH
from draftlane.pricing.grants import Grant
from draftlane.protocol import hits_before_a_miss
from draftlane.replicas.assignments import Assignment
from draftlane.replicas.canary import Entrant
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.learner import Pairing
from draftlane.speculation.prediction import Prediction
from draftlane.speculation.prompt_lookup import PromptLookup
from draftlane_proto.history import common_length
from draftlane_proto.messages import Drafts, Leaf
from draftlane_proto.scopes import FIRST_HEAD


class CopyRecords:
    """How likely copies have been, for each class of them."""

    def __init__(self) -> None:
        self._chances = {kind: CopyChances() for kind in product((False, True), repeat=2)}

    def of(self, lane: Lane, *, is_predicted: bool) -> CopyChances:
        return self._chances[lane.is_sampled, is_predicted]


@dataclass(slots=True, eq=False)
class DraftState:
    lane: Lane
    wants_leaves: bool
    lookup: PromptLookup = field(default_factory=PromptLookup)
    prediction: Prediction | None = None  # once the lane's has been looked at
    entrant: Entrant | None = None  # while a canary is on trial
    # These belong to the drafter replica that the lane is assigned to.
    drafter: DrafterReplica | None = None
    assignment: Assignment | None = None
    pairing: Pairing | None = None  # if a learner is to hear how it has done
    pairing_score: LaneScore | None = None
    grant: Grant = field(default_factory=Grant)
    record: Tally = field(default_factory=Tally)
    # These are that drafter's drafts for the next round.
    chain: Sequence[int] = ()
    paid: Sequence[int] = ()  # the places in the chain that no grammar forced, which alone test the drafter
    confidences: Sequence[int] = ()  # the confidence bin of each paid place
    chain_chances: Sequence[float] = ()
    leaves: Sequence[tuple[float, Leaf]] = ()  # with their chances, likeliest first
    # These are the drafts that come from the lane's grammar, its prediction and prompt lookup.
    copy: Sequence[int] = ()
    copy_match: int = 0  # the length of the match behind the copy, or 0 if it begins with forced text
    copy_chances: Sequence[float] = ()
    is_predicted: bool = False  # the copy is from the prediction

    def assign(self, drafter: DrafterReplica | None) -> None:
        """Moves the lane to a drafter, and forgets all that was learnt of it under the old one."""
        if self.drafter and self.assignment:
            self.drafter.unassign([self.assignment])
        self.assignment = drafter.assignments.add(self.lane) if drafter else None
        self.drafter = drafter
        self.lane.head_version = FIRST_HEAD
        self.pairing = None
        self.pairing_score = None
        self.grant = Grant()
        self.record = Tally()
        self.chain = ()
        self.chain_chances = ()
        self.leaves = ()

    @property
    def score(self) -> LaneScore | None:
        return self.entrant.canary.score_of(self.entrant) if self.entrant else self.pairing_score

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

    def look_up(self, depth: int, deep_depth: int, copies: CopyRecords, *, searches_context: bool) -> None:
        """Takes a copy from the lane's prediction or its own context, whichever has the longer match.

        The copy has up to `depth` tokens, or after the longest match, up to `deep_depth`.
        """
        lane = self.lane
        most = min(deep_depth, lane.tokens_left - 1)
        if not most:
            return
        copy, match = self.lookup.look_up(lane.history.tokens, most) if searches_context else ([], 0)
        self.is_predicted = False
        if lane.prediction:
            self.prediction = self.prediction or Prediction(lane.prediction, lane.prompt_length)
            predicted, predicted_match = self.prediction.look_up(lane.history.tokens, most)
            if predicted and predicted_match >= match:
                copy = predicted
                match = predicted_match
                self.is_predicted = True
        self.copy = copy if match >= LONGEST_MATCH else copy[:depth]
        self.copy_match = match
        self.copy_chances = copies.of(lane, is_predicted=self.is_predicted).chances(match, len(self.copy))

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
            self._weigh_under_grammar(record, [place - (part.start or 0) for place in chain.free])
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

    def learn(self, tokens: Sequence[int], copies: CopyRecords) -> None:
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
            self._learn_from_copy(tokens, copies)
        self.chain = ()
        self.chain_chances = ()
        self.leaves = ()
        self.copy = ()
        self.copy_chances = ()

    def _learn_from_copy(self, tokens: Sequence[int], copies: CopyRecords) -> None:
        hits, trials = hits_before_a_miss(self.copy, tokens)
        copies.of(self.lane, is_predicted=self.is_predicted).learn(self.copy_match, hits, trials)
        if self.is_predicted:
            self.lane.output.accepted_predictions += min(hits, len(tokens) - 1)
            self.lane.output.rejected_predictions += trials - hits

    def learn_wasted_hold(self) -> None:
        """Counts a hold that brought no usable chain as a miss. Otherwise it would be bought again every round."""
        if self.drafter:
            self.drafter_chances.learn(self.record, confidence_bins([0.5]), 0, 1)
            self.record.add(0, 1, 1)
