"""Confidence intervals for a ratio, by Student's t on its logarithm."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Level = Literal[95, 99]

# Two-sided, by degrees of freedom. Past the table: the normal quantile, and two terms in 1 / freedom.
_QUANTILES = {
    95: (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228),
    99: (63.657, 9.925, 5.841, 4.604, 4.032, 3.707, 3.499, 3.355, 3.250, 3.169),
}
_TAILS = {95: (1.960, 2.372, 3.1), 99: (2.576, 4.917, 10.1)}


def t_quantile(level: Level, freedom: float) -> float:
    """Student's two-sided quantile. Fractional degrees of freedom are interpolated in their reciprocal."""
    table = _QUANTILES[level]
    freedom = max(1.0, freedom)
    if freedom >= len(table):
        normal, first, second = _TAILS[level]
        return normal + first / freedom + second / freedom**2
    whole = int(freedom)
    share = (freedom - whole) * (whole + 1) / freedom
    return float(table[whole - 1] ** (1 - share) * table[whole] ** share)


@dataclass(frozen=True)
class Spread:
    """The variance of a logarithm, and the degrees of freedom behind it."""

    variance: float
    freedom: float

    @classmethod
    def of_sum(cls, parts: Iterable["Spread"]) -> "Spread":
        """The spread of a sum of independent errors, by Welch and Satterthwaite."""
        parts = list(parts)
        variance = sum(each.variance for each in parts)
        doubt = sum(each.variance**2 / each.freedom for each in parts)
        return cls(variance, variance**2 / doubt if doubt else math.inf)

    @classmethod
    def of_clusters(cls, errors: Sequence[float], sizes: Sequence[float]) -> "Spread | None":
        """The spread of a ratio of two sums, from what each independent cluster adds to its error.

        Returns None for fewer than about two clusters. A large cluster pulls the ratio towards itself and so hides its
        own error, which dividing by 1 - share undoes.
        """
        total = sum(sizes)
        shares = [size / total for size in sizes] if total else [1.0]
        freedom = 1 / sum(share**2 for share in shares) - 1
        if freedom < 0.75:
            return None
        return cls(sum(error**2 / (1 - share) for error, share in zip(errors, shares, strict=True)), freedom)

    def around(self, ratio: float, level: Level = 95) -> list[float]:
        factor = math.exp(min(50.0, t_quantile(level, self.freedom) * math.sqrt(self.variance)))
        return [ratio / factor, ratio * factor]


def ratio_interval(ratios: Sequence[float]) -> list[float] | None:
    """The 95% interval of the geometric mean of independent ratios, or None if there are fewer than two."""
    if len(ratios) < 2:
        return None
    spread = Spread(statistics.variance(map(math.log, ratios)) / len(ratios), len(ratios) - 1)
    return spread.around(statistics.geometric_mean(ratios))
