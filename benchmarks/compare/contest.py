"""Finds each engine's best settings, then has the engines take turns in every cell."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from benchmarks.compare.engine import Engine, EngineError, Job, Prompt, Setting

TEMPERATURES = 0.0, 1.0
FIRST_TOKEN = "first token"  # the workload of one long prompt
_LEAST_PROMPTS = 2  # in a run
_FIRST_TOKEN_REPEATS = 3
_TRIAL_SHARE = 4  # a trial's replies are this many times shorter
_HOPELESS = 0.6  # a setting this slow beside the best is stopped, and after two widths in a row, not tried again
_FIRST_DEPTH = 3

Record = dict[str, Any]


@dataclass(frozen=True)
class Contest:
    engines: Sequence[Engine]
    workloads: Mapping[str, Sequence[Prompt]]
    long_prompt: Prompt
    streams: Sequence[int]
    tokens: int
    records: list[Record]  # of every run so far, by this process or an interrupted one
    on_record: Callable[[Record], None]

    async def hold(self, rounds: int) -> None:
        """Each round takes new prompts where there are enough, and each cell reverses the order of the engines."""
        best = {engine.name: await self._tune(engine) for engine in self.engines}
        cells = list(product(self.streams, self.workloads, TEMPERATURES))
        for number in range(rounds):
            for index, (streams, workload, temperature) in enumerate(cells):
                count = max(streams, _LEAST_PROMPTS)
                job = Job(self._prompts(workload, number * count, count), streams, self.tokens, temperature)
                for engine in self.engines[:: -1 if (number + index) % 2 else 1]:
                    if (setting := best[engine.name].get((streams, workload))) is not None:
                        await self._run(engine, setting, workload, job, number)
        for number in range(rounds * _FIRST_TOKEN_REPEATS):
            for engine in self.engines[:: -1 if number % 2 else 1]:
                if (setting := best[engine.name].get((1, FIRST_TOKEN))) is not None:
                    await self._run(engine, setting, FIRST_TOKEN, Job([self.long_prompt], 1, 1, 0.0), number)

    def _prompts(self, workload: str, first: int, count: int) -> list[Prompt]:
        prompts = self.workloads[workload]
        return [prompts[index % len(prompts)] for index in range(first, first + count)]

    async def _tune(self, engine: Engine) -> dict[tuple[int, str], Setting]:
        """A setting for each width, and then a depth for each workload."""
        best: dict[tuple[int, str], Setting] = {}
        settings, hopeless, first = list(engine.settings), list[Setting](), next(iter(self.workloads))
        if not engine.depths:  # no engine drafts before its first token
            rates = await self._try(engine, settings, FIRST_TOKEN, Job([self.long_prompt], 1, 1, 0.0))
            best[1, FIRST_TOKEN] = settings[rates.index(max(rates))]
        depths = dict.fromkeys(self.workloads, _FIRST_DEPTH)  # each climb starts where the last width's ended

        def at_depth(setting: Setting, workload: str) -> Setting:
            return {**setting, "depth": depths[workload]} if engine.depths else setting

        for streams in (each for each in self.streams if each <= (engine.max_streams or each)):
            job = Job(self._prompts(first, 0, streams), streams, max(2, self.tokens // _TRIAL_SHARE), 0.0)
            rates = await self._try(engine, [at_depth(each, first) for each in settings], first, job)
            chosen = settings[rates.index(max(rates))]
            slow = [setting for setting, rate in zip(settings, rates, strict=True) if rate < _HOPELESS * max(rates)]
            settings, hopeless = [each for each in settings if not (each in slow and each in hopeless)], slow
            for workload in self.workloads:
                trial = replace(job, prompts=self._prompts(workload, 0, max(streams, _LEAST_PROMPTS)))
                best[streams, workload] = await self._climb(engine, at_depth(chosen, workload), workload, trial)
                depths[workload] = best[streams, workload].get("depth", _FIRST_DEPTH)
        return best

    async def _try(self, engine: Engine, settings: Sequence[Setting], workload: str, job: Job) -> list[float]:
        if len(settings) == 1:
            return [1.0]
        rates: list[float] = []
        for setting in settings:
            limit = len(job.prompts) * job.tokens / max(rates) / _HOPELESS if any(rates) else 0
            rates.append(await self._run(engine, setting, workload, replace(job, limit=limit), None))
        return rates

    async def _climb(self, engine: Engine, setting: Setting, workload: str, job: Job) -> Setting:
        """Goes shallower while that is faster, or else deeper: a wider run seldom wants more depth."""
        if not engine.depths:
            return setting
        at, rate = engine.depths.index(setting["depth"]), await self._run(engine, setting, workload, job, None)
        for step in (-1, 1):
            while 0 <= at + step < len(engine.depths):
                neighbour = {**setting, "depth": engine.depths[at + step]}
                if (its_rate := await self._run(engine, neighbour, workload, job, None)) <= rate:
                    break
                setting, rate, at = neighbour, its_rate, at + step
        return setting

    async def _run(self, engine: Engine, setting: Setting, workload: str, job: Job, number: int | None) -> float:
        """Returns tokens a second, or 0 for a failure. A trial has no round number."""
        key: Record = {"engine": engine.name, "setting": setting, "round": number, "workload": workload}
        key |= {
            "streams": job.streams,
            "temperature": job.temperature,
            "prompts": [_hash(p.tokens) for p in job.prompts],
        }
        record = next((each for each in self.records if key.items() <= each.items()), None)
        if not record:
            record = {**key, "family": engine.family, "mode": engine.mode}
            try:
                found = await engine.run(setting, job)
                record |= {"seconds": found.seconds, "tokens": found.tokens, "versions": found.versions}
                record["replies"] = list(map(_hash, found.replies))
            except EngineError as error:
                record["failure"] = str(error)
            self.records.append(record)
            self.on_record(record)
        return 0.0 if "failure" in record else float(record["tokens"] / record["seconds"])


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
