"""Decides whether the drafter is to work during a pass, which endings of the windows it guesses at, and how deep."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from draftlane.pricing.acceptance import Tally
from draftlane.pricing.constants import (
    GUESS_AFTER_A_REJECTION,
    GUESS_AFTER_ALL_ACCEPTED,
    GUESS_PRIOR_TRIALS,
    GUESSES_A_LANE,
)
from draftlane.pricing.prices import Prices

Candidate = tuple[float, int, int]
"""One guess: the chance that it is right, its lane, and how many drafts it takes to be accepted."""


class GuessChances:
    def __init__(self) -> None:
        self._tallies = [[Tally() for _ in priors] for priors in (GUESS_AFTER_A_REJECTION, GUESS_AFTER_ALL_ACCEPTED)]

    def by_rank(self, *, all_accepted: bool) -> list[float]:
        chances = []
        wrong = 1.0
        priors = GUESS_AFTER_ALL_ACCEPTED if all_accepted else GUESS_AFTER_A_REJECTION
        for tally, prior in zip(self._tallies[all_accepted], priors, strict=True):
            chances.append(wrong * tally.estimate(prior, GUESS_PRIOR_TRIALS))
            wrong -= chances[-1]
        return list(accumulate(chances, min))  # a guess is never had without those before it

    def learn(self, asked: int, right: int | None, *, all_accepted: bool) -> None:
        for rank, tally in enumerate(self._tallies[all_accepted][: asked if right is None else right + 1]):
            tally.add(rank == right, 1, 0.995)

    def fade(self, keep: float) -> None:
        for tallies in self._tallies:
            for tally in tallies:
                tally.add(0, 0, keep)


def rank_candidates(windows: Sequence[Sequence[float]], guesses: GuessChances) -> list[Candidate]:
    """Lists the possible guesses, likeliest first. `windows` has the chances of each lane's drafts."""
    rejected = guesses.by_rank(all_accepted=False)
    survived = guesses.by_rank(all_accepted=True)
    candidates = []
    for lane, chances in enumerate(windows):
        reach = [1.0, *chances]
        for accepted, further in enumerate(chances):
            candidates += [((reach[accepted] - further) * chance, lane, accepted) for chance in rejected]
        candidates += [(reach[-1] * chance, lane, len(chances)) for chance in survived]
    return sorted(candidates, reverse=True)


@dataclass(frozen=True, slots=True)
class OverlapInputs:
    """Describes a round, for pricing a long series of rounds that are like it."""

    prices: Prices
    lanes: int  # whose drafters can overlap
    decoding_lanes: int
    acceptance: float
    max_depth: int
    catch_up_ms: float
    exposed_ms: Callable[[int, int], float]  # by guesses and depth: what overlap adds to this round

    def rate(self, ready: float, held: float, depth: int, other_ms: float) -> float:
        """Tokens a millisecond, when so many lanes have a chain ready, and so many more get one from a hold."""
        prices = self.prices
        chains = ready + held
        rows = self.decoding_lanes + round(chains * depth)
        if rows > prices.row_limit:
            return 0.0
        drafts = sum(self.acceptance**step for step in range(1, depth + 1))
        other_ms += prices.overhead_ms + self.catch_up_ms * chains / self.lanes
        return (self.decoding_lanes + chains * drafts) / (prices.pass_ms[rows] + other_ms)

    def hold_ms(self, lanes: float, depth: int) -> float:
        return self.prices.hold_ms[min(math.ceil(lanes), len(self.prices.hold_ms) - 1)][depth]

    @property
    def depths(self) -> range:
        return range(1, self.max_depth + 1)


def rate_to_beat(inputs: OverlapInputs, margin: float) -> float | None:
    """The rate that overlap must beat, which is the sequential loop's plus the margin.

    Returns None if even one sure guess for each lane would not beat it.
    """
    held = [
        inputs.rate(0, lanes, depth, inputs.hold_ms(lanes, depth))
        for lanes in {math.ceil(inputs.lanes / part) for part in (1, 2, 4)}
        for depth in inputs.depths
    ]
    rate = max(inputs.decoding_lanes / inputs.prices.plain_ms(inputs.decoding_lanes), *held) * (1 + margin)
    sure = (inputs.rate(inputs.lanes, 0, depth, inputs.exposed_ms(inputs.lanes, depth)) for depth in inputs.depths)
    return rate if max(sure) > rate else None


def best_overlap(inputs: OverlapInputs, candidates: Sequence[Candidate], to_beat: float) -> tuple[int, int]:
    """How many of the candidates to take, and the depth of their chains. Both are 0 if overlap does not pay.

    A lane whose guesses are all wrong either waits for a hold, or goes without drafts for a round, in which it is
    drafted for while the others verify theirs.
    """
    best = (0, 0)
    lanes = inputs.lanes
    hits = list(accumulate(chance for chance, _, _ in candidates))
    for count in sorted({min(len(candidates), lanes * each) for each in GUESSES_A_LANE}):
        ready = min(lanes, hits[count - 1])
        for depth in inputs.depths:
            exposed_ms = inputs.exposed_ms(count, depth)
            hold_ms = (1 - (ready / lanes) ** lanes) * inputs.hold_ms(lanes - ready, depth)
            holding = inputs.rate(ready, lanes - ready, depth, exposed_ms + hold_ms)
            rate = max(holding, inputs.rate(ready, 0, depth, exposed_ms))
            if rate > to_beat:
                to_beat = rate
                best = (count, depth)
    return best
