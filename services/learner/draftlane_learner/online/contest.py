"""Decides between two versions, from lanes that a fair coin has shared out between them.

It bets on each lane that the challenger will do better than lanes have so far, and that the holder will do worse. If
the challenger is no better, every bet is fair or losing, whatever the traffic. By Ville's inequality, the winnings then
ever reach 1 / chance with at most that chance, however often they are looked at.
"""

import math
import statistics

FALSE_PROMOTION_CHANCE = 0.05  # for one scope, over all its trials

_STAKES = 0.1, 0.3, 0.6, 0.9  # shares of the winnings. The best is not known, so each gets an equal part
_UNBET_LANES = 4  # which only show what is usual
_MEMORY_LANES = 200
_FULL_LEAD = 2.5  # standard deviations, beyond which a lane wins or loses no more
_LEAST_DEVIATION = 0.01
_HANDICAP = 0.01  # of plain decoding's time, since two versions that get no holds differ a little, and very steadily


def chance_for_trial(number: int) -> float:
    """The chance of a false promotion that a scope's trial may take. Over all its trials, they sum to the whole."""
    return FALSE_PROMOTION_CHANCE / (number * (number + 1))


class Contest:
    def __init__(self, *, forgives: bool = False) -> None:
        """One that `forgives` forgets the challenger's losses, so that it soon sees a change. That voids the bound."""
        self.num_lanes = 0
        self._least_winnings = 1.0 if forgives else 0.0
        self._for_challenger = [1.0] * len(_STAKES)
        self._for_holder = [1.0] * len(_STAKES)
        self._mean = 0.0
        self._variance = 0.0
        self._mean_tokens = 0.0

    @property
    def odds_for_challenger(self) -> float:
        return statistics.fmean(self._for_challenger)

    @property
    def odds_for_holder(self) -> float:
        return statistics.fmean(self._for_holder)

    def add(self, *, is_challenger: bool, time_saved: float, tokens: int) -> None:
        """`time_saved` is a share of plain decoding's. A reply's length is the same on both sides, so it may weigh."""
        if is_challenger:
            time_saved -= _HANDICAP
        surprise = time_saved - self._mean
        weight = min(1.0, tokens / self._mean_tokens) if self._mean_tokens else 1.0
        if self.num_lanes >= _UNBET_LANES:
            lead = weight * surprise / (_FULL_LEAD * max(_LEAST_DEVIATION, math.sqrt(self._variance)))
            lead = max(-1.0, min(1.0, lead if is_challenger else -lead))
            self._for_challenger = [
                max(self._least_winnings, winnings * (1 + stake * lead))
                for winnings, stake in zip(self._for_challenger, _STAKES, strict=True)
            ]
            self._for_holder = [
                winnings * (1 - stake * lead) for winnings, stake in zip(self._for_holder, _STAKES, strict=True)
            ]
        self.num_lanes += 1
        share = 1 / min(self.num_lanes, _MEMORY_LANES)
        self._mean += share * surprise
        self._variance += share * (weight**2 * surprise * (time_saved - self._mean) - self._variance)
        self._mean_tokens += share * (tokens - self._mean_tokens)
