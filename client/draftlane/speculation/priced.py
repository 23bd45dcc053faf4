"""The priced policy: feeds the pure functions in `pricing` with what is known of the lanes and the services."""

from collections import Counter
from collections.abc import Mapping, Sequence

from draftlane.lanes.lane import Lane
from draftlane.policy import Policy
from draftlane.pricing.acceptance import looked_up_chances
from draftlane.pricing.allocator import allocate
from draftlane.pricing.audit import Saving
from draftlane.pricing.copies import CopyMargin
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
from draftlane.pricing.run_ahead import RunAhead
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.accounts import Accounts
from draftlane.speculation.head_pricing import HeadPricing
from draftlane.speculation.plan import Granted, Observation, Plan
from draftlane.speculation.policies import DraftPolicy
from draftlane.speculation.state import DraftState

_MARGIN = 0.02  # by which a hold must beat none: prices are noisy, and a tie is not worth the risk
_UNSLOWED = 1.05  # a pass within this of its price was not slowed by the drafter
# Deciding takes time too. For every so many rounds in a row with no draft, one more goes undecided, up to a limit.
_IDLE_ROUNDS = 4
_MOST_SKIPPED = 15

_HoldTables = Mapping[DrafterReplica, tuple[int, Sequence[Sequence[float]]]]  # each one's lanes, and its H


