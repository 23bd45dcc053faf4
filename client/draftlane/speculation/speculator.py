"""Gives one target's lanes their drafts. The engine never learns whether a model, an index or a lookup made them."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.acceptance import CopyChances
from draftlane.pricing.audit import Saving
from draftlane.pricing.run_ahead import RunAhead
from draftlane.replicas.assignments import Assignment
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.overlap import Overlap, OverlapPlan
from draftlane.speculation.plan import Granted, Observation, Overlapped, Plan
from draftlane.speculation.policies import DraftPolicy, FixedPolicy, FloorPolicy
from draftlane.speculation.priced import PricedPolicy
from draftlane.speculation.scoring import score_round
from draftlane.speculation.state import DraftState
from draftlane.speculation.tapping import FeatureRequests, Tapping
from draftlane_proto.fusion import Features

_RECENT_ROUNDS = 64


@dataclass(frozen=True)
class PassDrafts:
    granted: Mapping[Lane, Granted] = field(default_factory=dict)
    num_rows: int = 0  # for drafts and leaves
    pass_ms: float | None = None  # the pass's price, if there are prices
    ahead: OverlapPlan = field(default_factory=OverlapPlan)
    asked: FeatureRequests = field(default_factory=FeatureRequests)


class Speculator:
    def __init__(self, options: Policy, target: TargetReplica, drafters: TargetDrafters, overhead_ms: float) -> None:
        self._options = options
        self._target = target
        self._drafters = drafters
        self._run_ahead = RunAhead(options.run_ahead)
        self._last_held = False
        self._unheld_rounds = 0
        self._unobserved_ms = 0.0  # of a run's passes
        self._policy: DraftPolicy = FloorPolicy(options.floor) if options.kind == "floor" else FixedPolicy()
        if options.needs_prices:
            self._policy = PricedPolicy(options, target, drafters, run_ahead=self._run_ahead, overhead_ms=overhead_ms)
        self._overlap = Overlap(options, self._policy, target, drafters)
        self._tapping = Tapping(self._policy, target)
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

    def passes_ahead(self, lanes: Iterable[Lane]) -> int:
        """How far the target may run ahead with these: not at all while drafts are worth more."""
        if not (self._run_ahead.is_used and self._target.info.runs_ahead):
            return 0
        is_drafting = self._options.max_depth and self._run_ahead.wants_drafts
        return (
            0
            if is_drafting and any(lane.request.draft and not lane.paused for lane in lanes)
            else self._run_ahead.passes
        )

    def ask_for_features(self, lanes: Collection[Lane], prompt_tokens: Mapping[Lane, int]) -> FeatureRequests:
        """Of the next pass. A head needs a prompt's too, so lanes get their drafter now, before their first token."""
        if not (self._options.max_depth and any(drafter.fusion for drafter in self._drafters)):
            return FeatureRequests()
        return self._tapping.ask(
            self._assign([lane for lane in lanes if lane.request.draft]), prompt_tokens, len(lanes)
        )

    def send_grammars(self, prompts: Iterable[Lane]) -> None:
        """While holds are being bought, so that a drafter has a lane's by the end of its prompt."""
        lanes = [lane for lane in prompts if lane.grammar and lane.request.draft]
        if lanes and self._options.max_depth and self._unheld_rounds < _RECENT_ROUNDS:
            for state in self._assign(lanes):
                if state.drafter and state.assignment:
                    state.drafter.send_grammar(state.assignment)

    def grant(self, decoding: Sequence[Lane], mandatory_rows: int, asked: FeatureRequests) -> PassDrafts:
        states = [self._states[lane] for lane in decoding if lane in self._states]
        max_rows = self._target.info.max_rows
        granted = self._policy.grant(
            states, mandatory_rows=mandatory_rows, max_rows=max_rows, has_prompt_rows=mandatory_rows > len(decoding)
        )
        if self._options.trees == "on":
            spare = max_rows - mandatory_rows - sum(len(each.drafts) for each in granted.values())
            for lane, (drafts, _) in granted.items():
                granted[lane] = Granted(drafts, leaves := self._states[lane].leaves_beside(drafts)[:spare])
                spare -= len(leaves)
        num_rows = sum([len(each.drafts) + len(each.leaves) for each in granted.values()])
        if asked.taps:
            self._tapping.fill_gaps(asked, states, mandatory_rows + num_rows)
        rows = mandatory_rows + num_rows + asked.recomputed_rows
        pass_ms = prices.pass_ms[rows] if (prices := self._policy.prices) else None
        ahead = self._overlap.choose(states, len(decoding), granted, pass_ms)
        return PassDrafts(granted, num_rows, pass_ms, ahead, asked)

    @contextmanager
    def drafting_ahead(self, drafts: PassDrafts) -> Iterator[None]:
        with self._overlap.sending(drafts.ahead), self._tapping.absorbing(drafts.asked.prefilling, drafts.pass_ms):
            yield

    async def collect_ahead(self, drafts: PassDrafts, chosen: Mapping[Lane, Sequence[int]]) -> Overlapped | None:
        await self._tapping.wait_for_heads()
        return await self._overlap.collect(drafts.ahead, chosen)

    def take_features(self, drafts: PassDrafts, features: Mapping[Lane, Sequence[Features]]) -> None:
        for lane, own in features.items():
            if (
                (tap := drafts.asked.taps.get(lane))
                and (state := self._states.get(lane))
                and state.drafter
                and state.assignment
            ):
                state.drafter.assignments.add_features(state.assignment, tap.digest, own)

    def learn(self, chosen: Mapping[Lane, Sequence[int]]) -> None:
        for lane, tokens in chosen.items():
            if state := self._states.get(lane):
                state.learn(tokens, self._copy_chances[lane.is_sampled])

    def plan(self, lanes: Sequence[Lane], mandatory_rows: int) -> Plan:
        states = self._assign(lanes)
        max_depth = self._options.max_depth
        forced = [state for state in states if state.lane.forced and max_depth]
        if not (self._policy.wants_to_plan(len(lanes)) or forced):
            self._run_ahead.observe_plan(pays=False)
            return Plan()
        for state in states if self._policy.uses_prompt_lookup else ():
            state.look_up(max_depth, self._copy_chances[state.lane.is_sampled])
        for state in forced:
            state.take_forced()
        ready = [drafter for drafter in self._drafters if drafter.ready and self._tapping.can_feed(drafter)]
        depths = [min(max_depth, s.max_depth) if s.drafter in ready and not s.chain else 0 for s in states]
        plan = self._policy.plan(states, depths, mandatory_rows)
        for drafter in {
            state.drafter for state, depth in zip(states, plan.kept, strict=True) if depth and state.drafter
        }:
            self._tapping.note_hold(drafter)
        if states:
            self._run_ahead.observe_plan(pays=plan.has_drafts or any(plan.kept))
        return plan

    async def observe_run(self, lanes: Sequence[Lane], chosen: Mapping[Lane, Sequence[int]], seen: Observation) -> None:
        """After a pass of a run. Most of these are passed over, since the target may be waiting for this processor."""
        self.learn(chosen)
        self._unobserved_ms += seen.wall_ms
        is_routine = not (seen.prompt_rows or self._drafters.canary or any(lane.forced for lane in lanes))
        if is_routine and self._policy.passes_over(len(lanes)):
            return
        self._reconsider(lanes)
        await self.hold(seen.plan)
        self.observe(PassDrafts(), chosen, replace(seen, wall_ms=self._unobserved_ms))
        self._unobserved_ms = 0.0

    def _reconsider(self, lanes: Sequence[Lane]) -> None:
        """Nothing that is planned during a run could catch up with it. If drafts would pay, the run is ended, and they
        are planned afresh."""
        run_ahead = self._run_ahead
        if not self._options.max_depth or run_ahead.wants_drafts or (self._policy.prices and not run_ahead.may_stop):
            self._assign(lanes if self._options.max_depth else ())
        elif self.plan(lanes, len(lanes)).lanes:
            pass_ms = prices.pass_ms[len(lanes)] if (prices := self._policy.prices) else None
            if self._overlap.choose([self._states[lane] for lane in lanes], len(lanes), {}, pass_ms).aheads:
                run_ahead.observe_plan(pays=True)

    async def hold(self, plan: Plan) -> list[HoldResult]:
        depths: dict[DrafterReplica, dict[Assignment, int]] = defaultdict(dict)
        for lane, depth in zip(plan.lanes, plan.kept, strict=True):
            if depth and (drafter := (state := self._states[lane]).drafter) and state.assignment:
                if not drafter.assignments.can_draft(state.assignment):  # from the next pass on, it asks
                    continue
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
        self._observe_overhead(seen)
        return self._policy.observe(seen)

    def _observe_overhead(self, seen: Observation) -> None:
        run_ahead = self._run_ahead
        step = seen.step
        held = bool(seen.holds or seen.overlapped)
        if seen.overlapped:
            run_ahead.observe_plan(pays=True)
        run_ahead.observe_pass(step.device_ms, has_prompt_rows=seen.prompt_rows > 0)
        if seen.ran_ahead:
            run_ahead.observe_run(seen.wall_ms)
        elif not (seen.overlapped or (any(seen.plan.kept) and not held)):  # a hold that failed has no time of its own
            hold_ms = hold.total_ms if (hold := seen.hold) else 0.0
            run_ahead.observe_overhead(seen.wall_ms - hold_ms - step.queue_ms - step.device_ms)
        prices = self._policy.prices
        lanes = seen.decoding_lanes
        if prices and run_ahead.wants_drafts and run_ahead.is_used and not (seen.is_in_run or seen.prompt_rows):
            gain_ms = prices.plain_ms(lanes) * (1 + seen.accepted / lanes) - seen.wall_ms
            run_ahead.observe_gain(max(0.0, gain_ms) if held or self._last_held else gain_ms)  # holds have an audit
        self._unheld_rounds = 0 if held else self._unheld_rounds + 1
        self._last_held = held

    def _assign(self, lanes: Sequence[Lane]) -> list[DraftState]:
        """Each lane's state, with a drafter if there is one."""
        states = []
        canary = self._drafters.canary
        choices = [group.replicas_for(self._target) for group in self._drafters.groups]
        for lane in lanes:
            state = self._states.get(lane) or self._states.setdefault(lane, DraftState(lane, self._wants_leaves))
            if canary is not (state.entrant and state.entrant.canary):
                state.entrant = canary.enter(began_before=lane.output.rounds > 1) if canary else None
            usable, taking_lanes = choices[bool(state.entrant and state.entrant.is_on_canary)]
            if state.drafter not in usable and (taking_lanes or state.drafter):
                state.assign(min(taking_lanes, key=lambda drafter: len(drafter.assignments), default=None))
            states.append(state)
        for drafter in self._drafters:
            for chances in self._drafters.chances_of(drafter):
                chances.settle()
        return states
