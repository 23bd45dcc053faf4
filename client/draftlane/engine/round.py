"""One round, in the eight steps of docs/pricing.md."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from draftlane.engine.scheduler import Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace, describe_round
from draftlane.errors import GenerationError
from draftlane.lanes.lane import Lane
from draftlane.log import log
from draftlane.protocol import Outcome, Timing, Verdict, Window
from draftlane.rpc.clients import STEP_TIMEOUT
from draftlane.speculation.overlap import Overlap
from draftlane.speculation.plan import Granted, Observation, Plan
from draftlane.speculation.speculator import Speculator


class RoundRunner:
    def __init__(
        self, scheduler: Scheduler, drafting: Speculator, totals: Mapping[str, Totals], trace: Trace | None
    ) -> None:
        self._target, self._scheduler, self._drafting = drafting.target, scheduler, drafting
        self._totals_by_model, self._trace = totals, trace
        self._overlap = Overlap(drafting)
        self.last_plan = Plan()

    @property
    def _totals(self) -> Totals:
        return self._totals_by_model[self._target.model]

    async def run(self, turn: Mapping[Lane, int]) -> None:
        """`turn` gives each lane's mandatory rows."""
        target, scheduler, drafting, clock = (
            self._target,
            self._scheduler,
            self._drafting,
            asyncio.get_running_loop().time,
        )
        started, pricing = clock(), _Stopwatch()
        decoding = [lane for lane in turn if lane.output_length and lane.backlog(scheduler.cursors[lane]) == 1]
        mandatory_rows = sum(turn.values())

        with pricing:
            granted = drafting.grant(decoding, mandatory_rows)  # 1
            drafted = sum([len(each.drafts) + len(each.leaves) for each in granted.values()])
            predicted_pass_ms = drafting.prices.pass_ms[mandatory_rows + drafted] if drafting.prices else None
            bet = self._overlap.choose(decoding, granted, predicted_pass_ms)
        with self._overlap.placing(bet):
            advanced, tokens, step = await self._verify(turn, granted)  # 2
            with pricing:
                for lane, chosen in advanced.items():
                    drafting.learn(lane, chosen)
            overlapped = await self._overlap.settle(bet, advanced)

        going_on = [lane for lane in advanced if lane.request.draft and not lane.done and lane in scheduler.cursors]
        with pricing:
            next_rows = scheduler.next_mandatory_rows(target.info.max_rows)
            plan = self.last_plan = drafting.plan(going_on, next_rows)  # 3 to 6
        holds = await drafting.hold(plan)  # 7
        accepted = sum(map(len, advanced.values())) - len(advanced)
        seen = Observation(
            len(decoding),
            mandatory_rows - len(decoding),
            drafted,
            accepted,
            step,
            plan,
            holds,
            (clock() - started) * 1000,
            overlapped,
        )
        with pricing:
            self._overlap.observe(bet, seen, predicted_pass_ms)
            drafting.observe(seen)  # 8

        self._totals.add_round(seen)
        if next_rows > len(scheduler.cursors) and (hold := seen.hold):
            for lane in going_on:
                lane.hidden_hold_ms += hold.total_ms / len(going_on)
        if self._trace:
            self._trace(describe_round(seen, len(turn), tokens, clock(), predicted_pass_ms, pricing.ms))

    async def _verify(
        self, turn: Mapping[Lane, int], granted: Mapping[Lane, Granted]
    ) -> tuple[dict[Lane, Sequence[int]], int, Timing]:
        """Returns the tokens that the target chose, by lane, and how many of them were emitted."""
        target = self._target
        windows = {lane: self._window(lane, rows, granted.get(lane, Granted())) for lane, rows in turn.items()}
        verdicts, step = await target.client.step(target.info.numerics_id, list(windows.values()), STEP_TIMEOUT)
        tokens = sum(map(self._commit, windows, windows.values(), verdicts))
        if any(verdict.status.outcome is Outcome.NO_ROOM for verdict in verdicts):
            await self._make_room()
        if not target.client.draining:
            self._scheduler.admit(target.info, target.client.free_pages)
        return {lane: each.tokens for lane, each in zip(windows, verdicts, strict=True) if each.tokens}, tokens, step

    def _window(self, lane: Lane, rows: int, granted: Granted) -> Window:
        entry = lane.entry(self._scheduler.cursors[lane], rows)
        return Window(
            entry, entry.end == len(lane.history), granted.drafts, lane.request.logits_digests, granted.leaves
        )

    def _commit(self, lane: Lane, window: Window, verdict: Verdict) -> int:
        """Returns how many tokens the lane emitted."""
        cursor, before = self._scheduler.cursors[lane], len(lane.history)
        cursor.record(window.entry, verdict.status)
        if verdict.status.outcome is Outcome.INVALID:
            lane.fail(GenerationError(f"the target cannot continue this request: {verdict.status.detail}"))
        elif verdict.status.outcome is Outcome.DRAINING:
            self._scheduler.unseat(lane)
        elif verdict.tokens and not lane.done:
            accepted = lane.accepted
            lane.commit(verdict, window)
            self._totals.add_window(len(window.drafts) + len(window.leaves), lane.accepted - accepted)
            cursor.held = len(lane.history) - 1
        if verdict.status.outcome is Outcome.OK:
            self._target.prefixes.note(lane, cursor)
        return len(lane.history) - before

    async def _make_room(self) -> None:
        if not any(lane.done for lane in self._scheduler.cursors):
            log.debug("lane preempted", request_id=self._scheduler.preempt().request.request_id)
            self._totals.preemptions += 1
        self._scheduler.sweep()
        await self._target.client.releases_done()


class _Stopwatch:
    """Adds up the time spent inside it."""

    ms = _started = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *error: object) -> None:
        self.ms += (time.perf_counter() - self._started) * 1000