class PricedPolicy(DraftPolicy):
    prices: Prices

    def __init__(
        self,
        options: Policy,
        target: TargetReplica,
        drafters: TargetDrafters,
        *,
        run_ahead: RunAhead,
        overhead_ms: float,
    ) -> None:
        self._options = options
        self._target = target
        self._drafters = drafters
        self._run_ahead = run_ahead
        self._overhead = Recent(overhead_ms)
        if costs := target.costs:  # so that the first plan has to beat running ahead too
            run_ahead.observe_pass(costs.estimate(1) - costs.call_ms)
            run_ahead.observe_overhead(costs.call_ms + overhead_ms)
        self.prices = self._prices_with({})
        self._purchase = Purchase((), 0.0, 1, 0.0)  # the last round's
        self._row_price = 0.0
        self._weakest = 1.0
        self._accounts = Accounts(drafters)
        self._copy_margin = CopyMargin()
        self._expected_of_copies = 0.0  # the tokens of the last pass, if it had copies and nothing else
        self._heads = HeadPricing(options.max_depth, self._accounts, self._prices_for)
        self._pass_prices = self.prices  # as they stood when the last pass was sent
        self._idle_rounds = 0
        self._rounds_to_skip = 0
        self._planned_lanes = 0

    def _hold_tables(self, states: Sequence[DraftState]) -> _HoldTables:
        return {
            drafter: (lanes, self._hold_table(drafter, len(states)))
            for drafter, lanes in Counter([state.drafter for state in states]).items()
            if drafter and drafter.costs and drafter.ready
        }

    def _hold_table(self, drafter: DrafterReplica, lanes: int) -> Sequence[Sequence[float]]:
        assert drafter.costs
        pass_ms = self.prices.pass_ms[min(lanes, self.prices.row_limit)] if drafter.fusion else 0.0
        return drafter.costs.current(lanes, self._options.max_depth, extra_ms=self._accounts.features.share * pass_ms)

    def _prices_with(self, tables: _HoldTables) -> Prices:
        assert self._target.costs
        pass_ms = self._target.costs.current(self._target.info.max_rows)
        call_ms = self._target.costs.call_ms if self._run_ahead.is_used and self._target.info.runs_ahead else None
        return Prices(pass_ms, side_by_side(list(tables.values())), self._overhead.value, call_ms=call_ms)

    def _prices_for(self, drafter: DrafterReplica, lanes: int) -> Prices:
        return self._prices_with({drafter: (lanes, self._hold_table(drafter, lanes))})

    def grant(
        self, states: Sequence[DraftState], *, mandatory_rows: int, max_rows: int, has_prompt_rows: bool
    ) -> dict[Lane, Granted]:
        if self.prices.row_limit != max_rows:  # the target came back with other limits
            self.prices = self._prices_with({})
        self._pass_prices = self.prices
        self._expected_of_copies = 0.0
        if not (states := [state for state in states if state.chain or state.copy]):
            return {}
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
        grants = all_rows[: len(states)]
        leaf_grants = all_rows[len(states) :]
        if not (has_prompt_rows or any(state.chain for state in states)):
            drafts_expected = sum(sum(chances[:rows]) for (_, chances), rows in zip(chosen, grants, strict=True))
            if not self._copies_pay(mandatory_rows, sum(grants), drafts_expected):
                return {}
            self._expected_of_copies = mandatory_rows + drafts_expected
        if not has_prompt_rows:  # a prompt that crowds drafts out says nothing about the next round
            for state, (drafts, chances), rows in zip(states, chosen, grants, strict=True):
                # Nor does a draft that was cut for being less likely than any that was reserved.
                if drafts is state.chain and (rows == len(drafts) or chances[rows] >= self._weakest):
                    state.grant = regrant(state.grant, len(drafts), rows)
        return {
            state.lane: Granted(drafts[:rows], state.leaves_beside(drafts[:rows], leaf_rows))
            for state, (drafts, _), rows, leaf_rows in zip(states, chosen, grants, leaf_grants, strict=True)
        }

    def _copies_pay(self, lanes: int, draft_rows: int, drafts_expected: float) -> bool:
        """In a round that is being made in any case, so it need not beat a run."""
        plain_ms, ms = (self.prices.pass_ms[rows] + self.prices.overhead_ms for rows in (lanes, lanes + draft_rows))
        return (lanes + drafts_expected) / ms > lanes / plain_ms * (1 + self._copy_margin.value)

    def _better_draft(self, state: DraftState) -> tuple[Sequence[int], Sequence[float]]:
        price = self._row_price
        if state.chain and not (state.copy and worth(state.copy_chances, price) > worth(state.chain_chances, price)):
            return state.chain, state.chain_chances
        return state.copy, state.copy_chances

    def wants_to_plan(self, num_lanes: int) -> bool:
        if self._skips_round(num_lanes):
            return False
        self._rounds_to_skip = min(_MOST_SKIPPED, self._idle_rounds // _IDLE_ROUNDS)
        self._planned_lanes = num_lanes
        return True

    def passes_over(self, num_lanes: int) -> bool:
        if is_skipped := self._skips_round(num_lanes):
            self._idle_rounds += 1
        elif not self._run_ahead.may_stop:  # so no plan will follow, to set the count again
            self._rounds_to_skip = _MOST_SKIPPED
        return is_skipped

    def _skips_round(self, num_lanes: int) -> bool:
        if num_lanes <= 0.8 * self._planned_lanes:  # also while there are none, as that says nothing of drafts
            self._idle_rounds = 0
        if is_skipped := bool(self._idle_rounds and self._rounds_to_skip):
            self._rounds_to_skip -= 1
        return is_skipped

    def plan(self, states: Sequence[DraftState], max_depths: Sequence[int], mandatory_rows: int) -> Plan:
        prices = self.prices = self._prices_with(tables := self._hold_tables(states))
        is_paused = not self._accounts.audit.allows_holds(len(states))

        bounds = self._bound(states, [0] * len(states) if is_paused else max_depths)  # 3
        prospects = self._prospects(states, bounds)
        reserved, offered, purchase = self._buy(prospects, mandatory_rows, prices)
        if any(bounds) and not any(purchase.depths) and any(state.lane.forced for state in states):
            prospects = self._prospects(states, [0] * len(states))  # forced text may still be worth its rows
            purchase = self._buy(prospects, mandatory_rows, prices)[2]
        elif self._drafters.canary and any(offered) and not any(purchase.depths):
            # A round waits for the slower side of a trial, so the other may still pay alone.
            for group in map(set, self._drafters.groups):
                own_prices = self._prices_with({drafter: tables[drafter] for drafter in group & tables.keys()})
                own = [
                    p if p.is_copy or s.drafter in group else Prospect(())
                    for s, p in zip(states, prospects, strict=True)
                ]
                if (found := self._buy(own, mandatory_rows, own_prices))[2].saved_ms > purchase.saved_ms:
                    (reserved, offered, purchase) = found
                    prices = own_prices
        self._purchase = purchase
        if purchase.copy_rows or any(purchase.depths):  # if that ends a run, the round after it must not go undecided
            self._rounds_to_skip = 0
        else:
            self._copy_margin.age()

        weakest = self._weakest = weakest_bought(prospects, purchase)
        self._row_price = price_of_a_row(purchase, prices, weakest)
        records = (chances for drafter in self._drafters for chances in self._drafters.chances_of(drafter))
        acceptance = max((chances.average for chances in records), default=1.0)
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
            is_paused=is_paused,
            prepared={state.lane for state in states if state.chain},
            has_drafts=purchase.copy_rows > 0,
        )

    def _buy(
        self, prospects: Sequence[Prospect], mandatory_rows: int, prices: Prices
    ) -> tuple[list[int], list[int], Purchase]:
        reserved = reserve(prospects, mandatory_rows, prices, self._purchase.hold_ms)  # 4
        offered = cap(prospects, reserved, prices.row_limit)  # 5
        margin = max(_MARGIN, self._accounts.audit.margin)
        purchase = pay(prospects, reserved, offered, mandatory_rows, prices, margin, self._copy_margin.value)  # 6
        return reserved, offered, purchase

    def _bound(self, states: Sequence[DraftState], room: Sequence[int]) -> list[int]:
        slack = self._options.slack
        for state in states:
            state.grant = tick(state.grant)
        return [bound(state.grant, depth, slack) for state, depth in zip(states, room, strict=True)]

    def _prospects(self, states: Sequence[DraftState], bounds: Sequence[int]) -> list[Prospect]:
        prospects = []
        row_price = self._row_price
        for state, depth in zip(states, bounds, strict=True):
            drafter = state.drafter
            deferred_ms = drafter.costs.catch_up_ms if drafter and drafter.costs and not state.chain else 0.0
            if not (depth and drafter and drafter.costs):
                drafts, own_chances = self._better_draft(state)
                prospects.append(Prospect(own_chances, bool(drafts), 0.0, deferred_ms))
                continue
            record = state.drafter_chances
            chances = (looked_up_chances if drafter.looks_up else record.for_lane)(state.record, depth)
            also_held = len(state.lane.forced) if drafter.skips_forced_text else 0
            if (
                state.copy[also_held:]
                and self._options.copy_first
                and worth(state.copy_chances[also_held:], row_price) > self._hold_worth(chances, len(states))
            ):
                prospects.append(Prospect(state.copy_chances, True, 0.0, deferred_ms))
            else:
                prospects.append(Prospect(chances, False, self.catch_up_ms(state, chances[0]), deferred_ms))
        return prospects

    def catch_up_ms(self, state: DraftState, first_chance: float) -> float:
        drafter = state.drafter
        if not (drafter and drafter.info and drafter.costs and (backlog := state.catch_up_tokens)):
            return 0.0
        tokens_left = self._accounts.tokens_to_gain_on(state.lane, drafter, state.drafter_chances)
        # Each full pass of backlog takes a hold of its own, which brings no drafts.
        token_ms = drafter.costs.catch_up_ms + self.prices.hold_ms[1][1] / drafter.info.max_rows
        return backlog * token_ms * min(1.0, (1 + first_chance) / tokens_left)

    @property
    def idle_rounds_of_features(self) -> int:
        return self._accounts.features.idle_rounds

    def wants_features(self, state: DraftState, num_lanes: int, prompt_tokens: int) -> bool:
        return self._heads.wants_features(state, num_lanes, prompt_tokens, self.prices)

    def rows_to_recompute(self, state: DraftState, num_lanes: int, rows: int) -> int:
        return self._heads.rows_to_recompute(state, num_lanes, rows, self.prices)

    def _hold_worth(self, chances: Sequence[float], lanes: int) -> float:
        """At its best depth, less the lane's share of a hold for all lanes."""
        hold_ms = self.prices.hold_ms[lanes]
        tokens_per_ms = self._purchase.tokens_per_ms / lanes
        best = 0.0
        gain = 0.0
        for depth, chance in enumerate(chances, 1):
            if chance <= self._row_price:
                break
            gain += chance - self._row_price
            best = max(best, gain - hold_ms[depth] * tokens_per_ms)
        return best

    def observe(self, seen: Observation) -> Saving | None:
        assert self._target.costs
        if seen.is_in_run:
            self._observe_run(seen)
            return self._accounts.observe(seen, self.prices, self._purchase)
        self._heads.age()
        step = self._accounts.features.take_out(
            seen.step, self._target.costs.network_ms, rows=seen.rows, has_prompt_rows=seen.prompt_rows > 0
        )
        # What drafting ahead costs a round is learnt apart, in overlap.py, and must not pass for F or O.
        if not seen.overlapped or seen.step.total_ms < _UNSLOWED * self.prices.pass_ms[seen.rows]:
            self._target.costs.observe(seen.rows, step, has_prompt_rows=seen.prompt_rows > 0)
        held = any(seen.plan.kept)
        h_is_whole = not held or (seen.holds and seen.catch_up_tokens <= len(seen.plan.lanes))
        if h_is_whole and not seen.overlapped:
            self._overhead.add(observed_overhead(seen.wall_ms, step.total_ms, seen.plan.hold_ms or 0.0))
        if self._expected_of_copies and not (held or seen.overlapped):
            self._copy_margin.observe(
                expected_tokens=self._expected_of_copies,
                price_ms=self._pass_prices.pass_ms[seen.rows] + self._pass_prices.overhead_ms,
                tokens=seen.decoding_lanes + seen.accepted,
                ms=seen.wall_ms,
            )
        self._idle_rounds = 0 if held or seen.drafted or seen.overlapped else self._idle_rounds + 1
        for hold in seen.holds:
            if costs := hold.drafter.costs:
                passes = [len(chain.tokens) - len(chain.free) for chain in hold.chains.values()]
                costs.observe(passes, hold.catch_up_tokens, hold.timing)
        return self._accounts.observe(seen, self._pass_prices, self._purchase, seen.step.total_ms - step.total_ms)

    def _observe_run(self, seen: Observation) -> None:
        assert self._target.costs
        if self.prices.row_limit != self._target.info.max_rows:
            self.prices = self._prices_with({})
        self._target.costs.observe(seen.rows, seen.step, has_prompt_rows=seen.prompt_rows > 0, ran_ahead=seen.ran_ahead)
        self._idle_rounds += 1
        self._heads.age()

    def observe_end(self, lane: Lane) -> None:
        self._accounts.lengths.observe(lane.output_length, reached_limit=not lane.tokens_left)
