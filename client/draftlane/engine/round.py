"""One round, in the eight steps of docs/pricing.md, or one pass of a run."""

import asyncio
import time
from collections.abc import Callable, Mapping

from draftlane.engine.in_flight import Batch, Outputs
from draftlane.engine.run import Run
from draftlane.engine.scheduler import Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace, describe_round
from draftlane.lanes.lane import Lane
from draftlane.pricing.audit import Saving
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.target import STEP_TIMEOUT
from draftlane.speculation.plan import Observation, Plan
from draftlane.speculation.speculator import Speculator
from draftlane.speculation.tapping import FeatureRequests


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
        self.last_plan = Plan()
        self._run: Run | None = None

    @property
    def is_running_ahead(self) -> bool:
        return self._run is not None

    async def send(self, batch: Batch, wake: Callable[[], None]) -> None:
        """Makes a round of it, or starts a run, whose replies then call `wake`. A run makes no features."""
        prompts = {
            lane: lane.num_uncached(self._scheduler.running[lane]) for lane in batch.rows.keys() - batch.decoding
        }
        self._speculator.send_grammars(prompts)
        asked = self._speculator.ask_for_features(batch.rows, prompts)
        if not asked.prefilling and (passes := self._passes_ahead()) and self._scheduler.is_complete(batch):
            self._run = Run(self._target, self._scheduler, wake, STEP_TIMEOUT)
            await self._run.start(batch, passes)
        else:
            await self._round(batch, asked)

    async def follow_run(self, woken: asyncio.Event) -> None:
        """Says what there is to say, and waits for a reply or for news."""
        run = self._run
        assert run
        await run.steer(self._passes_ahead())
        if not run.has_reply:
            await woken.wait()
        while run.has_reply:
            seen, outputs = await run.take()
            if seen.rows:
                with (pricing := _Stopwatch()):
                    await self._speculator.observe_run(self._going_on(outputs), outputs.chosen, seen)
                self._record(seen, None, len(outputs.chosen), outputs, pass_ms=None, pricing_ms=pricing.ms)
        if run.is_over:
            self.end_run()

    def end_run(self) -> None:
        if self._run:
            self._run.close()
            self._run = None

    def _passes_ahead(self) -> int:
        return 0 if self._target.client.draining else self._speculator.passes_ahead(self._scheduler.running)

    async def _round(self, batch: Batch, asked: FeatureRequests) -> None:
        target = self._target
        scheduler = self._scheduler
        speculator = self._speculator
        clock = asyncio.get_running_loop().time
        mandatory_rows = sum(batch.rows.values())
        started = clock()
        pricing = _Stopwatch()

        with pricing:
            drafts = speculator.grant(batch.decoding, mandatory_rows, asked)  # 1
        with speculator.drafting_ahead(drafts):
            windows = scheduler.in_flight.prepare(batch, drafts.granted, asked.taps)
            verdicts, step = await target.client.step(target.info.numerics_id, windows, STEP_TIMEOUT)  # 2
            outputs = await scheduler.update(batch, verdicts, step)
            with pricing:
                speculator.learn(outputs.chosen)
            overlapped = await speculator.collect_ahead(drafts, outputs.chosen)
        speculator.take_features(drafts, outputs.features)

        going_on = self._going_on(outputs)
        with pricing:
            next_rows = scheduler.next_mandatory_rows()
            plan = speculator.plan(going_on, next_rows)  # 3 to 6
        self.last_plan = plan if plan.lanes or not going_on else self.last_plan
        holds = await speculator.hold(plan)  # 7
        seen = Observation(
            decoding_lanes=len(batch.decoding),
            prompt_rows=mandatory_rows - len(batch.decoding) + asked.recomputed_rows,
            drafted=drafts.num_rows,
            accepted=sum(map(len, outputs.chosen.values())) - len(outputs.chosen),
            step=step,
            plan=plan,
            holds=holds,
            wall_ms=(clock() - started) * 1000,
            overlapped=overlapped,
        )
        with pricing:
            saving = speculator.observe(drafts, outputs.chosen, seen)  # 8

        if next_rows > len(scheduler.running) and (hold := seen.hold):
            for lane in going_on:
                lane.output.hidden_hold_ms += hold.total_ms / len(going_on)
        self._record(seen, saving, len(batch.rows), outputs, pass_ms=drafts.pass_ms, pricing_ms=pricing.ms)

    def _going_on(self, outputs: Outputs) -> list[Lane]:
        """The lanes that may draft next."""
        running = self._scheduler.running
        return [lane for lane in outputs.chosen if lane.request.draft and not lane.done and lane in running]

    def _record(
        self,
        seen: Observation,
        saving: Saving | None,
        lanes: int,
        outputs: Outputs,
        *,
        pass_ms: float | None,
        pricing_ms: float,
    ) -> None:
        self._totals[self._target.model].add_round(seen, saving)
        if self._trace:
            counts = {"lanes": lanes, "tokens": outputs.num_emitted}
            ended = asyncio.get_running_loop().time()
            self._trace(describe_round(seen, saving, **counts, ended=ended, pass_ms=pass_ms, pricing_ms=pricing_ms))


class _Stopwatch:
    """Adds up the time spent inside it."""

    ms = 0.0
    _started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.ms += (time.perf_counter() - self._started) * 1000
