"""Finds each peer's best setting in each cell, from short trials."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from benchmarks.compare.engine import Engine, Job, Prompt, Setting
from benchmarks.compare.runs import FIRST_TOKEN, Runs

_TRIAL_SHARE = 4  # a trial's replies are this many times shorter
_LEAST_PROMPTS = 2  # in a trial of a depth
_HOPELESS = 0.6  # a setting this slow beside its engine's best is stopped
_BEHIND = 0.8  # and one this slow in two trials running is not tried again
_FIRST_DEPTH = 3


class Choice(NamedTuple):
    setting: Setting
    rate: float  # an estimate for a whole run; 0 if it failed
    row_seconds: float = 0  # of a prompt


@dataclass(frozen=True)
class Tuner:
    runs: Runs
    workloads: Mapping[str, Sequence[Prompt]]
    long_prompt: Prompt
    streams: Sequence[int]
    tokens: int
    best: dict[tuple[int, str], dict[str, Choice]] = field(default_factory=dict)  # by cell, and then by engine

    async def tune(self, engine: Engine) -> None:
        """An engine that drafts comes after its plain twin, whose settings it takes."""
        widths = sorted(each for each in self.streams if each <= (engine.max_streams or each))
        if engine.depths:
            for workload in self.workloads:
                await self._tune_depths(engine, widths, workload)
        else:
            for setting in engine.settings:  # outermost, since each takes a new load
                await self._try_setting(engine, widths, setting)

    def leading_rate(self, streams: int, workload: str) -> float:
        return max((choice.rate for choice in self.best.get((streams, workload), {}).values()), default=0)

    async def _try_setting(self, engine: Engine, widths: Sequence[int], setting: Setting) -> None:
        """Tries a setting without drafts. The words then make no difference, so one workload's trial serves all."""
        job = Job([self.long_prompt], 1, 1, 0.0)
        rate = await self.runs.time(engine, setting, FIRST_TOKEN, job, None)
        was_behind = self._offer(engine, (1, FIRST_TOKEN), Choice(setting, rate)) < _BEHIND
        row_seconds = 1 / rate / len(self.long_prompt.tokens) if rate else 0
        first = next(iter(self.workloads))
        for streams in widths:
            job = self._trial(first, streams, streams)
            rate = 0.0
            if leader := self.best.get((streams, first), {}).get(engine.name):
                job = replace(job, limit=self._trial_seconds(job, first, leader) / _HOPELESS)
            if row_seconds:
                rate = await self.runs.time(engine, setting, first, job, None)
            shares = [
                self._offer(engine, (streams, name), self._estimate(setting, job, rate, row_seconds, name))
                for name in self.workloads
            ]
            if row_seconds and was_behind and max(shares) < _BEHIND:
                return
            was_behind = max(shares) < _BEHIND

    async def _tune_depths(self, engine: Engine, widths: Sequence[int], workload: str) -> None:
        """Goes shallower while that is faster, or else deeper. Drafting gains less as runs widen, so each climb
        starts where the last one ended, and there are none after it has fallen behind."""
        at = engine.depths.index(_FIRST_DEPTH)
        for streams in widths:
            if not (plain := self.best.get((streams, workload), {}).get(replace(engine, mode="plain").name)):
                return
            job = self._trial(workload, streams, max(streams, _LEAST_PROMPTS))
            settings = [{**plain.setting, **engine.settings[0], "depth": depth} for depth in engine.depths]
            rate = await self.runs.time(engine, settings[at], workload, job, None)
            for step in (-1, 1):
                while 0 <= at + step < len(settings):
                    if (its_rate := await self.runs.time(engine, settings[at + step], workload, job, None)) <= rate:
                        break
                    rate = its_rate
                    at = at + step
            choice = self._estimate(settings[at], job, rate, plain.row_seconds, workload)
            self._offer(engine, (streams, workload), choice)
            if choice.rate < _BEHIND * self.leading_rate(streams, workload):
                return

    def _trial(self, workload: str, streams: int, count: int) -> Job:
        """A job for a trial. It has the shortest prompts, since reading them is no part of what is tried."""
        prompts = sorted(self.workloads[workload], key=lambda prompt: len(prompt.tokens))
        chosen = [prompts[index % len(prompts)] for index in range(count)]
        return Job(chosen, streams, max(2, self.tokens // _TRIAL_SHARE), 0.0)

    def _estimate(self, setting: Setting, job: Job, rate: float, row_seconds: float, workload: str) -> Choice:
        """Takes the trial's prompts out of its time, and puts the workload's in."""
        if not rate:
            return Choice(setting, 0)
        decoding = max(1 / rate - row_seconds * _length(job.prompts) / job.tokens, 0.1 / rate)
        reading = row_seconds * _length(self.workloads[workload]) / self.tokens
        return Choice(setting, 1 / (decoding + reading), row_seconds)

    def _trial_seconds(self, job: Job, workload: str, choice: Choice) -> float:
        """The reverse of `_estimate`."""
        if not choice.rate:
            return 0
        decoding = 1 / choice.rate - choice.row_seconds * _length(self.workloads[workload]) / self.tokens
        return len(job.prompts) * (decoding * job.tokens + choice.row_seconds * _length(job.prompts))

    def _offer(self, engine: Engine, cell: tuple[int, str], choice: Choice) -> float:
        """Returns its share of the engine's best rate in that cell."""
        choices = self.best.setdefault(cell, {})
        choices[engine.name] = best = max(choices.get(engine.name, choice), choice, key=lambda each: each.rate)
        return choice.rate / best.rate if best.rate else 0


def _length(prompts: Sequence[Prompt]) -> float:
    return statistics.mean(len(prompt.tokens) for prompt in prompts)
