"""Sends a batch to the target, as a drafted round or as the start of a run, and records what comes of it."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import closing

from draftlane.engine.run import RunFollower
from draftlane.engine.scheduler import Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace, describe_round
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.target import STEP_TIMEOUT
from draftlane.speculation.plan import Batch, RoundReport
from draftlane.speculation.speculator import Speculator


class RoundRunner:
    def __init__(
        self,
        target: TargetReplica,
        scheduler: Scheduler,
        speculator: Speculator,
        *,
        totals: Mapping[str, Totals],
        trace: Trace | None,
    ) -> None:
        self._target = target
        self._scheduler = scheduler
        self._speculator = speculator
        self._totals = totals
        self._trace = trace
        self._run: RunFollower | None = None

    @property
    def is_running_ahead(self) -> bool:
        return self._run is not None

    async def send(self, batch: Batch, wake: Callable[[], None]) -> None:
        """Makes one round of the batch, or starts a run with it. Each reply of a run calls `wake`."""
        target = self._target
        scheduler = self._scheduler
        passes = self._passes_ahead()
        may_run = passes > 0 and scheduler.is_complete(batch)
        drafted = self._speculator.before_pass(batch, scheduler.prompt_tokens_left(batch), may_run=may_run)
        if not drafted:
            self._run = RunFollower(target, scheduler, wake, STEP_TIMEOUT)
            await self._run.start(batch, passes)
            return
        with closing(drafted):
            windows = scheduler.in_flight.prepare(batch, drafted.amend)
            demand = scheduler.demand()
            verdicts, step = await target.client.step(target.info.numerics_id, windows, STEP_TIMEOUT, demand)
            outputs = await scheduler.update(batch, verdicts, step)
            report = await self._speculator.after_pass(drafted, outputs, step, scheduler)
        self._record(report, lanes=len(batch.rows), tokens=outputs.num_emitted)

    async def follow_run(self, woken: asyncio.Event) -> None:
        """Sends lane changes to the target, then waits for its next pass or for a new request."""
        run = self._run
        assert run
        await run.steer(self._passes_ahead())
        if not run.has_reply:
            await woken.wait()
        while run.has_reply:
            seen, outputs = await run.take()
            if seen.rows:
                report = await self._speculator.after_run_pass(outputs, seen, self._scheduler)
                self._record(report, lanes=len(outputs.chosen), tokens=outputs.num_emitted)
        if run.is_over:
            self.end_run()

    def end_run(self) -> None:
        if self._run:
            self._run.close()
            self._run = None

    def _passes_ahead(self) -> int:
        return 0 if self._target.state.draining else self._speculator.passes_ahead(self._scheduler.running)

    def _record(self, report: RoundReport, *, lanes: int, tokens: int) -> None:
        self._totals[self._target.model].add_round(report.seen, report.saving)
        if self._trace:
            self._trace(describe_round(report, lanes=lanes, tokens=tokens, ended=asyncio.get_running_loop().time()))
