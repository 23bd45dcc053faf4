"""How often the load test's intervals and verdicts are wrong, on a fake clock where the true ratio is known."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import typer

from draftlane.bench.alternation import Stopping, estimate, in_slices, until_known
from draftlane.bench.run import ArmRecord, Exchange, Load
from draftlane.bench.verdict import Gate
from draftlane.bench.workloads import Workload
from draftlane_testing.clock import simulate

_TOKENS = 128
_DEPTH = 2
_ACCEPTANCES = 0.45, 0.6, 0.75, 0.9  # a prompt has one of these


@dataclass(frozen=True)
class Scenario:
    ratio: float  # the truth
    streams: int
    plain_ms: float  # a round
    drafts: bool = True  # or else the arm differs from plain only in its time


SCENARIOS = [
    Scenario(0.94, 16, 300, drafts=False),
    Scenario(1.00, 16, 300, drafts=False),
    Scenario(0.94, 8, 160),
    Scenario(1.00, 8, 160),
    Scenario(0.94, 16, 40),
    Scenario(1.00, 16, 40),
    Scenario(1.30, 4, 110),
    Scenario(2.00, 1, 100),
]


class Machine:
    """A noisy machine.

    It drifts by a fifth over a minute or so, runs at half speed for about a second in every twenty, and jitters.
    """

    def __init__(self, generator: random.Random) -> None:
        self._random = generator
        self._drift = generator.gauss(0, 0.2)
        self._is_slow = False
        self._changes_in = generator.expovariate(1 / 19)

    def seconds_for(self, ms: float) -> float:
        work = ms / 1000 * math.exp(self._drift + self._random.gauss(0, 0.03))
        seconds = 0.0
        while (needed := work * (1 + self._is_slow)) > self._changes_in:
            work -= self._changes_in / (1 + self._is_slow)
            seconds += self._changes_in
            self._is_slow = not self._is_slow
            self._changes_in = self._random.expovariate(1 if self._is_slow else 1 / 19)
        self._changes_in -= needed
        seconds += needed
        keep = math.exp(-seconds / 60)
        self._drift = keep * self._drift + self._random.gauss(0, 0.2 * math.sqrt(1 - keep**2))
        return seconds


def _tokens_a_round() -> float:
    """A drafted lane's tokens a round, over all prompts.

    The last round of a reply is cut short, so this is worked out backwards.
    """
    all_rounds = 0.0
    for acceptance in _ACCEPTANCES:
        chances = [acceptance**hits * (1 - acceptance * (hits < _DEPTH)) for hits in range(_DEPTH + 1)]
        rounds = [0.0] * (_DEPTH + 1)
        for _ in range(_TOKENS):
            rounds.append(1 + sum(chance * rounds[-1 - hits] for hits, chance in enumerate(chances)))
        all_rounds += rounds[-1]
    return _TOKENS * len(_ACCEPTANCES) / all_rounds


class _Arm:
    """Stands in for a DirectDriver and all behind it."""

    def __init__(self, load: Load, machine: Machine, generator: random.Random, round_ms: float, depth: int) -> None:
        self.load = load
        self.run = ArmRecord(load)
        self._machine = machine
        self._random = generator
        self._round_ms = round_ms
        self._depth = depth
        self._lanes = [self._new_lane() for _ in range(load.streams)]

    @asynccontextmanager
    async def resident(self) -> AsyncIterator[None]:
        yield

    async def slice(self, tokens: float) -> None:
        self.run.start_turn()
        totals = self.run.totals
        seconds = 0.0
        while totals["tokens"] < tokens:
            seconds += self._machine.seconds_for(self._round_ms)
            made = sum(map(self._advance, range(lanes := self.load.streams)))
            totals.update(rounds=1, tokens=made, accepted=made - lanes, drafted=lanes * self._depth)
        totals["ms"] += 1000 * seconds
        await asyncio.sleep(seconds)
        self.run.end_turn()

    def _new_lane(self) -> tuple[Exchange, float]:
        self.run.exchanges.append(exchange := Exchange(0, 0.0, tokens=[0], rounds=1))
        return exchange, self._random.choice(_ACCEPTANCES)

    def _advance(self, index: int) -> int:
        (exchange, acceptance) = self._lanes[index]
        count = 1
        while count <= min(self._depth, _TOKENS - len(exchange.tokens)) and self._random.random() < acceptance:
            count += 1
        exchange.tokens += [0] * count
        exchange.rounds += 1
        exchange.drafted += self._depth
        if len(exchange.tokens) > _TOKENS:
            exchange.is_finished = True
            self._lanes[index] = self._new_lane()
        return count


async def _cell(scenario: Scenario, seed: int, tokens_a_round: float) -> dict[str, bool]:
    generator = random.Random(seed)
    load = Load(Workload("", []), 0.0, _TOKENS, streams=scenario.streams)
    machine = Machine(generator)
    round_ms = scenario.plain_ms * tokens_a_round / scenario.ratio
    plain = _Arm(load, machine, generator, scenario.plain_ms, 0)
    tested = _Arm(load, machine, generator, round_ms, _DEPTH * scenario.drafts)
    arms: Any = [plain, tested]
    stopping = Stopping(max_seconds=180, gate=Gate())
    await until_known(in_slices(arms, generator), "slices", stopping, plain=plain.run, tested=[tested.run])
    found = estimate(tested.run, plain.run, "slices")
    interval = found.interval()
    return {
        "covers": bool(interval and interval[0] <= scenario.ratio <= interval[1]),
        "stopped early": asyncio.get_running_loop().time() < stopping.max_seconds,
        Gate().verdict(found.ratio, interval): True,
    }


def shares(scenario: Scenario, seeds: int) -> dict[str, float]:
    """The shares of the runs whose interval covers the truth, that stopped early, and that got each verdict."""
    counts = Counter[str]()
    tokens_a_round = _tokens_a_round() if scenario.drafts else 1.0
    for seed in range(seeds):
        counts.update(name for name, is_so in simulate(_cell(scenario, seed, tokens_a_round)).items() if is_so)
    return {name: counts[name] / seeds for name in ("covers", "stopped early", "pass", "fail", "inconclusive")}


def main(seeds: int = 400) -> None:
    print("truth  streams  round, ms  drafts  covers  stopped early    pass    fail  inconclusive")
    for each in SCENARIOS:
        found = "".join(f"{share:{max(6, len(name)) + 2}.1%}" for name, share in shares(each, seeds).items())
        print(f"{each.ratio:5.2f} {each.streams:8} {each.plain_ms:10g} {'yes' if each.drafts else 'no':>7}{found}")


if __name__ == "__main__":
    typer.run(main)
