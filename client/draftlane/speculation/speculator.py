"""Gives one target's lanes their drafts. The engine never learns whether a model, an index or a lookup made them."""

import asyncio
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.acceptance import CopyChances
from draftlane.pricing.audit import Saving
from draftlane.replicas.drafter import Assignment, DrafterReplica, HoldResult
from draftlane.replicas.drafter_pool import DrafterPool
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.overlap import Overlap, OverlapPlan
from draftlane.speculation.plan import Granted, Observation, Overlapped, Plan
from draftlane.speculation.policies import DraftPolicy, FixedPolicy, FloorPolicy
from draftlane.speculation.priced import PricedPolicy
from draftlane.speculation.scoring import score_round
from draftlane.speculation.state import DraftState


def _policy_for(options: Policy, target: TargetReplica, drafters: DrafterPool, overhead_ms: float) -> DraftPolicy:
    if options.needs_prices:
        return PricedPolicy(options, target, drafters, overhead_ms)
    return FloorPolicy(options.floor) if options.kind == "floor" else FixedPolicy()


@dataclass(frozen=True)
class PassDrafts:
    granted: Mapping[Lane, Granted]
    num_rows: int  # for drafts and leaves
    pass_ms: float | None  # the pass's price, if there are prices
    ahead: OverlapPlan


class Speculator:
    def __init__(self, options: Policy, target: TargetReplica, drafters: DrafterPool, overhead_ms: float) -> None:
        self._options, self._target, self._drafters = options, target, drafters
        self._policy = _policy_for(options, target, drafters, overhead_ms)
        self._overlap = Overlap(options, self._policy, target, drafters)
        self._states: dict[Lane, DraftState] = {}
        self._wants_leaves = options.trees == "on" or (options.trees == "auto" and self._policy.prices is not None)
        self._copy_chances = CopyChances(), CopyChances()  # greedy, sampled

    def keep_only(self, lanes: Container[Lane]) -> None:
        gone = defaultdict(list)
        for state in [self._states.pop(lane) for lane in list(self._states) if lane not in lanes]:
            if state.lane.done:
                self._policy.observe_end(state.lane)
            if state.drafter and state.assignment:
                gone[state.drafter].append(state.assignment)
        for drafter, assignments in gone.items():
            drafter.unassign(assignments)

    def drafter_of(self, lane: Lane) -> DrafterReplica | None:
        return state.drafter if (state := self._states.get(lane)) else None

    def grant(self, decoding: Sequence[Lane], mandatory_rows: int) -> PassDrafts:
        states, max_rows = [self._states[lane] for lane in decoding if lane in self._states], self._target.info.max_rows
        granted = self._policy.grant(
            states, mandatory_rows=mandatory_rows, max_rows=max_rows, has_prompt_rows=mandatory_rows > len(decoding)
        )
        if self._options.trees == "on":
            spare = max_rows - mandatory_rows - sum(len(each.drafts) for each in granted.values())
            for lane, (drafts, _) in granted.items():
                granted[lane] = Granted(drafts, leaves := self._states[lane].leaves_beside(drafts)[:spare])
                spare -= len(leaves)
        num_rows = sum([len(each.drafts) + len(each.leaves) for each in granted.values()])
        pass_ms = prices.pass_ms[mandatory_rows + num_rows] if (prices := self._policy.prices) else None
        return PassDrafts(granted, num_rows, pass_ms, self._overlap.choose(states, len(decoding), granted, pass_ms))

    def drafting_ahead(self, drafts: PassDrafts) -> AbstractContextManager[None]:
        return self._overlap.sending(drafts.ahead)

    async def collect_ahead(self, drafts: PassDrafts, chosen: Mapping[Lane, Sequence[int]]) -> Overlapped | None:
        return await self._overlap.collect(drafts.ahead, chosen)

    def learn(self, chosen: Mapping[Lane, Sequence[int]]) -> None:
        for lane, tokens in chosen.items():
            if state := self._states.get(lane):
                state.learn(tokens, self._copy_chances[lane.is_sampled])

    def plan(self, lanes: Sequence[Lane], mandatory_rows: int) -> Plan:
        states, max_depth = self._assign(lanes), self._options.max_depth
        if not self._policy.wants_to_plan(len(lanes)):
            return Plan()
        for state in states if self._policy.uses_prompt_lookup else ():
            state.look_up(max_depth, self._copy_chances[state.lane.is_sampled])
        ready = [drafter for drafter in self._drafters if drafter.ready]
        depths = [min(max_depth, s.max_depth) if s.drafter in ready and not s.chain else 0 for s in states]
        return self._policy.plan(states, depths, mandatory_rows)

    async def hold(self, plan: Plan) -> list[HoldResult]:
        depths: dict[DrafterReplica, dict[Assignment, int]] = defaultdict(dict)
        for lane, depth in zip(plan.lanes, plan.kept, strict=True):
            if depth and (drafter := (state := self._states[lane]).drafter) and state.assignment:
                # A look-up costs the same at any depth, and only the chain itself says whether this text was seen.
                deepest = drafter.looks_up and min(self._options.max_depth, state.max_depth)
                depths[drafter][state.assignment] = deepest or depth
        for drafter in self._drafters:
            if drafter not in depths:
                drafter.retime_if_idle()
        size = self._target.info.vocabulary_size
        calls = [
            drafter.hold(its_depths, min_chance=plan.min_chance, price_ms=plan.hold_ms, vocabulary_size=size)
            for drafter, its_depths in depths.items()
        ]
        results = await asyncio.gather(*calls) if calls[1:] else [await call for call in calls]
        return [result for result in results if result]

    def observe(self, drafts: PassDrafts, chosen: Mapping[Lane, Sequence[int]], seen: Observation) -> Saving | None:
        if self._drafters.canary:
            score_round(self._states, seen, granted=drafts.granted, chosen=chosen, prices=self._policy.prices)
        self._overlap.observe(drafts.ahead, seen, drafts.pass_ms)
        for hold in seen.holds:
            for lane, chain in hold.chains.items():
                self._states[lane].take_chain(chain)
            for lane in hold.wasted:
                self._states[lane].learn_wasted_hold()
        return self._policy.observe(seen)

    def _assign(self, lanes: Sequence[Lane]) -> list[DraftState]:
        """Each lane's state, with a drafter if there is one."""
        states, canary = [], self._drafters.canary
        choices = [group.replicas_for(self._target.info) for group in self._drafters.groups]
        for lane in lanes:
            state = self._states.get(lane) or self._states.setdefault(lane, DraftState(lane, self._wants_leaves))
            if canary is not (state.entrant and state.entrant.canary):
                state.entrant = canary.enter(began_before=lane.output.rounds > 1) if canary else None
            usable, taking_lanes = choices[bool(state.entrant and state.entrant.is_on_canary)]
            if state.drafter not in usable and (taking_lanes or state.drafter):
                state.assign(min(taking_lanes, key=lambda drafter: len(drafter.assignments), default=None))
            states.append(state)
        for drafter in self._drafters:
            for chances in drafter.chances:
                chances.settle()
        return states
