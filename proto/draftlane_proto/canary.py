"""The rule that judges a canary. It needs only the standard library, so the Kubernetes scripts can share it."""

from collections.abc import Sequence
from typing import Literal

CanaryVerdict = Literal["better", "worse", "undecided"]

_LEAST_GAIN = 1.01  # two drafters that get no holds differ a little, and very steadily


def canary_verdict(interval: Sequence[float] | None) -> CanaryVerdict:
    """Judges the confidence interval of the canary's speed over the current drafter's."""
    if not interval:
        return "undecided"
    low, high = interval
    if low > _LEAST_GAIN:
        return "better"
    return "worse" if high < 1 / _LEAST_GAIN else "undecided"
