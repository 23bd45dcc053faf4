"""Priced drafting against plain and against the best fixed depth, over a grid of simulated settings."""

import statistics
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import typer

from draftlane import Policy
from draftlane.bench.direct import DirectDriver
from draftlane.bench.run import Load
from draftlane.engine.router import EngineOptions
from draftlane_testing.clock import simulate
from draftlane_testing.model import workload
from draftlane_testing.world import MACHINES, Machine, World

GRID = list(product(MACHINES, (0.0, 0.3, 0.6, 0.8, 0.95), (0, 5, 50), (1, 4, 8, 16, 64)))
_LEAST_TOKENS = 4096
_REPLY_TOKENS = 512

_workload = cache(workload)


@dataclass(frozen=True)
class Ratios:
    to_plain: float
    to_best_fixed: float
    best_depth: int  # 0 is plain


def rate(world: World, policy: Policy, streams: int, tokens: int = _LEAST_TOKENS) -> float:
    """Tokens a second as the load test counts them, from a cold start, over replies of 512 tokens."""

    async def run() -> float:
        load = Load(_workload(), 0.0, _REPLY_TOKENS, streams=streams)
        driver = DirectDriver(load, world.transport(), EngineOptions(policy=policy))
        async with driver.connected("target", "drafter"):
            await driver.block(0, max(_REPLY_TOKENS, tokens // streams))
        waits_ms = 0 if driver.run.totals["passes_run_ahead"] else world.round_trip_ms
        work = driver.run.turns[0].timed_at((world.machine.pass_ms(streams) + waits_ms) / streams)
        return 1000 * work.tokens / work.ms

    return simulate(run())


def compare(machine: str, acceptance: float, round_trip_ms: float, streams: int) -> Ratios:
    """`machine` is a name in MACHINES, or a calibration file."""
    costs = MACHINES.get(machine) or Machine.calibrated(Path(machine))

    def run(policy: Policy) -> float:
        return rate(World(costs, acceptance, round_trip_ms, runs_ahead=True), policy, streams)

    fixed: list[float] = []
    for depth in range(Policy().max_depth + 1):
        fixed.append(run(Policy("fixed", depth)))
        if depth and fixed[-1] < 0.85 * max(fixed[1:]):  # far past the best, and deeper only gets worse
            break
    priced = run(Policy())
    return Ratios(priced / fixed[0], priced / max(fixed), fixed.index(max(fixed)))


def _spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return f"least {ordered[0]:.3f}, median {statistics.median(ordered):.3f}, most {ordered[-1]:.3f}"


def main(calibration: Path | None = None) -> None:
    """With a calibration, such as the GPU kit's, its costs replace the two made-up machines."""
    grid = [(str(calibration), *rest) for name, *rest in GRID if name == "gpu"] if calibration else GRID
    print("machine  acceptance  round trip  streams  to plain  to best fixed  best depth", file=sys.stderr)
    results = []
    with ProcessPoolExecutor() as pool:
        for setting, found in zip(grid, pool.map(compare, *zip(*grid, strict=True)), strict=True):
            results.append(found)
            figures = f"{found.to_plain:9.3f} {found.to_best_fixed:14.3f} {found.best_depth:11}"
            print("{:7} {:11} {:11} {:8}".format(*setting), figures, file=sys.stderr)
    print(f"{len(results)} simulated settings. To plain: {_spread(each.to_plain for each in results)}.")
    print(f"To the best fixed depth: {_spread(each.to_best_fixed for each in results)}.")


if __name__ == "__main__":
    typer.run(main)
