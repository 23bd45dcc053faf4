"""One round, in the eight steps of docs/pricing.md."""

import asyncio
import time
from collections.abc import Mapping

from draftlane.engine.scheduler import Batch, Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace, describe_round
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import STEP_TIMEOUT
from draftlane.speculation.plan import Observation, Plan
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
        self._target, self._scheduler, self._speculator = target, scheduler, speculator
        self._totals, self._trace = totals, trace
        self.last_plan = Plan()

    async def run(self, batch: Batch) -> None:
        target, scheduler, speculator = self._target, self._scheduler, self._speculator
        clock, mandatory_rows = asyncio.get_running_loop().time, sum(batch.rows.values())
        started, pricing = clock(), _Stopwatch()

        with pricing:
            drafts = speculator.grant(batch.decoding, mandatory_rows)  # 1
        with speculator.drafting_ahead(drafts):
            windows = scheduler.prepare(batch, drafts.granted)
            verdicts, step = await target.client.step(target.info.numerics_id, windows, STEP_TIMEOUT)  # 2
            outputs = await scheduler.update(batch, verdicts, step)
            with pricing:
                speculator.learn(outputs.chosen)
            overlapped = await speculator.collect_ahead(drafts, outputs.chosen)

        going_on = [
            lane for lane in outputs.chosen if lane.request.draft and not lane.done and lane in scheduler.running
        ]
        with pricing:
            next_rows = scheduler.next_mandatory_rows()
            plan = speculator.plan(going_on, next_rows)  # 3 to 6
        self.last_plan = plan if plan.lanes or not going_on else self.last_plan
        holds = await speculator.hold(plan)  # 7
        seen = Observation(
            decoding_lanes=len(batch.decoding),
            prompt_rows=mandatory_rows - len(batch.decoding),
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

        self._totals[target.model].add_round(seen, saving)
        if next_rows > len(scheduler.running) and (hold := seen.hold):
            for lane in going_on:
                lane.output.hidden_hold_ms += hold.total_ms / len(going_on)
        if self._trace:
            counts = {"lanes": len(batch.rows), "tokens": outputs.num_emitted}
            self._trace(
                describe_round(seen, saving, **counts, ended=clock(), pass_ms=drafts.pass_ms, pricing_ms=pricing.ms)
            )


class _Stopwatch:
    """Adds up the time spent inside it."""

    ms = _started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.ms += (time.perf_counter() - self._started) * 1000
