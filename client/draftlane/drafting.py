"""The drafts that lanes have in hand, what is learnt from them, and the two policies that need no prices."""

import asyncio
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from draftlane.calls import Chain, Guess, Leaf, Timing
from draftlane.drafter import Drafter, HoldResult
from draftlane.drafter_pool import DrafterPool
from draftlane.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.chances import CopyChances, Tally, claims_of, hits_before_a_miss
from draftlane.pricing.copies import Copier
from draftlane.pricing.grants import Grant
from draftlane.pricing.prices import Prices
from draftlane.target import Target
from draftlane_proto.history import common_length

_LANE_MEMORY = 0.95  # what a lane's own record keeps each round; unheld, it decays to the drafter's average


@dataclass(slots=True)
class Hand:
    """One lane's drafts for its next round, and its record."""

    drafter: Drafter | None = None  # the lane's home
    chain: Sequence[int] = ()
    claims: Sequence[int] = ()
    chain_chances: Sequence[float] = ()
    leaves: Sequence[tuple[float, Leaf]] = ()  # with their chances, likeliest first
    copy: Sequence[int] = ()
    copy_match: int = 0
    copy_chances: Sequence[float] = ()
    grant: Grant = field(default_factory=Grant)
    record: Tally = field(default_factory=Tally)
    copier: Copier = field(default_factory=Copier)

    def leaves_beside(self, drafts: Sequence[int], among: int | None = None) -> list[Leaf]:
        """Of its likeliest leaves, those whose own draft is among these."""
        return [leaf for _, leaf in self.leaves[:among] if leaf[0] < common_length(drafts, self.chain)]

    def chances_of(self, drafts: Sequence[int]) -> Sequence[float]:
        """`drafts` are the start of its chain, or of its copy."""
        return (self.chain_chances if drafts == self.chain[: len(drafts)] else self.copy_chances)[: len(drafts)]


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
    prepared: Container[Lane] = ()  # have a chain already, from a right guess


@dataclass(frozen=True, slots=True)
class Overlapped:
    """What came of drafting ahead during a pass."""

    lanes: int
    guesses: int
    depth: int
    hits: int
    timing: Timing | None  # of the slowest call that was answered
    waited_ms: float  # after the pass


@dataclass(frozen=True, slots=True)
class Observation:
    decoding_lanes: int
    prompt_rows: int
    drafted: int  # leaves too
    accepted: int
    step: Timing
    plan: Plan
    holds: Sequence[HoldResult]  # made side by side, one for each replica
    wall_ms: float
    overlapped: Overlapped | None = None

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


