"""Has the drafters work during a pass, so that a lane whose verdict they guess needs no hold. See docs/pricing.md."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.drift import Recent
from draftlane.pricing.overlap import GuessChances, OverlapInputs, best_overlap, rank_candidates, rate_to_beat
from draftlane.protocol import Timing
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.plan import Granted, Observation, Overlapped
from draftlane.speculation.policies import DraftPolicy
from draftlane.speculation.state import DraftState
from draftlane_proto.history import common_length
from draftlane_proto.messages import Ahead

_MARGIN = 0.03  # by which overlap must beat the sequential loop
_FORCED_GUESSES = 4  # a lane
_PAUSE_ROUNDS = 8  # after a decision against it, unless the number of lanes changes: deciding takes time too
_MEMORY = 0.985  # what is kept of a bad experience at each such decision
_SAMPLES = 7


@dataclass
class OverlapPlan:
    aheads: dict[DrafterReplica, dict[DraftState, Ahead]] = field(default_factory=lambda: defaultdict(dict))
    depth: int = 0
    compute_ms: float = 0.0  # by the tables; 0 if unpriced
    deadline_price_ms: float | None = None
    calls: list[asyncio.Task[HoldResult | None]] = field(default_factory=list)


class Overlap:
    def __init__(self, options: Policy, policy: DraftPolicy, target: TargetReplica, drafters: TargetDrafters) -> None:
        self._options = options
        self._policy = policy
        self._target = target
        self._drafters = drafters
        self._paused_rounds = 0
        self._paused_lanes = 0
        self._reset(set(), shares_device=False)

    def _reset(self, instances: set[str], *, shares_device: bool) -> None:
        self._instances = instances
        self._guesses = GuessChances()
        self._stretch = Recent(1.0, _SAMPLES)  # the call's real compute over the tables'
        self._expected_slowing = float(shares_device)
        self._slowing = Recent(self._expected_slowing, _SAMPLES)  # ms that the round loses to each ms of that compute

    def choose(
        self, states: Sequence[DraftState], num_decoding: int, granted: Mapping[Lane, Granted], pass_ms: float | None
    ) -> OverlapPlan:
        """`pass_ms` is this pass's price, if there are prices."""
        forced = self._options.overlap == "on"
        max_depth = self._options.max_depth
        plan = OverlapPlan()
        if not max_depth or not (forced or (self._options.overlap == "auto" and pass_ms)):
            return plan
        if self._paused_rounds and num_decoding == self._paused_lanes:
            self._paused_rounds -= 1
            return plan
        self._paused_rounds = 0
        self._paused_lanes = num_decoding
        drafters = {s: s.drafter for s in states if s.drafter and s.drafter.drafts_ahead and s.max_depth > 1}
        if not forced:  # guesses are made with no mask
            drafters = {state: drafter for state, drafter in drafters.items() if not state.lane.grammar}
        if not drafters:
            return plan
        self._reset_for_new_replicas(set(drafters.values()))
        windows = {state: granted.get(state.lane, Granted()).drafts for state in drafters}
        cost = _Cost(drafters, windows)
        inputs = self._inputs(num_decoding, drafters, cost, pass_ms) if pass_ms and not forced else None
        if not (to_beat := forced or (inputs and rate_to_beat(inputs, _MARGIN))):
            return self._decline()

        chances = [state.chances_of(window) for state, window in windows.items()]
        max_rows = min(each.info.max_rows for each in drafters.values() if each.info)
        candidates = rank_candidates(chances, self._guesses)[:max_rows]
        count = _FORCED_GUESSES * len(drafters)
        plan.depth = max_depth
        if inputs:
            count, plan.depth = best_overlap(inputs, candidates, to_beat)
        if not count:
            return self._decline()
        guesses = Counter(candidate[1:] for candidate in candidates[:count])
        for index, (state, window) in enumerate(windows.items()):
            plan.aheads[drafters[state]][state] = Ahead(window, [guesses[index, at] for at in range(len(window) + 1)])
        if pass_ms:
            plan.compute_ms = cost.compute_ms(count, plan.depth)
            plan.deadline_price_ms = plan.compute_ms * max(1, self._stretch.value) + cost.transit_ms + pass_ms
        return plan

    def _reset_for_new_replicas(self, drafters: set[DrafterReplica]) -> None:
        infos = [drafter.info for drafter in drafters if drafter.info]
        if not (instances := {info.instance_id for info in infos}) <= self._instances:
            device_id = self._target.info.device_id
            known = self._instances & {drafter.info.instance_id for drafter in self._drafters if drafter.info}
            shares_device = any(device_id and info.device_id == device_id for info in infos)
            self._reset(instances | known, shares_device=shares_device)

    def _inputs(
        self, num_decoding: int, drafters: Mapping[DraftState, DrafterReplica], cost: "_Cost", pass_ms: float
    ) -> OverlapInputs | None:
        prices = self._policy.prices
        stretch = self._stretch.value
        slowing = self._slowing.value
        if not (prices and prices.hold_ms):
            return None

        def exposed_ms(guesses: int, depth: int) -> float:
            compute_ms = cost.compute_ms(guesses, depth)
            return max(slowing * compute_ms, stretch * compute_ms + cost.transit_ms - pass_ms)

        acceptance = sum(drafter.chances_for(state.lane).average for state, drafter in drafters.items()) / len(drafters)
        return OverlapInputs(
            prices=prices,
            lanes=len(drafters),
            decoding_lanes=num_decoding,
            acceptance=acceptance,
            max_depth=self._options.max_depth,
            catch_up_ms=sum(self._policy.catch_up_ms(state, acceptance) for state in drafters),
            exposed_ms=exposed_ms,
        )

    def _decline(self) -> OverlapPlan:
        """Only overlap updates its own estimates, so a bad record is made to fade, and in time it is tried again."""
        self._paused_rounds = _PAUSE_ROUNDS
        self._guesses.fade(_MEMORY)
        self._stretch.fade(1.0, _MEMORY)
        self._slowing.fade(self._expected_slowing, _MEMORY)
        return OverlapPlan()

    @contextmanager
    def sending(self, plan: OverlapPlan) -> Iterator[None]:
        """The calls go out as soon as the block first waits, so before any verdict has lengthened a lane."""
        for drafter, by_state in plan.aheads.items():
            aheads = {state.assignment: ahead for state, ahead in by_state.items() if state.assignment}
            call = drafter.hold(
                dict.fromkeys(aheads, plan.depth),
                min_chance=0.0,
                price_ms=plan.deadline_price_ms,
                vocabulary_size=self._target.info.vocabulary_size,
                aheads=aheads,
            )
            plan.calls.append(asyncio.create_task(call))
        try:
            yield
        finally:
            for task in plan.calls:
                task.cancel()

    async def collect(self, plan: OverlapPlan, chosen: Mapping[Lane, Sequence[int]]) -> Overlapped | None:
        """Waits for the drafters, and gives each lane the chain of its right guess, if it has one."""
        if not plan.calls:
            return None
        clock = asyncio.get_running_loop().time
        hits = 0
        timings = dict[DrafterReplica, Timing]()
        started = clock()
        aheads = {state: ahead for each in plan.aheads.values() for state, ahead in each.items()}
        wanted = any(not state.lane.done for state in aheads)
        for result in filter(None, [await call for call in plan.calls if wanted]):
            timings[result.drafter] = result.timing
            if result.drafter.costs:
                result.drafter.costs.observe_transit(result.timing)
            for state, ahead in plan.aheads[result.drafter].items():
                if not state.lane.done and (tokens := chosen.get(state.lane)):
                    hits += self._take_right_guess(state, ahead, tokens, result)
        return Overlapped(
            lanes=len(aheads),
            guesses=sum(sum(ahead.guesses) for ahead in aheads.values()),
            depth=plan.depth,
            hits=hits,
            timings=timings,
            waited_ms=(clock() - started) * 1000,
        )

    def _take_right_guess(self, state: DraftState, ahead: Ahead, tokens: Sequence[int], result: HoldResult) -> bool:
        accepted = common_length(ahead.drafts, tokens[:-1])
        chain = result.chains.get(state.lane)
        made = [guess for guess in chain.guesses if guess.accepted == accepted] if chain else []
        right = next((rank for rank, guess in enumerate(made) if guess.token == tokens[accepted]), None)
        self._guesses.learn(ahead.guesses[accepted], right, all_accepted=accepted == len(ahead.drafts))
        after_a_leaf = list(tokens[accepted + 1 :])  # the target went one further, and so tested the chain's first
        if right is None or list(made[right].tokens[: (start := len(after_a_leaf))]) != after_a_leaf:
            return False
        state.take_chain(made[right], slice(start, start + state.max_depth))
        return True

    def observe(self, plan: OverlapPlan, seen: Observation, pass_ms: float | None) -> None:
        prices = self._policy.prices
        overlapped = seen.overlapped
        if prices and pass_ms and plan.compute_ms and overlapped and overlapped.timing:
            self._stretch.add(overlapped.timing.compute_ms / plan.compute_ms)
            if not seen.prompt_rows:
                waits_ms = overlapped.waited_ms + (hold.total_ms if (hold := seen.hold) else 0)
                lost_ms = seen.wall_ms - waits_ms - pass_ms - prices.overhead_ms
                self._slowing.add(max(0.0, lost_ms) / plan.compute_ms)


class _Cost:
    """Of drafting ahead, by the tables of the slowest replica: a pass over the windows, and then a hold."""

    def __init__(
        self, drafters: Mapping[DraftState, DrafterReplica], windows: Mapping[DraftState, Sequence[int]]
    ) -> None:
        self._replicas = []
        for drafter, lanes in Counter(drafters.values()).items():
            if costs := drafter.costs:
                rows = sum(1 + len(window) for state, window in windows.items() if drafters[state] is drafter)
                self._replicas.append((costs, lanes / len(drafters), costs.compute_ms(rows, 1)))
        self.transit_ms = max((costs.transit_ms for costs, _, _ in self._replicas), default=0.0)

    def compute_ms(self, guesses: int, depth: int) -> float:
        return max(
            (first_ms + costs.compute_ms(round(guesses * share), depth) for costs, share, first_ms in self._replicas),
            default=0.0,
        )
