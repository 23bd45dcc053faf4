"""The costs of passes and holds as they stand now: a calibrated table, its drift, and the time in transit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from draftlane.pricing.constants import LEAST_MS, ROUTINE_BACKLOG, SLOW_DRAFTER_RATIO
from draftlane.pricing.drift import Drift, Recent
from draftlane.pricing.prices import interpolate
from draftlane.protocol import Timing


@dataclass(frozen=True, kw_only=True)
class PassTable:
    compute_ms: Mapping[int, float]  # by rows
    queue_ms: float
    network_ms: float
    host_ms: float = 0.0  # as in Timing, for a pass of one row


@dataclass(frozen=True, kw_only=True)
class HoldTable:
    compute_ms: Mapping[int, Mapping[int, float]]  # by lanes, then depth
    catch_up_ms: float  # for each token of backlog
    queue_ms: float
    network_ms: float

    def compute(self, lanes: float, depth: int) -> float:
        by_lanes = {known: interpolate(by_depth, depth) for known, by_depth in self.compute_ms.items()}
        return max(LEAST_MS, interpolate(by_lanes, lanes))


class PassCosts:
    def __init__(self, table: PassTable) -> None:
        self.table = table
        self._compute_ms: list[float] = []  # for every row count, once `current` has given the limit
        self._drift = Drift[int]()
        self._queue = Recent(table.queue_ms)
        self._network = Recent(table.network_ms)
        self._host = Recent(table.host_ms)

    @property
    def network_ms(self) -> float:
        return self._network.value

    @property
    def host_ms(self) -> float:
        return self._host.value

    @property
    def call_ms(self) -> float:
        """The part of a pass's price during which the device waits, and which running ahead saves."""
        return self._network.value + self._host.value

    @property
    def _transit_ms(self) -> float:
        return self._queue.value + self._network.value

    def _compute(self, max_rows: int) -> list[float]:
        if len(self._compute_ms) != max_rows + 1:
            self._compute_ms = [max(LEAST_MS, interpolate(self.table.compute_ms, rows)) for rows in range(max_rows + 1)]
        return self._compute_ms

    def estimate(self, rows: int) -> float:
        return interpolate(self.table.compute_ms, rows) * self._drift.level + self._transit_ms

    def current(self, max_rows: int) -> list[float]:
        """The price of a pass for every number of rows up to `max_rows`."""
        compute = self._compute(max_rows)
        level = self._drift.level
        transit = self._transit_ms
        pass_ms = [cost * level + transit for cost in compute]
        for rows, correction in self._drift.corrections():
            if rows <= max_rows:
                pass_ms[rows] = compute[rows] * level * correction + transit
        return pass_ms

    def observe(self, rows: int, timing: Timing, *, has_prompt_rows: bool, ran_ahead: bool = False) -> None:
        self._queue.add(timing.queue_ms)
        if not ran_ahead:
            self._network.add(timing.network_ms)
        self._drift.age()
        if not has_prompt_rows:  # those skip the vocabulary, and would make every row look cheaper
            self._host.add(timing.host_ms)
            self._drift.observe(rows, timing.compute_ms / max(LEAST_MS, interpolate(self.table.compute_ms, rows)))


class HoldCosts:
    def __init__(self, table: HoldTable) -> None:
        self.table = table
        self._look_up = cache(table.compute)
        self._compute_ms: list[list[float]] = []
        self._drift = Drift[tuple[int, int]]()
        self._transit = Recent(table.queue_ms + table.network_ms, samples=3)

    @property
    def catch_up_ms(self) -> float:
        return self.table.catch_up_ms * self._drift.level

    @property
    def transit_ms(self) -> float:
        return self._transit.value

    @property
    def has_risen(self) -> bool:
        table = self.table
        return self.estimate(1, 1) > SLOW_DRAFTER_RATIO * (table.compute(1, 1) + table.queue_ms + table.network_ms)

    def compute_ms(self, lanes: int, depth: int) -> float:
        return self._look_up(lanes, depth) * self._drift.level

    def estimate(self, lanes: int, depth: int) -> float:
        return self.compute_ms(lanes, depth) + self.transit_ms

    def observe_transit(self, timing: Timing) -> None:
        self._transit.add(timing.total_ms - timing.compute_ms)

    def current(self, lanes: int, max_depth: int, extra_ms: float = 0.0) -> list[list[float]]:
        """The price of a hold, by lanes and then by depth, with `extra_ms` added to each.

        Call this once a round, since it also ages the corrections.
        """
        compute = self._compute_ms
        compute += ([self.table.compute(k, d) for d in range(max_depth + 1)] for k in range(len(compute), lanes + 1))
        self._drift.age()
        level = self._drift.level
        transit = self._transit.value + extra_ms
        hold_ms = [[cost * level + transit for cost in by_depth] for by_depth in compute[: lanes + 1]]
        for (kept, depth), correction in self._drift.corrections():
            if kept <= lanes:
                hold_ms[kept][depth] = compute[kept][depth] * level * correction + transit
        return hold_ms

    def observe(self, chain_lengths: list[int], catch_up_tokens: int, timing: Timing) -> None:
        """Learns from a hold. If its chains ended early, it counts as the smaller hold that it turned out to be."""
        self.observe_transit(timing)
        if depth := max(chain_lengths, default=0):
            lanes = round(sum(chain_lengths) / depth)
            compute = self._look_up(lanes, depth)
            catch_up = catch_up_tokens * self.table.catch_up_ms
            if catch_up_tokens <= ROUTINE_BACKLOG * lanes:
                catch_up = 0.0
            if catch_up < compute:  # otherwise it tells more about catching up than about holds
                self._drift.observe((lanes, depth), timing.compute_ms / (compute + catch_up))

    def observe_timeout(self, late_ms: float) -> None:
        """Learns that a hold took at least this much longer than its price."""
        self._transit = Recent(self._transit.value + late_ms, samples=3)

    def observe_idle(self, timing: Timing) -> None:
        """Learns from a one-draft hold outside the rounds.

        If that shared cores with a pass, it took up to three times too long.
        """
        self._transit = Recent(timing.total_ms - timing.compute_ms, samples=3)
        ratio = timing.compute_ms / self.table.compute(1, 1)
        self._drift.clamp_level(ratio / 3, ratio)
