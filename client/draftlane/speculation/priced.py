"""The priced policy: feeds the pure functions in `pricing` with what is known of the lanes and the services."""

from collections import Counter
from collections.abc import Sequence

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.acceptance import looked_up_chances
from draftlane.pricing.allocator import allocate
from draftlane.pricing.cooldown import Cooldown
from draftlane.pricing.drift import Recent
from draftlane.pricing.grants import bound, regrant, tick
from draftlane.pricing.holds import (
    Prospect,
    Purchase,
    cap,
    least_chance_to_go_on,
    pay,
    price_of_a_row,
    reserve,
    weakest_bought,
    worth,
)
from draftlane.pricing.prices import Prices, observed_overhead, side_by_side
from draftlane.replicas.drafter_pool import DrafterPool
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.plan import Granted, Observation, Plan
from draftlane.speculation.policies import DraftPolicy
from draftlane.speculation.state import DraftState

_MARGIN = 0.02  # by which a hold must beat none: prices are noisy, and a tie is not worth the risk
_CHECK_SHARE = 0.004  # of the time, at most, goes to rounds with no hold, as only those show what that now costs
_DOUBTED_TRUST = 0.1  # the chance that holds go on, if they lost time before. If not, catching up was for nothing.
_UNSLOWED = 1.05  # a pass within this of its price was not slowed by the drafter
_LIKELY_TOKENS = 256  # a reply may end long before its limit, so catch-up is spread over no more than about this


