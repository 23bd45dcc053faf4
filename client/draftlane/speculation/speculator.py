"""Gives one target's lanes their drafts.

A drafted round is `prepare_pass`, `before_pass`, the pass with `during_pass` beside it, the holds, and `settle`. If
`early_holds` gives the holds, `learn_from_pass` runs beside them and `take_chains` follows. Otherwise `after_pass` does
all three. The numbers in the comments are the steps of a round in docs/pricing-internals.md.
"""

import asyncio
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.audit import Saving
from draftlane.pricing.constants import MOST_EARLY_HOLD_MS, STEADY_HOLDS
from draftlane.pricing.run_ahead import RunAhead
from draftlane.protocol import Timing
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.replicas.learner import LearnerReplica
from draftlane.replicas.sample_sink import SampleSink
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.canary_scores import score_round
from draftlane.speculation.collection import Collector
from draftlane.speculation.drafted_pass import DraftedPass, Stopwatch
from draftlane.speculation.holds import Holds, give_chains
from draftlane.speculation.kinds.interface import PassExtras
from draftlane.speculation.kinds.registry import Kinds
from draftlane.speculation.overlap import Overlap
from draftlane.speculation.plan import Batch, Chosen, Granted, Observation, Outputs, Plan, RoundReport, Schedule
from draftlane.speculation.planner import Planner
from draftlane.speculation.policies import DraftPolicy, FixedPolicy, FloorPolicy
from draftlane.speculation.priced import PricedPolicy
from draftlane.speculation.roster import Roster
from draftlane.speculation.shadow import ShadowHolds
from draftlane.speculation.stagger import Stagger
from draftlane.speculation.state import DraftState
from draftlane_proto.messages import Outcome, Verdict

_RECENT_ROUNDS = 64  # drafters are sent new lanes' grammars while a hold has been bought within this many


