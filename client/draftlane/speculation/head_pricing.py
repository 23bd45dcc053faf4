"""Prices a head's features, from what it would earn if all lanes were on it and alike."""

from collections.abc import Callable

from draftlane.pricing.acceptance import DrafterChances
from draftlane.pricing.features import rows_to_recompute
from draftlane.pricing.holds import Purchase
from draftlane.pricing.outlook import best_purchase
from draftlane.pricing.prices import Prices
from draftlane.replicas.drafter import DrafterReplica
from draftlane.speculation.accounts import Accounts
from draftlane.speculation.policies import RECOMPUTED_ROWS
from draftlane.speculation.state import DraftState

_ROUNDS = 8  # for which an outlook stands, since working it out takes time


class HeadPricing:
    def __init__(self, max_depth: int, accounts: Accounts, prices_for: Callable[[DrafterReplica, int], Prices]) -> None:
        self._max_depth = max_depth
        self._accounts = accounts
        self._prices_for = prices_for
        self._outlooks: dict[tuple[DrafterChances, int], Purchase] = {}
        self._rounds = 0

    def age(self) -> None:
        self._rounds += 1
        if self._rounds % _ROUNDS == 0:
            self._outlooks.clear()

    def wants_features(self, state: DraftState, lanes: int, prompt_tokens: int, prices: Prices) -> bool:
        head = state.drafter
        accounts = self._accounts
        if not (head and head.costs and accounts.audit.allows_holds(lanes)) or accounts.is_in_debt(head):
            return False
        whole = self._outlook(head, record := head.chances_for(state.lane), lanes)
        saved_ms = prices.plain_ms(lanes) / lanes - 1 / whole.tokens_per_ms if whole.hold_ms else 0.0  # a token
        cost_ms = prompt_tokens * (accounts.features.row_ms + head.costs.catch_up_ms)
        return saved_ms * accounts.tokens_to_gain_on(state.lane, head, record) > cost_ms

    def rows_to_recompute(self, state: DraftState, lanes: int, rows: int, prices: Prices) -> int:
        """A head has one record for lanes with gaps and one for the others, and the gain is their difference."""
        head = state.drafter
        assignment = state.assignment
        accounts = self._accounts
        pass_ms = prices.pass_ms
        if not (head and head.costs and assignment and assignment.has_gaps):
            return 0
        records = head.chances_for(state.lane), state.drafter_chances
        whole, as_it_is = (self._outlook(head, record, lanes).tokens_per_ms for record in records)
        count = rows_to_recompute(
            pass_ms,
            rows,
            least=RECOMPUTED_ROWS,
            missing=assignment.num_missing,
            catch_up_ms=accounts.features.row_ms + head.costs.catch_up_ms,
            gain_ms=(1 / as_it_is - 1 / whole) * accounts.tokens_to_gain_on(state.lane, head, records[0]),
        )
        if count := min(count, len(assignment.missing)):
            accounts.charge(head, pass_ms[rows + count] - pass_ms[rows])
        return count

    def _outlook(self, head: DrafterReplica, record: DrafterChances, lanes: int) -> Purchase:
        if (key := (record, lanes)) not in self._outlooks:
            depth = min(self._max_depth, (head.info and head.info.max_depth) or self._max_depth)
            self._outlooks[key] = best_purchase(self._prices_for(head, lanes), lanes, record.average, depth)
        return self._outlooks[key]