class PricedPolicy(DraftPolicy):
    prices: Prices

    def __init__(self, options: Policy, target: TargetReplica, drafters: DrafterPool, overhead_ms: float) -> None:
        self._options, self._target, self._drafters = options, target, drafters
        self._overhead = Recent(overhead_ms)
        self.prices = self._current_prices(())
        self._purchase = Purchase((), 0.0, 1, 0.0)  # the last round's
        self._row_price, self._weakest = 0.0, 1.0
        self._hold_ms = 0.0  # what the last hold really took
        self._cooldown = Cooldown()
        self._held_rounds = 0  # in a row

    def _current_prices(self, states: Sequence[DraftState]) -> Prices:
        assert self._target.costs
        num_lanes = Counter([state.drafter for state in states])
        hold_ms = side_by_side(
            [
                (lanes, drafter.costs.current(len(states), self._options.max_depth))
                for drafter, lanes in num_lanes.items()
                if drafter and drafter.costs and drafter.ready
            ]
        )
        return Prices(self._target.costs.current(self._target.info.max_rows), hold_ms, self._overhead.value)

    def grant(
        self, states: Sequence[DraftState], *, mandatory_rows: int, max_rows: int, has_prompt_rows: bool
    ) -> dict[Lane, Granted]:
        if self.prices.row_limit != max_rows:  # the target came back with other limits
            self.prices = self._current_prices(())
        states = [state for state in states if state.chain or state.copy]
        chosen = [self._better_draft(state) for state in states]
        other_ms = self.prices.overhead_ms + self._purchase.hold_ms
        # To the allocator, a lane's leaves are one more lane.
        leaves = [
            [chance for chance, _ in state.leaves] if drafts is state.chain else []
            for state, (drafts, _) in zip(states, chosen, strict=True)
        ]
        all_rows = allocate(
            [*(chances for _, chances in chosen), *leaves], mandatory_rows, self.prices.pass_ms, other_ms
        )
        grants, leaf_grants = all_rows[: len(states)], all_rows[len(states) :]
        if not has_prompt_rows:  # a prompt that crowds drafts out says nothing about the next round
            for state, (drafts, chances), rows in zip(states, chosen, grants, strict=True):
                # Nor does a draft that was cut for being less likely than any that was reserved.
                if drafts is state.chain and (rows == len(drafts) or chances[rows] >= self._weakest):
                    state.grant = regrant(state.grant, len(drafts), rows)
        return {
            state.lane: Granted(drafts[:rows], state.leaves_beside(drafts[:rows], leaf_rows))
            for state, (drafts, _), rows, leaf_rows in zip(states, chosen, grants, leaf_grants, strict=True)
        }

    def _better_draft(self, state: DraftState) -> tuple[Sequence[int], Sequence[float]]:
        price = self._row_price
        if state.chain and not (state.copy and worth(state.copy_chances, price) > worth(state.chain_chances, price)):
            return state.chain, state.chain_chances
        return state.copy, state.copy_chances

    def plan(self, states: Sequence[DraftState], max_depths: Sequence[int], mandatory_rows: int) -> Plan:
        prices = self.prices = self._current_prices(states)

        bounds = self._bound(states, max_depths)  # 3
        prospects = self._prospects(states, bounds)
        reserved = reserve(prospects, mandatory_rows, prices, self._purchase.hold_ms)  # 4
        offered = cap(prospects, reserved, prices.row_limit)  # 5
        margin = max(_MARGIN, _CHECK_SHARE * self._held_rounds)
        purchase = self._purchase = pay(prospects, reserved, offered, mandatory_rows, prices, margin)  # 6
        self._held_rounds = self._held_rounds + 1 if any(purchase.depths) else 0

        weakest = self._weakest = weakest_bought(prospects, purchase)
        self._row_price = price_of_a_row(purchase, prices, weakest)
        acceptance = max((chances.average for drafter in self._drafters for chances in drafter.chances), default=1.0)
        min_chance = least_chance_to_go_on(purchase, prices, weakest, acceptance)
        return Plan(
            lanes=[state.lane for state in states],
            bounds=bounds,
            reserved=reserved,
            offered=offered,
            kept=purchase.depths,
            copying=[prospect.is_copy for prospect in prospects],
            min_chance=min_chance,
            hold_ms=purchase.hold_ms,
            prepared={state.lane for state in states if state.chain},
        )

    def _bound(self, states: Sequence[DraftState], room: Sequence[int]) -> list[int]:
        slack = self._options.slack
        for state in states:
            state.grant = tick(state.grant)
        return [bound(state.grant, depth, slack) for state, depth in zip(states, room, strict=True)]

    def _prospects(self, states: Sequence[DraftState], bounds: Sequence[int]) -> list[Prospect]:
        prospects, row_price = [], self._row_price
        for state, depth in zip(states, bounds, strict=True):
            drafter = state.drafter
            deferred_ms = drafter.costs.catch_up_ms if drafter and drafter.costs and not state.chain else 0.0
            if not (depth and drafter and drafter.costs):
                drafts, own_chances = self._better_draft(state)
                prospects.append(Prospect(own_chances, bool(drafts), 0.0, deferred_ms))
                continue
            record = drafter.chances_for(state.lane)
            chances = (looked_up_chances if drafter.looks_up else record.for_lane)(state.record, depth)
            if (
                state.copy
                and self._options.copy_first
                and worth(state.copy_chances, row_price) > self._hold_worth(chances, len(states))
            ):
                prospects.append(Prospect(state.copy_chances, True, 0.0, deferred_ms))
            else:
                prospects.append(Prospect(chances, False, self.catch_up_ms(state, chances[0]), deferred_ms))
        return prospects

    def catch_up_ms(self, state: DraftState, first_chance: float) -> float:
        lane, drafter = state.lane, state.drafter
        if not (drafter and drafter.info and drafter.costs and (backlog := state.catch_up_tokens)):
            return 0.0
        trust = _DOUBTED_TRUST if drafter.chances_for(lane).on_probation or self._cooldown.in_debt else 1.0
        tokens_left = trust * min(lane.tokens_left, max(_LIKELY_TOKENS, lane.output_length))
        # Each full pass of backlog takes a hold of its own, which brings no drafts.
        token_ms = drafter.costs.catch_up_ms + self.prices.hold_ms[1][1] / drafter.info.max_rows
        return backlog * token_ms * min(1.0, (1 + first_chance) / tokens_left)

    def _hold_worth(self, chances: Sequence[float], lanes: int) -> float:
        """At its best depth, less the lane's share of a hold for all lanes."""
        hold_ms, tokens_per_ms, best, gain = self.prices.hold_ms[lanes], self._purchase.tokens_per_ms / lanes, 0.0, 0.0
        for depth, chance in enumerate(chances, 1):
            if chance <= self._row_price:
                break
            gain += chance - self._row_price
            best = max(best, gain - hold_ms[depth] * tokens_per_ms)
        return best

    def observe(self, seen: Observation) -> None:
        assert self._target.costs
        # What drafting ahead costs a round is learnt apart, in overlap.py, and must not pass for F or O.
        if not seen.overlapped or seen.step.total_ms < _UNSLOWED * self.prices.pass_ms[seen.rows]:
            self._target.costs.observe(seen.rows, seen.step, has_prompt_rows=seen.prompt_rows > 0)
        held = any(seen.plan.kept)
        h_is_whole = not held or (seen.holds and seen.catch_up_tokens <= len(seen.plan.lanes))
        if h_is_whole and not seen.overlapped:
            self._overhead.add(observed_overhead(seen.wall_ms, seen.step.total_ms, seen.plan.hold_ms or 0.0))
        self._update_cooldown(seen, held=held or bool(seen.overlapped))
        for hold in seen.holds:
            if costs := hold.drafter.costs:
                costs.observe([len(chain.tokens) for chain in hold.chains.values()], hold.catch_up_tokens, hold.timing)

    def _update_cooldown(self, seen: Observation, *, held: bool) -> None:
        if self._hold_ms:  # the last round's hold has now been verified
            pass_ms, lanes = self.prices.pass_ms, max(1, seen.decoding_lanes)
            saved_ms = seen.accepted * (pass_ms[lanes] + self.prices.overhead_ms) / lanes
            self._cooldown.charge(self._hold_ms + pass_ms[seen.rows] - pass_ms[seen.rows - seen.drafted] - saved_ms)
        self._hold_ms = timing.total_ms if (timing := seen.hold) else 0.0
        lost_time = self._cooldown.loss_ms > seen.wall_ms / 2
        if self._cooldown.is_over_after(seen.wall_ms, held=held):
            for drafter in self._drafters:
                for chances in drafter.chances:
                    chances.reconsider(lost_time=lost_time)