class Speculator:
    def __init__(
        self,
        options: Policy,
        target: TargetReplica,
        drafters: TargetDrafters,
        overhead_ms: float,
        *,
        learner: LearnerReplica | None,
        sink: SampleSink | None,
    ) -> None:
        self.last_plan = Plan()  # for the status page
        self._options = options
        self._target = target
        self._drafters = drafters
        self._kinds = Kinds(target, options.max_depth)
        self._run_ahead = RunAhead(options.run_ahead)
        self._policy = self._make_policy(overhead_ms)
        self._overlap = Overlap(options, self._policy, target, drafters)
        wants_leaves = options.trees == "on" or (options.trees == "auto" and options.needs_prices)
        self._roster = Roster(target, drafters, learner, wants_leaves=wants_leaves)
        self._states: Mapping[Lane, DraftState] = self._roster.states
        self._stagger = Stagger(options, self._policy, target, drafters, self._kinds)
        self._shadow = ShadowHolds(target, self._kinds, self._policy.market, options.max_depth)
        self._planner = Planner(options, self._policy, drafters, self._kinds, self._withholds)
        self._collector = Collector(target, drafters, sink) if sink else None
        self._held_last_round = False
        self._unheld_rounds = 0
        self._steady_holds = 0
        self._has_planned = False
        self._unobserved_ms = 0.0  # of a run's passes

    @property
    def resting(self) -> Collection[Lane]:
        """The lanes that must stay out of the next pass, since they are being drafted for."""
        return self._stagger.resting

    def prepare_pass(self, batch: Batch, prompt_tokens: Mapping[Lane, int], *, may_run: bool) -> DraftedPass | None:
        """Decides what the drafters need from this pass. Lanes that are not yet decoding have `prompt_tokens` to go.

        If the caller `may_run` ahead from this pass and no drafter or sample needs a round, this returns None.
        """
        self._send_grammars(prompt_tokens)
        extras = self._extras_for(batch, prompt_tokens)
        could_run = may_run and not any(each.needs_round for each in extras)
        drafted = self._with_collecting(batch, extras, replaces_a_run=could_run)
        if could_run and not drafted.collecting:
            return None
        for each in extras:
            each.limit_rows(batch.rows)
        return drafted

    def prepare_round(self, batch: Batch) -> DraftedPass:
        """Is `prepare_pass` for a batch whose lanes are all decoding, and are being drafted for."""
        return self._with_collecting(batch, self._extras_for(batch, {}), replaces_a_run=False)

    def before_pass(self, drafted: DraftedPass) -> None:
        """Gives drafts their rows, and starts the drafter calls that run beside the pass. The caller must close it."""
        batch = drafted.batch
        drafted.started = asyncio.get_running_loop().time()
        drafted.resting_lanes = len(self.resting)
        with drafted.pricing:
            states = [self._states[lane] for lane in batch.decoding if lane in self._states]
            mandatory_rows = sum(batch.rows.values())
            granted = self._grant(states, mandatory_rows, has_prompt_rows=mandatory_rows > len(batch.decoding))  # 1
            drafted.granted = granted
            drafted.draft_rows = sum([len(each.drafts) + len(each.leaves) for each in granted.values()])
            rows = mandatory_rows + drafted.draft_rows
            for each in drafted.extras:
                rows += each.take_spare_rows(states, rows)
            drafted.prompt_rows = rows - drafted.draft_rows - len(batch.decoding)
            drafted.prices = self._policy.prices
            drafted.price_ms = self._pass_price_ms(rows)
            if not self.resting:
                free = [state for state in states if not self._withholds(state, len(states))]
                drafted.overlap = self._overlap.choose(free, len(batch.decoding), granted, drafted.price_ms)
        drafted.add_drafts()
        self._overlap.start(drafted.overlap)
        drafted.extra_calls = [call for each in drafted.extras for call in each.start_calls(drafted.price_ms)]

    def during_pass(self, drafted: DraftedPass, *, is_steady: bool) -> None:
        """Plans the next holds already, if the same lanes have been getting them, and nothing else is going on."""
        for drafter in self._drafters:
            drafter.assignments.let_go_of_replies()
        is_alone = not (drafted.overlap.calls or drafted.extra_calls or self._drafters.canary)
        if not (is_steady and is_alone and self._steady_holds >= STEADY_HOLDS):
            return
        with drafted.pricing:
            states = self._roster.assign([lane for lane in drafted.batch.decoding if lane.request.draft])
            if (self.last_plan.hold_ms or 0) <= MOST_EARLY_HOLD_MS and not self._stagger.pays(states):
                drafted.plan = self._planner.plan_early(states, len(drafted.batch.decoding))  # 3 to 6

    def early_holds(self, drafted: DraftedPass, verdicts: Sequence[Verdict]) -> Holds | None:
        """Makes the holds that were planned during the pass, unless its verdicts have overturned that plan."""
        plan = drafted.plan
        if not any(plan.kept):
            return None
        by_lane = dict(zip(drafted.batch.windows, verdicts, strict=True))
        for lane, verdict in by_lane.items():
            is_served = verdict.status.outcome is Outcome.OK and verdict.tokens
            if not is_served or verdict.forced or not lane.goes_on_after(verdict.tokens):
                return None
        for lane, is_copying, rows in zip(plan.lanes, plan.copying, plan.reserved, strict=True):
            if is_copying and rows and len(by_lane[lane].tokens) <= len(drafted.batch.windows[lane].drafts):
                return None  # its copy has ended
        for extras in drafted.extras:
            extras.read(by_lane)
        with _as_if_committed(by_lane):
            return Holds(plan, self._states, self._kinds, self._target.info.vocabulary_size)

    def learn_from_pass(self, drafted: DraftedPass, outputs: Outputs) -> None:
        """Does, beside the early holds, what would otherwise have come before them."""
        drafted.outputs = outputs
        with drafted.pricing:
            self._learn(outputs.chosen)  # 2
            self._planner.look_up_copies([self._states[lane] for lane in drafted.plan.lanes if not lane.done])
            self._adopt(drafted.plan)
        self.last_plan = drafted.plan

    def take_chains(self, drafted: DraftedPass, results: Sequence[HoldResult]) -> None:
        """Ends a round with the results of its holds."""
        drafted.holds = [*drafted.holds, *results]
        drafted.ended = asyncio.get_running_loop().time()
        give_chains(results, self._states)

    async def after_pass(self, drafted: DraftedPass, outputs: Outputs, schedule: Schedule) -> None:
        """Learns from the pass, and buys holds for the next one."""
        drafted.outputs = outputs
        chosen = outputs.chosen
        with drafted.pricing:
            self._learn(chosen)  # 2
        for call in drafted.extra_calls:
            await call
        drafted.overlapped = await self._overlap.collect(drafted.overlap, chosen)
        drafted.close()
        for extras in drafted.extras:
            extras.read(outputs.verdicts)
        rested = self.resting
        self.take_chains(drafted, await self._stagger.end_rest())

        lanes = _lanes_that_may_draft(chosen, schedule)
        with drafted.pricing:
            next_rows = schedule.next_mandatory_rows()
            resting = () if drafted.overlapped else self._next_to_rest(lanes, _lanes_that_may_draft(rested, schedule))
            if resting:
                drafted.plan = self._plan(resting, len(resting), hidden_ms=self._hidden_ms(drafted))
            else:
                drafted.plan = self._plan(lanes, next_rows)  # 3 to 6
        if drafted.plan.lanes or not lanes:
            self.last_plan = drafted.plan
        holds = self._holds(drafted.plan)
        drafted.is_staggered = bool(rested or (resting and holds.drafters))
        if resting and holds.drafters:
            self._stagger.rest(resting, holds)
            self.take_chains(drafted, [])
            return
        results = await holds.send()  # 7
        self.take_chains(drafted, results)
        if next_rows > len(schedule.running) and results:  # the next pass has prompts
            hold_ms = max(result.timing.total_ms for result in results)
            for lane in lanes:
                lane.output.hidden_hold_ms += hold_ms / len(lanes)

    def settle(self, drafted: DraftedPass, step: Timing) -> RoundReport:
        """Does the accounts of a round that has ended."""
        seen = drafted.observation(step)
        with drafted.pricing:
            if self._collector:
                seen = self._collector.settle(seen, drafted.collecting)
            self._overlap.observe(drafted.overlap, seen, drafted.price_ms)
            saving = self._observe(seen, drafted.granted, drafted.outputs.chosen)  # 8
            self._test_shadow_holds(seen)
            self._start_shadow_hold(seen.plan.lanes)
        return RoundReport(seen, saving, pass_price_ms=drafted.price_ms, pricing_ms=drafted.pricing.ms)

    async def end_rest(self) -> None:
        """Waits for the lanes that rest, when no others are left to make a pass of."""
        give_chains(await self._stagger.end_rest(), self._states)

    def abandon_holds(self) -> None:
        self._stagger.abandon()

    def after_run_pass(self, outputs: Outputs, seen: Observation, schedule: Schedule) -> RoundReport:
        """Learns from a pass of a run, and now and then considers whether drafts would be worth ending the run.

        Most such passes are skipped, since the target may be waiting for this processor.
        """
        pricing = Stopwatch()
        with pricing:
            lanes = _lanes_that_may_draft(outputs.chosen, schedule)
            self._learn(outputs.chosen)
            self._unobserved_ms += seen.wall_ms
            if self._collector:
                self._collector.settle(seen, None)
            self._test_shadow_holds(seen)
            is_routine = not (seen.prompt_rows or self._roster.is_scoring or any(lane.forced for lane in lanes))
            if not (is_routine and self._policy.skips_run_pass(len(lanes))):
                self._reconsider_run(lanes)
                self._holds(seen.plan)  # which is empty, so idle drafters are only timed again
                self._observe(replace(seen, wall_ms=self._unobserved_ms), {}, outputs.chosen)
                self._unobserved_ms = 0.0
                if not self._run_ahead.wants_drafts:
                    self._start_shadow_hold(lanes)
        return RoundReport(seen, saving=None, pass_price_ms=None, pricing_ms=pricing.ms)

    def passes_ahead(self, lanes: Collection[Lane]) -> int:
        """How many passes the target may run ahead with these lanes. That is none while drafts are worth more."""
        if not self._may_run_ahead:
            return 0
        drafting = [lane for lane in lanes if lane.request.draft and not lane.paused] if self._options.max_depth else []
        if drafting and not self._has_planned:
            self._foresee_first_plan(drafting)
        return 0 if drafting and self._run_ahead.wants_drafts else self._run_ahead.passes

    def collects_any(self, lanes: Iterable[Lane]) -> bool:
        """Whether one of these lanes is to give a sample, which it cannot do in a run."""
        return bool(self._collector and self._collector.wants_any(lanes))

    def keep_only(self, lanes: Container[Lane]) -> None:
        """Forgets every other lane, and frees what the drafters hold of it."""
        if self._collector:
            self._collector.keep_only(lanes)
        if gone := self._roster.keep_only(lanes):
            self._shadow.forget(gone)
        for state in gone:
            if state.lane.done:
                self._policy.observe_end(state.lane)

    def drafter_of(self, lane: Lane) -> DrafterReplica | None:
        state = self._states.get(lane)
        return state.drafter if state else None

    def why_unsupplied(self, drafter: DrafterReplica) -> str | None:
        """What this target still lacks in order to work with the drafter, if anything."""
        return self._kinds.of(drafter).why_unsupplied(drafter)

    @property
    def _may_run_ahead(self) -> bool:
        return self._run_ahead.is_used and self._target.info.runs_ahead

    def _make_policy(self, overhead_ms: float) -> DraftPolicy:
        options = self._options
        if options.needs_prices:
            return PricedPolicy(
                options, self._target, self._drafters, self._kinds, run_ahead=self._run_ahead, overhead_ms=overhead_ms
            )
        return FloorPolicy(options.floor) if options.kind == "floor" else FixedPolicy()

    def _pass_price_ms(self, rows: int) -> float | None:
        prices = self._policy.prices
        return prices.of_pass(rows) if prices else None

    def _send_grammars(self, prefilling: Iterable[Lane]) -> None:
        """While holds are being bought, a drafter gets a lane's grammar early enough to have it for the first token."""
        lanes = [lane for lane in prefilling if lane.grammar and lane.request.draft]
        if lanes and self._options.max_depth and self._unheld_rounds < _RECENT_ROUNDS:
            for state in self._roster.assign(lanes):
                if state.drafter and state.assignment:
                    state.drafter.send_grammar(state.assignment)

    def _extras_for(self, batch: Batch, prompt_tokens: Mapping[Lane, int]) -> list[PassExtras]:
        """Asks each kind of drafter in use what it needs from the pass."""
        if not self._options.max_depth:
            return []
        kinds = [kind for kind in dict.fromkeys(map(self._kinds.of, self._drafters)) if kind.uses_passes]
        if not kinds:
            return []
        states = self._roster.assign([lane for lane in batch.rows if lane.request.draft])
        extras = []
        for kind in kinds:
            own = [state for state in states if state.drafter and self._kinds.of(state.drafter) is kind]
            extras.append(kind.extras_for(own, prompt_tokens, len(batch.rows), self._policy.market))
        return extras

    def _with_collecting(self, batch: Batch, extras: Sequence[PassExtras], *, replaces_a_run: bool) -> DraftedPass:
        collecting = self._collector.for_pass(batch, replaces_a_run=replaces_a_run) if self._collector else None
        return DraftedPass(batch=batch, extras=[*extras, collecting] if collecting else extras, collecting=collecting)

    def _grant(
        self, states: Sequence[DraftState], mandatory_rows: int, *, has_prompt_rows: bool
    ) -> dict[Lane, Granted]:
        max_rows = self._target.info.max_rows
        mandatory_rows = min(mandatory_rows, max_rows)  # prompts may take more, and then leave no row for a draft
        granted = self._policy.grant(
            states, mandatory_rows=mandatory_rows, max_rows=max_rows, has_prompt_rows=has_prompt_rows
        )
        if self._options.trees == "on":
            spare_rows = max_rows - mandatory_rows - sum(len(each.drafts) for each in granted.values())
            for lane, (drafts, _) in granted.items():
                leaves = self._states[lane].leaves_beside(drafts)[:spare_rows]
                granted[lane] = Granted(drafts, leaves)
                spare_rows -= len(leaves)
        return granted

    def _learn(self, chosen: Chosen) -> None:
        for lane, tokens in chosen.items():
            if state := self._states.get(lane):
                state.learn(tokens, self._planner.copies)

    def _withholds(self, state: DraftState, num_lanes: int) -> bool:
        return self._shadow.withholds(state, num_lanes, is_drafting=self._steady_holds > 0)

    def _start_shadow_hold(self, lanes: Sequence[Lane]) -> None:
        if self._options.needs_prices and not (self._steady_holds or self.resting):
            self._shadow.start([self._states[lane] for lane in lanes if lane in self._states and not lane.done])

    def _test_shadow_holds(self, seen: Observation) -> None:
        self._shadow.observe_pass(seen.rows, seen.step.compute_ms)
        if self._shadow.test():
            self._policy.plan_afresh()
            self._stagger.price_afresh()

    def _foresee_first_plan(self, lanes: Sequence[Lane]) -> None:
        """Lets the first prompts start a run, if the plan that follows them is sure to buy no hold."""
        states = self._roster.assign(lanes)
        if all(self._withholds(state, len(states)) for state in states):
            self._has_planned = True
            self._run_ahead.observe_plan(pays=False)

    def _plan(self, lanes: Sequence[Lane], mandatory_rows: int, *, hidden_ms: float = 0.0) -> Plan:
        plan = self._planner.plan(self._roster.assign(lanes), mandatory_rows, hidden_ms=hidden_ms)
        if not plan:
            self._run_ahead.observe_plan(pays=False)
            return Plan()
        self._adopt(plan)
        return plan

    def _adopt(self, plan: Plan) -> None:
        """Tells those who follow the plans what this one has bought."""
        for drafter in {self._states[lane].drafter for lane, depth in zip(plan.lanes, plan.kept, strict=True) if depth}:
            if drafter:
                self._kinds.of(drafter).note_hold(drafter)
        if plan.lanes:
            self._has_planned = True
            self._run_ahead.observe_plan(pays=plan.has_drafts or any(plan.kept))

    def _next_to_rest(self, verified: Sequence[Lane], rested: Sequence[Lane]) -> Sequence[Lane]:
        """Those of the lanes just verified that are to rest from the next pass, if staggering pays.

        That is at most half of all the lanes. Any others go into that pass with no drafts, which evens the groups out.
        """
        states = [self._states[lane] for lane in (*verified, *rested) if lane in self._states]
        if not self._stagger.pays(states):
            return ()
        half = (len(states) + 1) // 2
        return verified if rested and len(verified) <= half + half // 8 else verified[:half]

    def _hidden_ms(self, drafted: DraftedPass) -> float:
        """How long the next pass will hide a hold for. Its drafts will be about as many as this one's."""
        prices = self._policy.prices
        return prices.of_pass(len(drafted.batch.decoding) + drafted.draft_rows) + prices.overhead_ms if prices else 0.0

    def _reconsider_run(self, lanes: Sequence[Lane]) -> None:
        """Makes a plan only to see whether drafts would pay. If they would, the run ends, and they are planned afresh.

        Drafts that were made during a run could never catch up with it.
        """
        run_ahead = self._run_ahead
        if not self._options.max_depth:
            return
        if run_ahead.wants_drafts or (self._policy.prices and not run_ahead.may_stop):
            self._roster.assign(lanes)
        elif self._plan(lanes, len(lanes)).lanes:
            states = [self._states[lane] for lane in lanes if not self._withholds(self._states[lane], len(lanes))]
            overlap = self._overlap.choose(states, len(lanes), {}, self._pass_price_ms(len(lanes)))
            if overlap.guessing or self._stagger.pays(states):
                run_ahead.observe_plan(pays=True)
                self._policy.plan_afresh()

    def _holds(self, plan: Plan) -> Holds:
        """Makes the plan's holds. A drafter that has none may be timed again."""
        holds = Holds(plan, self._states, self._kinds, self._target.info.vocabulary_size)
        for drafter in self._drafters:
            if drafter not in holds.drafters:
                drafter.retime_if_idle()
        return holds

    def _observe(self, seen: Observation, granted: Mapping[Lane, Granted], chosen: Chosen) -> Saving | None:
        if self._roster.is_scoring and not seen.is_staggered:
            score_round(self._states, seen, granted=granted, chosen=chosen, prices=self._policy.prices)
        self._stagger.observe(seen)
        self._weigh_against_a_run(seen)
        return self._policy.observe(seen)

    def _weigh_against_a_run(self, seen: Observation) -> None:
        """Learns what running ahead would save, and what this round gained over a pass of a run."""
        run_ahead = self._run_ahead
        step = seen.step
        held = bool(seen.holds or seen.overlapped or seen.is_staggered)
        hold_failed = any(seen.plan.kept) and not held  # then its time cannot be told from the overhead
        if seen.overlapped:
            run_ahead.observe_plan(pays=True)
        run_ahead.observe_pass(step.device_ms, has_prompt_rows=seen.prompt_rows > 0)
        if seen.ran_ahead:
            run_ahead.observe_run(seen.wall_ms)
        elif not (seen.overlapped or seen.is_staggered or hold_failed):
            hold_ms = seen.hold.total_ms if seen.hold else 0.0
            run_ahead.observe_overhead(seen.wall_ms - hold_ms - step.queue_ms - step.device_ms)
        prices = self._policy.prices
        if (
            prices
            and run_ahead.wants_drafts
            and run_ahead.is_used
            and not (seen.is_in_run or seen.prompt_rows or seen.is_staggered)
        ):
            gain_ms = prices.plain_ms(seen.decoding_lanes) * (1 + seen.accepted / seen.decoding_lanes) - seen.wall_ms
            is_audited = held or self._held_last_round  # the audit already answers for what holds lose
            run_ahead.observe_gain(max(0.0, gain_ms) if is_audited else gain_ms)
        self._held_last_round = held
        self._unheld_rounds = 0 if held else self._unheld_rounds + 1
        self._steady_holds = 0 if self._unheld_rounds > 1 else self._steady_holds + held


@contextmanager
def _as_if_committed(verdicts: Mapping[Lane, Verdict]) -> Iterator[None]:
    """Lends the lanes their new tokens, so that a hold can be made before any text is."""
    for lane, verdict in verdicts.items():
        lane.history.extend(verdict.tokens)
    try:
        yield
    finally:
        for lane, verdict in verdicts.items():
            lane.history.truncate(len(lane.history.tokens) - len(verdict.tokens))


def _lanes_that_may_draft(lanes: Iterable[Lane], schedule: Schedule) -> list[Lane]:
    return [lane for lane in lanes if lane.request.draft and not lane.done and lane in schedule.running]
