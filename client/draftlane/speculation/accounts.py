"""What one target's holds have cost and saved, and so whether to go on buying them."""

from collections import Counter
from collections.abc import Sequence

from draftlane.lanes.lane import Lane
from draftlane.pricing.acceptance import DrafterChances
from draftlane.pricing.audit import Audit, Saving
from draftlane.pricing.cooldown import Cooldown
from draftlane.pricing.features import FeatureCosts
from draftlane.pricing.holds import Purchase
from draftlane.pricing.lengths import ReplyLengths
from draftlane.pricing.prices import Prices
from draftlane.replicas.drafter import DrafterReplica, HoldResult
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.speculation.plan import Observation

_DOUBTED_TRUST = 0.1  # the chance that holds go on, if they lost time before. If not, catching up was for nothing.


class Accounts:
    def __init__(self, drafters: TargetDrafters) -> None:
        self.audit = Audit()
        self.lengths = ReplyLengths()
        self._drafters = drafters
        self.features = FeatureCosts()
        self._unrepaid_features_ms = 0.0
        self._cooldowns: dict[DrafterReplica, Cooldown] = {}
        self._unverified: tuple[Purchase, Sequence[HoldResult]] | None = None

    def is_in_debt(self, drafter: DrafterReplica) -> bool:
        return drafter in self._cooldowns and self._cooldowns[drafter].in_debt

    def tokens_to_gain_on(self, lane: Lane, drafter: DrafterReplica, record: DrafterChances) -> float:
        """Over which work that is done for the lane now can be repaid."""
        trust = _DOUBTED_TRUST if record.on_probation or self.is_in_debt(drafter) else 1.0
        return trust * self.lengths.tokens_to_come(lane.output_length, lane.tokens_left)

    def charge(self, drafter: DrafterReplica, ms: float) -> None:
        """For work outside its holds."""
        if cooldown := self._cooldowns.get(drafter):
            cooldown.charge(ms)

    def observe(
        self, seen: Observation, pass_prices: Prices, purchase: Purchase, features_ms: float = 0.0
    ) -> Saving | None:
        """`purchase` is for the next pass. Returns what the one before it saved, now that it has been verified."""
        if self._cooldowns.keys() != (drafters := set(self._drafters)):
            if drafters - self._cooldowns.keys():
                self.audit = Audit()  # a newcomer does not answer for the others
            self._cooldowns = {drafter: self._cooldowns.get(drafter) or Cooldown() for drafter in drafters}
        overrun = (seen.step.total_ms - features_ms) / pass_prices.pass_ms[seen.rows]
        saving = None
        if self._unverified and seen.decoding_lanes:
            saving = self._settle(seen, pass_prices, overrun, *self._unverified)
        else:
            self._unrepaid_features_ms += features_ms
        if self._unrepaid_features_ms and seen.decoding_lanes:  # no sooner, since a prompt can repay nothing
            for head in (heads := [drafter for drafter in self._cooldowns if drafter.fusion]):
                self.charge(head, self._unrepaid_features_ms / len(heads))
            self._unrepaid_features_ms = 0.0
        self.audit.observe_round(
            seen.wall_ms,
            None if seen.prompt_rows or seen.overlapped or seen.is_in_run else overrun,
            followed_hold=bool(self._unverified),
            held=any(seen.plan.kept),
        )
        self._unverified = (purchase, seen.holds) if seen.holds else None
        working = {hold.drafter for hold in seen.holds}
        for drafter, cooldown in self._cooldowns.items():
            lost_time = cooldown.loss_ms > seen.step.total_ms / 2
            if cooldown.is_over_after(seen.wall_ms, held=drafter in working or bool(seen.overlapped)):
                for chances in self._drafters.chances_of(drafter):
                    chances.reconsider(lost_time=lost_time)
                if drafter.fusion and not (features_ms or self._unrepaid_features_ms):  # they may be another load's
                    self.features = FeatureCosts()
        return saving

    def _settle(
        self, seen: Observation, prices: Prices, overrun: float, purchase: Purchase, holds: Sequence[HoldResult]
    ) -> Saving:
        mandatory_rows = seen.rows - seen.drafted
        slowest = max(holds, key=lambda hold: hold.timing.total_ms)
        plain_price_ms = prices.pass_ms[min(prices.row_limit, mandatory_rows + purchase.copy_rows)]
        plain_ms = self.audit.plain_pass_ms(plain_price_ms, overrun) + prices.overhead_ms
        if not purchase.copy_rows:
            plain_ms *= prices.plain_ms(mandatory_rows) / (plain_price_ms + prices.overhead_ms)
        worth_ms = plain_ms * (mandatory_rows + seen.accepted) / (mandatory_rows + purchase.copy_tokens)
        net_ms = worth_ms - slowest.timing.total_ms - seen.step.total_ms - prices.overhead_ms
        saving = Saving(predicted_ms=purchase.saved_ms, actual_ms=net_ms + slowest.catch_up_ms, plain_ms=plain_ms)
        if slowest.chains:  # or it only caught up
            self.audit.observe_saving(saving, seen.decoding_lanes)
        lanes = Counter({hold.drafter: max(1, len(hold.chains)) for hold in holds})
        for drafter in lanes.keys() & self._cooldowns.keys():
            self._cooldowns[drafter].charge(-net_ms * lanes[drafter] / lanes.total())
        return saving
