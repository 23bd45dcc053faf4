"""Sends a batch to the target, as a drafted round or as the start of a run, and records what comes of it."""

import asyncio
from collections.abc import Mapping
from contextlib import closing
from typing import NamedTuple

from draftlane.engine.run import RunFollower
from draftlane.engine.scheduler import Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace, describe_round
from draftlane.protocol import Timing
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.target import STEP_TIMEOUT, StepSender
from draftlane.speculation.drafted_pass import DraftedPass
from draftlane.speculation.plan import Batch, RoundReport
from draftlane.speculation.speculator import Speculator
from draftlane.tasks import beside


class _Step(NamedTuple):
    drafted: DraftedPass
    send: StepSender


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
        self._is_in_round = False
        self._unsettled: tuple[DraftedPass, Timing] | None = None

    @property
    def is_running_ahead(self) -> bool:
        return self._run is not None

    @property
    def has_unrecorded_passes(self) -> bool:
        """Whether the target has been sent work that the trace has yet to show."""
        return self._is_in_round or self.is_running_ahead

    async def send(self, batch: Batch, woken: asyncio.Event) -> None:
        """Starts a run with the batch, or makes a round of it.

        Further rounds follow at once for as long as the same lanes are drafted for, and nothing sets `woken`.
        """
        scheduler = self._scheduler
        passes = self._passes_ahead()
        may_run = passes > 0 and scheduler.is_complete(batch)
        drafted = self._speculator.prepare_pass(batch, scheduler.prompt_tokens_left(batch), may_run=may_run)
        if not drafted:
            self._run = RunFollower(self._target, scheduler, woken.set, STEP_TIMEOUT)
            await self._run.start(batch, passes)
            return
        step: _Step | None = self._prepare(drafted)
        self._is_in_round = True
        try:
            while step:
                step = await self._make_round(step, woken)
        finally:
            self._is_in_round = False
            self._settle()

    def _prepare(self, drafted: DraftedPass) -> _Step:
        windows = self._scheduler.in_flight.prepare(drafted.batch)
        demand = self._scheduler.demand(drafted.batch)
        return _Step(drafted, self._target.client.prepare_step(self._target.info.numerics_id, windows, demand))

    async def _make_round(self, step: _Step, woken: asyncio.Event) -> _Step | None:
        """Makes a pass and the holds after it. Returns the next Step, if that was prepared meanwhile and still stands.

        All that can wait is done while a service works: see "The critical path" in docs/pricing-internals.md.
        """
        speculator = self._speculator
        scheduler = self._scheduler
        drafted = step.drafted
        batch = drafted.batch
        following = None

        def during_pass() -> None:
            self._settle()
            speculator.during_pass(drafted, is_steady=scheduler.is_steady(batch))

        def during_holds() -> None:
            nonlocal following
            speculator.learn_from_pass(drafted, scheduler.commit(batch, verdicts, timing))
            if scheduler.is_steady(batch) and (next_batch := scheduler.schedule()):
                following = self._prepare(speculator.prepare_round(next_batch))

        with closing(drafted):
            speculator.before_pass(drafted)
            scheduler.in_flight.note_sent(batch)
            verdicts, timing = await beside(step.send(STEP_TIMEOUT), during_pass)
            early_holds = None if woken.is_set() else speculator.early_holds(drafted, verdicts)
            if early_holds:
                speculator.take_chains(drafted, await beside(early_holds.send(), during_holds))
            else:
                await speculator.after_pass(drafted, await scheduler.update(batch, verdicts, timing), scheduler)
        self._unsettled = drafted, timing
        return None if woken.is_set() else following

    def _settle(self) -> None:
        """Does the accounts of the last round, if they are not done."""
        if self._unsettled:
            drafted, timing = self._unsettled
            self._unsettled = None
            report = self._speculator.settle(drafted, timing)
            self._record(report, lanes=len(drafted.batch.rows), tokens=drafted.outputs.num_emitted, ended=drafted.ended)

    async def follow_run(self, woken: asyncio.Event) -> None:
        """Sends lane changes to the target, then waits for its next pass or for a new request."""
        run = self._run
        assert run
        if self._speculator.collects_any(self._scheduler.running):
            await run.steer(0, takes_lanes=False)
        else:
            await run.steer(self._passes_ahead())
        if not run.has_reply:
            await woken.wait()
        while run.has_reply:
            seen, outputs = await run.take()
            if seen.rows:
                report = self._speculator.after_run_pass(outputs, seen, self._scheduler)
                self._record(
                    report,
                    lanes=len(outputs.chosen),
                    tokens=outputs.num_emitted,
                    ended=asyncio.get_running_loop().time(),
                )
        if run.is_over:
            self.end_run()

    def end_run(self) -> None:
        if self._run:
            self._run.close()
            self._run = None

    def _passes_ahead(self) -> int:
        return 0 if self._target.state.draining else self._speculator.passes_ahead(self._scheduler.running)

    def _record(self, report: RoundReport, *, lanes: int, tokens: int, ended: float) -> None:
        self._totals[self._target.model].add_round(report.seen, report.saving)
        if self._trace:
            self._trace(describe_round(report, lanes=lanes, tokens=tokens, ended=ended))
