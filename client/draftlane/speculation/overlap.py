"""Has the drafters work during a pass, so that a lane whose verdict they guess needs no hold. See docs/pricing.md."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from draftlane.lanes.lane import Lane
from draftlane.pricing.drift import Recent
from draftlane.pricing.overlap import GuessChances, OverlapInputs, best_overlap, rank_candidates, rate_to_beat
from draftlane.protocol import Ahead, Timing
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.speculation.plan import Granted, Observation, Overlapped
from draftlane.speculation.speculator import Speculator
from draftlane_proto.history import common_length

_MARGIN = 0.03  # by which a bet must beat the sequential loop
_FORCED_GUESSES = 4  # a lane
_PAUSE_ROUNDS = 8  # after a decision not to bet, unless the number of lanes changes: deciding takes time too
_MEMORY = 0.985  # what is kept of a bad experience at each such decision
_SAMPLES = 7


@dataclass
class OverlapPlan:
    aheads: dict[DrafterReplica, dict[Lane, Ahead]] = field(default_factory=lambda: defaultdict(dict))
    depth: int = 0
    compute_ms: float = 0.0  # by the tables; 0 if unpriced
    deadline_price_ms: float | None = None
    calls: list[asyncio.Task[HoldResult | None]] = field(default_factory=list)


class Overlap:
    def __init__(self, drafting: Speculator) -> None:
        self._speculator, self._policy = drafting, drafting.policy
        self._paused_rounds = self._paused_lanes = 0
        self._start_afresh(set(), shares_device=False)

    def _start_afresh(self, instances: set[str], *, shares_device: bool) -> None:
        self._instances, self._guesses = instances, GuessChances()
        self._stretch = Recent(1.0, _SAMPLES)  # the call's real compute over the tables'
        self._expected_slowing = float(shares_device)
        self._slowing = Recent(self._expected_slowing, _SAMPLES)  # ms that the round loses to each ms of that compute

    def choose(self, lanes: Sequence[Lane], granted: Mapping[Lane, Granted], pass_ms: float | None) -> OverlapPlan:
        """`pass_ms` is this pass's price, if there are prices."""
        forced, states, bet = self._policy.overlap == "on", self._speculator.states, OverlapPlan()
        if not self._policy.max_depth or not (forced or (self._policy.overlap == "auto" and pass_ms)):
            return bet
        if self._paused_rounds and len(lanes) == self._paused_lanes:
            self._paused_rounds -= 1
            return bet
        self._paused_rounds, self._paused_lanes = 0, len(lanes)
        homes = {
            lane: drafter
            for lane in lanes
            if (drafter := lane in states and states[lane].drafter)
            and drafter.drafts_ahead
            and drafter.max_depth(lane) > 1
        }
        if not homes:
            return bet
        self._meet(homes)
        windows = {lane: granted.get(lane, Granted()).drafts for lane in homes}
        cost = _Cost(homes, windows)
        inputs = self._inputs(len(lanes), homes, cost, pass_ms) if pass_ms and not forced else None
        if not (to_beat := forced or (inputs and rate_to_beat(inputs, _MARGIN))):
            return self._no_bet()

        chances = [states[lane].chances_of(window) for lane, window in windows.items()]
        candidates = rank_candidates(chances, self._guesses)[
            : min(each.info.max_rows for each in homes.values() if each.info)
        ]
        count, bet.depth = (
            best_overlap(inputs, candidates, to_beat)
            if inputs
            else (_FORCED_GUESSES * len(homes), self._policy.max_depth)
        )
        if not count:
            return self._no_bet()
        guesses = Counter(candidate[1:] for candidate in candidates[:count])
        for index, (lane, window) in enumerate(windows.items()):
            bet.aheads[homes[lane]][lane] = Ahead(window, [guesses[index, at] for at in range(len(window) + 1)])
        if pass_ms:
            bet.compute_ms = cost.compute_ms(count, bet.depth)
            bet.deadline_price_ms = bet.compute_ms * max(1, self._stretch.value) + cost.transit_ms + pass_ms
        return bet

    def _meet(self, homes: Mapping[Lane, DrafterReplica]) -> None:
        infos = [drafter.info for drafter in set(homes.values()) if drafter.info]
        if not (instances := {info.instance_id for info in infos}) <= self._instances:
            device_id = self._speculator.target.info.device_id
            known = self._instances & {
                drafter.info.instance_id for drafter in self._speculator.drafters if drafter.info
            }
            shares_device = any(device_id and info.device_id == device_id for info in infos)
            self._start_afresh(instances | known, shares_device=shares_device)

    def _inputs(
        self, decoding: int, homes: Mapping[Lane, DrafterReplica], cost: "_Cost", pass_ms: float
    ) -> OverlapInputs | None:
        prices, stretch, slowing = self._speculator.prices, self._stretch.value, self._slowing.value
        if not (prices and prices.hold_ms):
            return None

        def exposed_ms(guesses: int, depth: int) -> float:
            compute_ms = cost.compute_ms(guesses, depth)
            return max(slowing * compute_ms, stretch * compute_ms + cost.transit_ms - pass_ms)

        acceptance = sum(drafter.chances[lane.is_sampled].average for lane, drafter in homes.items()) / len(homes)
        catch_up_ms = sum(self._speculator.catch_up_ms(lane, drafter, acceptance) for lane, drafter in homes.items())
        return OverlapInputs(prices, len(homes), decoding, acceptance, self._policy.max_depth, catch_up_ms, exposed_ms)

    def _no_bet(self) -> OverlapPlan:
        """Only bets refresh what is known of them, so a bad record fades, and in time there is another try."""
        self._paused_rounds = _PAUSE_ROUNDS
        self._guesses.fade(_MEMORY)
        self._stretch.fade(1.0, _MEMORY)
        self._slowing.fade(self._expected_slowing, _MEMORY)
        return OverlapPlan()

    @contextmanager
    def placing(self, bet: OverlapPlan) -> Iterator[None]:
        """The calls go out as soon as the block first waits, so before any verdict has lengthened a lane."""
        terms = 0.0, bet.deadline_price_ms, self._speculator.target.info.vocabulary_size
        for drafter, aheads in bet.aheads.items():
            bet.calls.append(asyncio.create_task(drafter.hold(dict.fromkeys(aheads, bet.depth), *terms, aheads)))
        try:
            yield
        finally:
            for call in bet.calls:
                call.cancel()

    async def settle(self, bet: OverlapPlan, verdicts: Mapping[Lane, Sequence[int]]) -> Overlapped | None:
        """Waits for the drafters, and states each lane the chain of its right guess, if it has one."""
        if not bet.calls:
            return None
        clock, hits, timings = asyncio.get_running_loop().time, 0, list[Timing]()
        started, wanted = clock(), any(not lane.done for aheads in bet.aheads.values() for lane in aheads)
        for result in filter(None, [await call for call in bet.calls if wanted]):
            timings.append(result.timing)
            if result.drafter.costs:
                result.drafter.costs.observe_transit(result.timing)
            for lane, ahead in bet.aheads[result.drafter].items():
                if not lane.done and (tokens := verdicts.get(lane)):
                    hits += self._collect(lane, ahead, tokens, result)
        aheads = [ahead for each in bet.aheads.values() for ahead in each.values()]
        slowest = max(timings, key=lambda timing: timing.total_ms, default=None)
        guesses = sum(sum(ahead.guesses) for ahead in aheads)
        return Overlapped(len(aheads), guesses, bet.depth, hits, slowest, (clock() - started) * 1000)

    def _collect(self, lane: Lane, ahead: Ahead, tokens: Sequence[int], result: HoldResult) -> bool:
        accepted, chain = common_length(ahead.drafts, tokens[:-1]), result.chains.get(lane)
        made = [guess for guess in chain.guesses if guess.accepted == accepted] if chain else []
        right = next((rank for rank, guess in enumerate(made) if guess.token == tokens[accepted]), None)
        self._guesses.learn(ahead.guesses[accepted], right, all_accepted=accepted == len(ahead.drafts))
        after_a_leaf = list(tokens[accepted + 1 :])  # the target went one further, and so tested the chain's first
        if right is None or list(made[right].tokens[: (start := len(after_a_leaf))]) != after_a_leaf:
            return False
        self._speculator.take_chain(lane, made[right], slice(start, start + result.drafter.max_depth(lane)))
        return True

    def observe(self, bet: OverlapPlan, seen: Observation, pass_ms: float | None) -> None:
        prices, overlapped = self._speculator.prices, seen.overlapped
        if prices and pass_ms and bet.compute_ms and overlapped and overlapped.timing:
            self._stretch.add(overlapped.timing.compute_ms / bet.compute_ms)
            if not seen.prompt_rows:
                waits_ms = overlapped.waited_ms + (hold.total_ms if (hold := seen.hold) else 0)
                lost_ms = seen.wall_ms - waits_ms - pass_ms - prices.overhead_ms
                self._slowing.add(max(0.0, lost_ms) / bet.compute_ms)


class _Cost:
    """Of drafting ahead, by the tables of the slowest replica: a pass over the windows, and then a hold."""

    def __init__(self, homes: Mapping[Lane, DrafterReplica], windows: Mapping[Lane, Sequence[int]]) -> None:
        self._replicas = []
        for drafter, lanes in Counter(homes.values()).items():
            if costs := drafter.costs:
                rows = sum(1 + len(window) for lane, window in windows.items() if homes[lane] is drafter)
                self._replicas.append((costs, lanes / len(homes), costs.compute_ms(rows, 1)))
        self.transit_ms = max((costs.transit_ms for costs, _, _ in self._replicas), default=0.0)

    def compute_ms(self, guesses: int, depth: int) -> float:
        return max(
            (first_ms + costs.compute_ms(round(guesses * share), depth) for costs, share, first_ms in self._replicas),
            default=0.0,
        )
