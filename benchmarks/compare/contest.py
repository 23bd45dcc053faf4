"""The engines of one class take turns in every cell, each at its best setting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from benchmarks.compare.engine import Engine, Job, Prompt, Setting
from benchmarks.compare.runs import FIRST_TOKEN, Runs
from benchmarks.compare.tuning import Tuner

_SOLO_REPEATS = 2  # one stream's runs are short, and vary most with the prompt

Entrant = tuple[Engine, Setting]


@dataclass(frozen=True, kw_only=True)
class Contest:
    ours: Sequence[Engine]
    peers: Sequence[Engine]
    workloads: Mapping[str, Sequence[Prompt]]
    long_prompt: Prompt
    streams: Sequence[int]
    temperatures: Sequence[float]
    tokens: int
    least_share: float  # of the best peer's speed in the trials, for a peer to be timed
    runs: Runs

    async def hold(self, rounds: int) -> None:
        tuner = Tuner(self.runs, self.workloads, self.long_prompt, self.streams, self.tokens)
        first_token = Job([self.long_prompt], 1, 1, 0.0)
        for engine in self.peers:
            await tuner.tune(engine)
        for streams, workload, temperature in product(self.streams, self.workloads, self.temperatures):
            count = rounds * (_SOLO_REPEATS if streams == 1 else 1)
            jobs = [
                Job(self._prompts(workload, n * streams, streams), streams, self.tokens, temperature)
                for n in range(count)
            ]
            await self._alternate(self._contenders(tuner, streams, workload), workload, jobs)
        await self._alternate(
            self._contenders(tuner, 1, FIRST_TOKEN), FIRST_TOKEN, [first_token] * rounds * _SOLO_REPEATS
        )
        for engine in (each for each in (*self.ours, *self.peers) if each.divergence):
            chosen = [cell[engine.name].setting for cell in tuner.best.values() if engine.name in cell]
            for setting in chosen or engine.settings:
                await self.runs.score(engine, setting, first_token)

    def _contenders(self, tuner: Tuner, streams: int, workload: str) -> list[Entrant]:
        choices = tuner.best.get((streams, workload), {})
        least = self.least_share * tuner.leading_rate(streams, workload)
        found = [(peer, choices[peer.name]) for peer in self.peers if peer.name in choices]
        return [(peer, choice.setting) for peer, choice in found if choice.rate and choice.rate >= least]

    async def _alternate(self, peers: list[Entrant], workload: str, jobs: Sequence[Job]) -> None:
        """The order is reversed each round. Unless all peers are wanted, only the first round's fastest goes on."""
        seconds = dict.fromkeys((peer.name for peer, _ in peers), 0.0)
        for number, job in enumerate(jobs):
            entrants = [*((engine, engine.settings[0]) for engine in self.ours), *peers]
            for engine, setting in entrants[:: -1 if number % 2 else 1]:
                rate = await self.runs.time(engine, setting, workload, job, number)
                seconds[engine.name] = seconds.get(engine.name, 0) + (1 / rate if rate else float("inf"))
            if self.least_share and number + 1 == (_SOLO_REPEATS if job.streams == 1 else 1):
                peers = sorted(peers, key=lambda entrant: seconds[entrant[0].name])[:1]

    def _prompts(self, workload: str, first: int, count: int) -> list[Prompt]:
        prompts = self.workloads[workload]
        return [prompts[index % len(prompts)] for index in range(first, first + count)]
