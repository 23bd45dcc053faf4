"""The drafts that lanes have in state, what is learnt from them, and the two policies that need no prices."""

import asyncio
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.acceptance import CopyChances, Tally, confidence_bins
from draftlane.pricing.grants import Grant
from draftlane.pricing.prices import Prices
from draftlane.protocol import Chain, Guess, Leaf, hits_before_a_miss
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.replicas.drafter_pool import DrafterPool
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.plan import Granted, Observation, Plan
from draftlane.speculation.prompt_lookup import PromptLookup
from draftlane_proto.history import common_length

_LANE_MEMORY = 0.95  # what a lane's own record keeps each round; unheld, it decays to the drafter's average


@dataclass(slots=True)
class DraftState:
    """One lane's drafts for its next round, and its record."""

    drafter: DrafterReplica | None = None  # the lane's home
    chain: Sequence[int] = ()
    confidences: Sequence[int] = ()
    chain_chances: Sequence[float] = ()
    leaves: Sequence[tuple[float, Leaf]] = ()  # with their chances, likeliest first
    copy: Sequence[int] = ()
    copy_match: int = 0
    copy_chances: Sequence[float] = ()
    grant: Grant = field(default_factory=Grant)
    record: Tally = field(default_factory=Tally)
    lookup: PromptLookup = field(default_factory=PromptLookup)

    def leaves_beside(self, drafts: Sequence[int], among: int | None = None) -> list[Leaf]:
        """Of its likeliest leaves, those whose own draft is among these."""
        return [leaf for _, leaf in self.leaves[:among] if leaf[0] < common_length(drafts, self.chain)]

    def chances_of(self, drafts: Sequence[int]) -> Sequence[float]:
        """`drafts` are the start of its chain, or of its copy."""
        return (self.chain_chances if drafts == self.chain[: len(drafts)] else self.copy_chances)[: len(drafts)]


