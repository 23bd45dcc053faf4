"""Simulates a scope's trials on the learner's own rule, and counts the promotions.

Lanes differ far more than versions do: in length, in how well they can be drafted, and in a load that drifts.
"""

import math
import random
from dataclasses import dataclass

import typer

from draftlane_learner.online.scope import MOST_TRIAL_LANES, Record, Scope
from draftlane_proto.scopes import LaneResult

_USUAL_SPEED_UP = 1.4
_LANE_SPREAD = 0.2  # of the logarithm of a lane's speed-up, like the next
_DRIFT_SPREAD = 0.15
_DRIFT_LANES = 300
_MEDIAN_TOKENS = 120


@dataclass
class Traffic:
    draws: random.Random
    drift: float = 0.0

    def lane(self, holder: str, challenger: str, gain: float) -> LaneResult:
        """A lane of the trial, in which the challenger is `gain` times as fast."""
        draws = self.draws
        keep = 1 - 1 / _DRIFT_LANES
        self.drift = keep * self.drift + draws.gauss(0, _DRIFT_SPREAD * math.sqrt(1 - keep**2))
        tokens = 1 + int(draws.lognormvariate(math.log(_MEDIAN_TOKENS), 0.8))
        is_challenger = draws.random() < 0.5
        speed_up = (
            _USUAL_SPEED_UP * math.exp(self.drift + draws.gauss(0, _LANE_SPREAD)) * (gain if is_challenger else 1)
        )
        return LaneResult(
            scope="simulated",
            version=challenger if is_challenger else holder,
            rival=holder if is_challenger else challenger,
            tokens=tokens,
            rounds=tokens,
            hits=0,
            trials=0,
            plain_ms=tokens,
            spent_ms=tokens / speed_up,
        )


def new_scope(trials: int = 0) -> Scope:
    return Scope(Record("simulated", trials=trials), kept_versions=4, clock=lambda: 0.0)


def try_candidate(scope: Scope, traffic: Traffic, gain: float, most_lanes: int = MOST_TRIAL_LANES) -> int | None:
    """Returns how many lanes it took to promote the candidate, or None if that did not happen."""
    candidate = f"candidate {scope.record.trials}"
    holder = scope.record.version
    scope.nominate(candidate)
    for lanes in range(1, most_lanes + 1):
        if scope.observe(traffic.lane(holder, candidate, gain)):
            return lanes if scope.record.version == candidate else None
    return None


def promotes_any(seed: int, candidates: int, most_lanes: int = MOST_TRIAL_LANES) -> bool:
    """Whether a run of candidates that are exactly as good as the first head promotes one."""
    scope = new_scope()
    traffic = Traffic(random.Random(seed))
    return any(try_candidate(scope, traffic, 1.0, most_lanes) for _ in range(candidates))


def main(runs: int = 200, candidates: int = 50) -> None:
    false = sum(promotes_any(seed, candidates) for seed in range(runs))
    print(f"Simulated. Of {runs} runs of {candidates} candidates that are no better, {false} promoted one.")
    for earlier in (0, candidates):
        found = [try_candidate(new_scope(earlier), Traffic(random.Random(seed)), 1.1) for seed in range(runs)]
        lanes = sorted(filter(None, found))
        median = f", after a median of {lanes[len(lanes) // 2]} lanes" if lanes else ""
        print(f"As trial {earlier + 1}, one that is a tenth faster was promoted in {len(lanes)} of {runs}{median}.")


if __name__ == "__main__":
    typer.run(main)
