"""Compares two drafters that serve different lanes of the same traffic."""

from collections.abc import Collection
from dataclasses import dataclass

from draftlane.pricing.confidence import Spread
from draftlane.pricing.constants import LEAST_CANARY_LANES
from draftlane_proto.canary import CanaryVerdict, canary_verdict


@dataclass(slots=True, eq=False)
class LaneScore:
    """One lane's part in a trial. A lane's rounds are alike, so the lane is the sample and not the round."""

    plain_ms: float = 0.0  # what its tokens would have taken with no drafts
    spent_ms: float = 0.0  # what they would have taken if every lane had its drafter
    hits: int = 0
    trials: int = 0


@dataclass(frozen=True)
class Standing:
    """How the lanes on one side of a trial have done."""

    lanes: int
    acceptance: float | None  # among the drafts that came after right ones, so that it does not depend on the depth
    speed_up: float | None  # over plain decoding
    spread: Spread | None

    @classmethod
    def of(cls, scores: Collection[LaneScore]) -> "Standing":
        plain_ms = sum(each.plain_ms for each in scores)
        spent_ms = sum(each.spent_ms for each in scores)
        if not plain_ms:
            return cls(0, None, None, None)
        errors = [each.plain_ms / plain_ms - each.spent_ms / spent_ms for each in scores]
        spread = Spread.of_clusters(errors, [each.spent_ms for each in scores])
        trials = sum(each.trials for each in scores)
        acceptance = sum(each.hits for each in scores) / trials if trials else None
        is_enough = spread and spread.freedom >= LEAST_CANARY_LANES - 1
        return cls(len(scores), acceptance, plain_ms / spent_ms, spread if is_enough else None)


@dataclass(frozen=True)
class Comparison:
    current: Standing
    canary: Standing

    @property
    def ratio(self) -> float | None:
        """The canary's speed over the current drafter's."""
        ours = self.canary.speed_up
        theirs = self.current.speed_up
        return ours / theirs if ours and theirs else None

    @property
    def interval(self) -> list[float] | None:
        """The 99% interval of that ratio. It is wider than usual, since it is looked at again and again."""
        ours = self.canary.spread
        theirs = self.current.spread
        return Spread.of_sum([ours, theirs]).around(self.ratio, 99) if ours and theirs and self.ratio else None

    @property
    def verdict(self) -> CanaryVerdict:
        return canary_verdict(self.interval)