class Drafting:
    """The fixed and floor policies. PricedDrafting replaces the decisions, and keeps the rest."""

    prices: Prices | None = None

    def __init__(self, policy: Policy, target: Target, drafters: DrafterPool) -> None:
        self.policy, self.target, self.drafters = policy, target, drafters
        self.hands: dict[Lane, Hand] = {}
        self._wants_leaves = policy.trees == "on" or (policy.trees == "auto" and policy.kind == "priced")
        self._copy_chances = CopyChances(), CopyChances()  # greedy, sampled

    def keep_only(self, lanes: Container[Lane]) -> None:
        gone = defaultdict(list)
        for lane in [lane for lane in self.hands if lane not in lanes]:
            if drafter := self.hands.pop(lane).drafter:
                gone[drafter].append(lane)
        for drafter, its_lanes in gone.items():
            drafter.forget(its_lanes)

    def catch_up_ms(self, lane: Lane, drafter: Drafter, first_chance: float) -> float:
        """One round's share of sending the drafter the lane's backlog."""
        return 0.0

    def grant(self, lanes: Sequence[Lane], mandatory_rows: int) -> dict[Lane, Granted]:
        granted = self._share_rows(lanes, mandatory_rows)
        if self.policy.trees == "on":
            spare = self.target.info.max_rows - mandatory_rows - sum(len(each.drafts) for each in granted.values())
            for lane, (drafts, _) in granted.items():
                granted[lane] = Granted(drafts, leaves := self.hands[lane].leaves_beside(drafts)[:spare])
                spare -= len(leaves)
        return granted

    def _share_rows(self, lanes: Sequence[Lane], mandatory_rows: int) -> dict[Lane, Granted]:
        """Shares the spare rows, the first draft of each lane before the second of any."""
        wanted = {lane: self._worth_verifying(hand) for lane in lanes if (hand := self.hands.get(lane))}
        ranked = sorted((depth, index) for index, drafts in enumerate(wanted.values()) for depth in range(len(drafts)))
        rows = {index: depth + 1 for depth, index in ranked[: self.target.info.max_rows - mandatory_rows]}
        return {lane: Granted(drafts[: rows.get(index, 0)]) for index, (lane, drafts) in enumerate(wanted.items())}

    def _worth_verifying(self, hand: Hand) -> Sequence[int]:
        if self.policy.kind == "fixed":
            return hand.chain
        drafts, chances = max(
            (hand.chain, hand.chain_chances), (hand.copy, hand.copy_chances), key=lambda pair: sum(pair[1])
        )
        return drafts[: len(list(takewhile(lambda chance: chance >= self.policy.floor, chances)))]

    def learn(self, lane: Lane, tokens: Sequence[int]) -> None:
        """Scores both of the lane's drafts against what the target chose, and empties its hand."""
        if not (hand := self.hands.get(lane)):
            return
        hits = trials = 0
        if hand.chain and (drafter := hand.drafter):
            hits, trials = hits_before_a_miss(hand.chain, tokens)
            drafter.chances[lane.is_sampled].learn(hand.record, hand.claims, hits, trials)
            if hits < trials and hand.leaves:
                right = any(leaf == (hits, tokens[hits]) for _, leaf in hand.leaves)
                drafter.chances[lane.is_sampled].learn_runner_up(right=right)
            drafter.drafts_made += len(hand.chain)
            drafter.drafts_accepted += min(hits, len(tokens) - 1)
        hand.record.add(hits, trials, _LANE_MEMORY)
        if hand.copy:
            self._copy_chances[lane.is_sampled].learn(hand.copy_match, *hits_before_a_miss(hand.copy, tokens))
        hand.chain = hand.chain_chances = hand.leaves = hand.copy = hand.copy_chances = ()

    def _deal(self, lanes: Sequence[Lane]) -> list[Hand]:
        """Each lane's hand, with its home and its one copy for the round."""
        hands, max_depth = [], 0 if self.policy.kind == "fixed" else self.policy.max_depth
        homes, open_homes = self.drafters.homes_for(self.target.info)
        for lane in lanes:
            hand = self.hands.get(lane) or self.hands.setdefault(lane, Hand())
            if hand.drafter not in homes and (open_homes or hand.drafter):
                hand = self._rehouse(lane, min(open_homes, key=lambda drafter: len(drafter.lanes), default=None))
            hands.append(hand)
            if depth := max_depth and min(max_depth, lane.tokens_left - 1):
                hand.copy, hand.copy_match = hand.copier.look_up(lane.history.tokens, depth)
                hand.copy_chances = (
                    self._copy_chances[lane.is_sampled].chances(hand.copy_match, depth) if hand.copy else ()
                )
        for drafter in homes:
            for chances in drafter.chances:
                chances.settle()
        return hands

    def _rehouse(self, lane: Lane, drafter: Drafter | None) -> Hand:
        """All that was known of the lane under its old drafter goes with that."""
        old = self.hands[lane]
        if old.drafter:
            old.drafter.forget([lane])
        if drafter:
            drafter.lanes.add(lane)
        self.hands[lane] = Hand(drafter, copier=old.copier)
        return self.hands[lane]

    def _room(self, lanes: Sequence[Lane], hands: Sequence[Hand]) -> list[int]:
        """The deepest hold that each lane could have."""
        ready, max_depth = [drafter for drafter in self.drafters if drafter.ready], self.policy.max_depth
        return [
            min(max_depth, hand.drafter.max_depth(lane))
            if hand.drafter and hand.drafter in ready and not hand.chain
            else 0
            for lane, hand in zip(lanes, hands, strict=True)
        ]

    def plan(self, lanes: Sequence[Lane], mandatory_rows: int) -> Plan:
        depths = self._room(lanes, self._deal(lanes))
        min_chance = self.policy.floor * (self.policy.kind == "floor")
        return Plan(
            lanes, depths, depths, depths, depths, [False] * len(lanes), min_chance, None, self._prepared(lanes)
        )

    def _prepared(self, lanes: Sequence[Lane]) -> set[Lane]:
        return {lane for lane in lanes if self.hands[lane].chain}

    async def hold(self, plan: Plan) -> list[HoldResult]:
        depths: dict[Drafter, dict[Lane, int]] = defaultdict(dict)
        for lane, depth in zip(plan.lanes, plan.kept, strict=True):
            if depth and (drafter := self.hands[lane].drafter):
                # A look-up costs the same at any depth, and only the chain itself says whether this text was seen.
                deepest = drafter.looks_up and min(self.policy.max_depth, drafter.max_depth(lane))
                depths[drafter][lane] = deepest or depth
        for drafter in self.drafters:
            if drafter not in depths:
                drafter.retime_if_idle()
        terms = plan.min_chance, plan.hold_ms, self.target.info.vocabulary_size
        calls = [drafter.hold(its_depths, *terms) for drafter, its_depths in depths.items()]
        results = await asyncio.gather(*calls) if calls[1:] else [await call for call in calls]
        return [result for result in results if result]

    def observe(self, seen: Observation) -> None:
        """Takes the new chains in hand."""
        for hold in seen.holds:
            for lane, chain in hold.chains.items():
                self.take_chain(lane, chain)

    def take_chain(self, lane: Lane, chain: Chain | Guess, part: slice = slice(None)) -> None:
        """From the lane's home. A later `part` is for when the drafts before it have come true."""
        hand = self.hands[lane]
        assert hand.drafter
        record = hand.drafter.chances[lane.is_sampled]
        hand.chain, hand.claims = chain.tokens[part], claims_of(chain.chances)[part]
        hand.chain_chances = record.calibrate(hand.claims)
        if chain.runners_up and self._wants_leaves and self.target.info.takes_leaves:
            leaves = zip(record.of_runners_up(hand.chain_chances), enumerate(chain.runners_up[part]), strict=True)
            hand.leaves = sorted([(c, leaf) for c, leaf in leaves if leaf[1] != hand.chain[leaf[0]]], reverse=True)
