"""Keeps the prices of one target's passes and of its drafters' holds up to date."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from draftlane.pricing.constants import UNSLOWED_RATIO
from draftlane.pricing.drift import Recent
from draftlane.pricing.prices import Prices, observed_overhead, side_by_side
from draftlane.pricing.run_ahead import RunAhead
from draftlane.protocol import Timing
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.kinds.registry import Kinds
from draftlane.speculation.plan import Observation
from draftlane.speculation.state import DraftState


class HoldPrices(NamedTuple):
    """The prices of one drafter replica."""

    num_lanes: int  # that are assigned to it
    hold_ms: Sequence[Sequence[float]]  # by the number of lanes held, and then by depth


class PriceList:
    def __init__(
        self, target: TargetReplica, kinds: Kinds, run_ahead: RunAhead, *, max_depth: int, overhead_ms: float
    ) -> None:
        self._target = target
        self._kinds = kinds
        self._run_ahead = run_ahead
        self._max_depth = max_depth
        self._overhead = Recent(overhead_ms)
        self.current = self.combine({})

    def update(self, states: Sequence[DraftState], hidden_ms: float) -> dict[DrafterReplica, HoldPrices]:
        """Sets the current prices for these lanes, and returns each ready drafter's part in them.

        A hold costs only what it takes beyond `hidden_ms`.
        """
        by_drafter = {
            drafter: HoldPrices(num_lanes, _beyond(self._hold_ms(drafter, len(states)), hidden_ms))
            for drafter, num_lanes in Counter([state.drafter for state in states]).items()
            if drafter and drafter.costs and drafter.ready
        }
        self.current = self.combine(by_drafter)
        return by_drafter

    def follow_row_limit(self) -> None:
        """Starts afresh if the target has come back with another limit on rows."""
        if self.current.row_limit != self._target.info.max_rows:
            self.current = self.combine({})

    def combine(self, by_drafter: Mapping[DrafterReplica, HoldPrices]) -> Prices:
        """The prices of a round in which these drafters work side by side."""
        costs = self._target.costs
        assert costs
        runs_ahead = self._run_ahead.is_used and self._target.info.runs_ahead
        return Prices(
            pass_ms=costs.current(self._target.info.max_rows),
            hold_ms=side_by_side(list(by_drafter.values())),
            overhead_ms=self._overhead.value,
            call_ms=costs.call_ms if runs_ahead else None,
            host_ms=costs.host_ms,
        )

    def with_only(self, drafter: DrafterReplica, num_lanes: int) -> Prices:
        return self.combine({drafter: HoldPrices(num_lanes, self._hold_ms(drafter, num_lanes))})

    def observe_round(self, seen: Observation) -> float:
        """Learns the costs of a round. Returns the part of its pass that went on extras for drafters."""
        assert self._target.costs
        has_prompt_rows = seen.prompt_rows > 0
        step: Timing = seen.step
        for kind in self._kinds:
            step = kind.without_extras(step, rows=seen.rows, has_prompt_rows=has_prompt_rows)
        # What overlap costs a round is learnt in overlap.py, and must not be taken for a slower pass or more overhead.
        if not seen.overlapped or seen.step.total_ms < UNSLOWED_RATIO * self.current.of_pass(seen.rows):
            self._target.costs.observe(seen.rows, step, has_prompt_rows=has_prompt_rows)
        hold_was_as_priced = seen.holds and seen.catch_up_tokens <= len(seen.plan.lanes)
        if (hold_was_as_priced or not any(seen.plan.kept)) and not (seen.overlapped or seen.is_staggered):
            self._overhead.add(observed_overhead(seen.wall_ms, step.total_ms, seen.plan.hold_ms or 0.0))
        for hold in seen.holds:
            if costs := hold.drafter.costs:
                passes = [len(chain.tokens) - len(chain.free) for chain in hold.chains.values()]
                costs.observe(passes, hold.catch_up_tokens, hold.timing)
        return seen.step.total_ms - step.total_ms

    def observe_run_pass(self, seen: Observation) -> None:
        assert self._target.costs
        self.follow_row_limit()
        self._target.costs.observe(seen.rows, seen.step, has_prompt_rows=seen.prompt_rows > 0, ran_ahead=seen.ran_ahead)

    def _hold_ms(self, drafter: DrafterReplica, num_lanes: int) -> Sequence[Sequence[float]]:
        assert drafter.costs
        pass_ms = self.current.pass_ms[min(num_lanes, self.current.row_limit)]
        return drafter.costs.current(num_lanes, self._max_depth, extra_ms=self._kinds.of(drafter).pass_share * pass_ms)


def _beyond(hold_ms: Sequence[Sequence[float]], hidden_ms: float) -> Sequence[Sequence[float]]:
    return [[max(0.0, ms - hidden_ms) for ms in by_depth] for by_depth in hold_ms] if hidden_ms else hold_ms