class Speculator:
    """The fixed and floor policies. PricedSpeculator replaces the decisions, and keeps the rest."""

    prices: Prices | None = None

    def __init__(self, policy: Policy, target: TargetReplica, drafters: DrafterPool) -> None:
        self.policy, self.target, self.drafters = policy, target, drafters
        self.states: dict[Lane, DraftState] = {}
        self._wants_leaves = policy.trees == "on" or (policy.trees == "auto" and policy.kind == "priced")
        self._copy_chances = CopyChances(), CopyChances()  # greedy, sampled

    def keep_only(self, lanes: Container[Lane]) -> None:
        gone = defaultdict(list)
        for lane in [lane for lane in self.states if lane not in lanes]:
            if drafter := self.states.pop(lane).drafter:
                gone[drafter].append(lane)
        for drafter, its_lanes in gone.items():
            drafter.forget(its_lanes)

    def catch_up_ms(self, lane: Lane, drafter: DrafterReplica, first_chance: float) -> float:
        """One round's share of sending the drafter the lane's backlog."""
        return 0.0

    def grant(self, lanes: Sequence[Lane], mandatory_rows: int) -> dict[Lane, Granted]:
        granted = self._share_rows(lanes, mandatory_rows)
        if self.policy.trees == "on":
            spare = self.target.info.max_rows - mandatory_rows - sum(len(each.drafts) for each in granted.values())
            for lane, (drafts, _) in granted.items():
                granted[lane] = Granted(drafts, leaves := self.states[lane].leaves_beside(drafts)[:spare])
                spare -= len(leaves)
        return granted

    def _share_rows(self, lanes: Sequence[Lane], mandatory_rows: int) -> dict[Lane, Granted]:
        """Shares the spare rows, the first draft of each lane before the second of any."""
        wanted = {lane: self._worth_verifying(state) for lane in lanes if (state := self.states.get(lane))}
        ranked = sorted((depth, index) for index, drafts in enumerate(wanted.values()) for depth in range(len(drafts)))
        rows = {index: depth + 1 for depth, index in ranked[: self.target.info.max_rows - mandatory_rows]}
        return {lane: Granted(drafts[: rows.get(index, 0)]) for index, (lane, drafts) in enumerate(wanted.items())}

    def _worth_verifying(self, state: DraftState) -> Sequence[int]:
        if self.policy.kind == "fixed":
            return state.chain
        drafts, chances = max(
            (state.chain, state.chain_chances), (state.copy, state.copy_chances), key=lambda pair: sum(pair[1])
        )
        return drafts[: len(list(takewhile(lambda chance: chance >= self.policy.floor, chances)))]

    def learn(self, lane: Lane, tokens: Sequence[int]) -> None:
        """Scores both of the lane's drafts against what the target chose, and empties its state."""
        if not (state := self.states.get(lane)):
            return
        hits = trials = 0
        if state.chain and (drafter := state.drafter):
            hits, trials = hits_before_a_miss(state.chain, tokens)
            drafter.chances[lane.is_sampled].learn(state.record, state.confidences, hits, trials)
            if hits < trials and state.leaves:
                right = any(leaf == (hits, tokens[hits]) for _, leaf in state.leaves)
                drafter.chances[lane.is_sampled].learn_runner_up(right=right)
            drafter.drafts_made += len(state.chain)
            drafter.drafts_accepted += min(hits, len(tokens) - 1)
        state.record.add(hits, trials, _LANE_MEMORY)
        if state.copy:
            self._copy_chances[lane.is_sampled].learn(state.copy_match, *hits_before_a_miss(state.copy, tokens))
        state.chain = state.chain_chances = state.leaves = state.copy = state.copy_chances = ()

    def _prepare(self, lanes: Sequence[Lane]) -> list[DraftState]:
        """Each lane's state, with its home and its one copy for the round."""
        states, max_depth = [], 0 if self.policy.kind == "fixed" else self.policy.max_depth
        homes, open_homes = self.drafters.replicas_for(self.target.info)
        for lane in lanes:
            state = self.states.get(lane) or self.states.setdefault(lane, DraftState())
            if state.drafter not in homes and (open_homes or state.drafter):
                state = self._reassign(lane, min(open_homes, key=lambda drafter: len(drafter.lanes), default=None))
            states.append(state)
            if depth := max_depth and min(max_depth, lane.tokens_left - 1):
                state.copy, state.copy_match = state.lookup.look_up(lane.history.tokens, depth)
                state.copy_chances = (
                    self._copy_chances[lane.is_sampled].chances(state.copy_match, depth) if state.copy else ()
                )
        for drafter in homes:
            for chances in drafter.chances:
                chances.settle()
        return states

    def _reassign(self, lane: Lane, drafter: DrafterReplica | None) -> DraftState:
        """All that was known of the lane under its old drafter goes with that."""
        old = self.states[lane]
        if old.drafter:
            old.drafter.forget([lane])
        if drafter:
            drafter.lanes.add(lane)
        self.states[lane] = DraftState(drafter, lookup=old.lookup)
        return self.states[lane]

    def _room(self, lanes: Sequence[Lane], states: Sequence[DraftState]) -> list[int]:
        """The deepest hold that each lane could have."""
        ready, max_depth = [drafter for drafter in self.drafters if drafter.ready], self.policy.max_depth
        return [
            min(max_depth, state.drafter.max_depth(lane))
            if state.drafter and state.drafter in ready and not state.chain
            else 0
            for lane, state in zip(lanes, states, strict=True)
        ]

    def plan(self, lanes: Sequence[Lane], mandatory_rows: int) -> Plan:
        depths = self._room(lanes, self._prepare(lanes))
        min_chance = self.policy.floor * (self.policy.kind == "floor")
        return Plan(
            lanes, depths, depths, depths, depths, [False] * len(lanes), min_chance, None, self._prepared(lanes)
        )

    def _prepared(self, lanes: Sequence[Lane]) -> set[Lane]:
        return {lane for lane in lanes if self.states[lane].chain}

    async def hold(self, plan: Plan) -> list[HoldResult]:
        depths: dict[DrafterReplica, dict[Lane, int]] = defaultdict(dict)
        for lane, depth in zip(plan.lanes, plan.kept, strict=True):
            if depth and (drafter := self.states[lane].drafter):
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
        """Takes the new chains in state."""
        for hold in seen.holds:
            for lane, chain in hold.chains.items():
                self.take_chain(lane, chain)

    def take_chain(self, lane: Lane, chain: Chain | Guess, part: slice = slice(None)) -> None:
        """From the lane's home. A later `part` is for when the drafts before it have come true."""
        state = self.states[lane]
        assert state.drafter
        record = state.drafter.chances[lane.is_sampled]
        state.chain, state.confidences = chain.tokens[part], confidence_bins(chain.chances)[part]
        state.chain_chances = record.calibrate(state.confidences)
        if chain.runners_up and self._wants_leaves and self.target.info.takes_leaves:
            leaves = zip(record.of_runners_up(state.chain_chances), enumerate(chain.runners_up[part]), strict=True)
            state.leaves = sorted([(c, leaf) for c, leaf in leaves if leaf[1] != state.chain[leaf[0]]], reverse=True)
