"""Keeps one target replica busy, and deals with losing it. One task does this, and it alone drives the scheduler."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping

from draftlane.engine.round import RoundRunner
from draftlane.engine.scheduler import Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace
from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.lanes.lane import Lane
from draftlane.log import log
from draftlane.replicas.health import HealthMonitor
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import CallFailedError, NeverSentError
from draftlane.speculation.speculator import Speculator
from draftlane.tasks import POLL_SECONDS, RETRY_SECONDS, cancel

Move = Callable[[Lane, "EngineLoop"], bool]
"""Offers a lane of this loop to the other replicas, and says whether it has gone."""


class EngineLoop:
    def __init__(
        self,
        target: TargetReplica,
        speculator: Speculator,
        totals: Mapping[str, Totals],
        *,
        patience: float,
        move: Move,
        trace: Trace | None,
    ) -> None:
        self.target = target
        self.speculator = speculator
        self.scheduler = Scheduler(target, totals)
        self.rounds = RoundRunner(target, self.scheduler, speculator, totals=totals, trace=trace)
        self.fault: DraftlaneError | None = None
        self.listed = True  # DNS still gives its address
        self._patience = patience
        self._move = move
        self._stuck_since: dict[Lane, float] = {}
        self._woken = asyncio.Event()
        self._health = HealthMonitor(self.target, self.scheduler.demand)
        self._task = asyncio.create_task(self._run())

    @property
    def refusal(self) -> str | None:
        """Why the target takes no new lane, or None if it does take them."""
        if self.fault:
            return str(self.fault)
        if self.target.state.draining or not self.listed:
            state = "is draining" if self.target.state.draining else "has left DNS"
            return f"the target at {self.target.address} {state}"
        if self.target.is_behind:
            return f"the target at {self.target.address} has older weights than another replica"
        return None

    def add(self, lane: Lane) -> None:
        self.target.adapters.supply(lane)
        self.scheduler.add(lane)
        lane.wake = self._woken.set
        self._woken.set()

    async def close(self) -> None:
        await cancel(self._task)
        self._abandon_calls()
        await self._health.close()
        for lane in self.scheduler.lanes:
            lane.fail(ServiceUnavailableError("the coordinator was closed"))
        self._drop_finished()
        await self.target.close(self.scheduler.demand())

    def _drop_finished(self) -> None:
        self.scheduler.remove_finished()
        self.speculator.keep_only(self.scheduler.running)

    async def _run(self) -> None:
        while True:
            self._drop_finished()
            try:
                await self._advance()
            except Exception as error:  # a bug, ours or a trace callback's, must end streams and not leave them hanging
                log.error("round failed", error=repr(error), request_ids=_request_ids(self.scheduler.lanes))
                self._abandon_calls()
                for lane in self.scheduler.lanes:
                    lane.fail(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _advance(self) -> None:
        """Does one piece of work, and deals with any failure of the target during it."""
        self._woken.clear()
        try:
            async with self._health.watching():
                is_stuck = not await self._work()
            if is_stuck:
                await self._await_room()
                return
            if not self.target.state.draining:
                self._stuck_since.clear()
        except DraftlaneError as error:
            sent = self._abandon_calls()
            if sent and isinstance(error, CallFailedError):
                _suspect(sent, error)
            else:
                await self._recover({} if isinstance(error, NeverSentError) else sent, error)

    async def _work(self) -> bool:
        """Makes a round, follows a run, or waits for a lane. Returns False if there are lanes, and none can run."""
        await self._arrange()
        if self.rounds.is_running_ahead:
            await self.rounds.follow_run(self._woken)
        elif batch := self.scheduler.schedule(self.speculator.resting):
            await self.rounds.send(batch, self._woken)
        elif self.speculator.resting:
            await self.speculator.end_rest()
        elif any(not (lane.paused or lane.done) for lane in self.scheduler.lanes):
            return False
        else:
            await self._await_work()
        return True

    def _abandon_calls(self) -> dict[Lane, int]:
        self.rounds.end_run()
        self.speculator.abandon_holds()
        return self.scheduler.in_flight.forget()

    async def _arrange(self) -> None:
        """Admits the lanes that fit, and offers elsewhere those that would be better off there."""
        if self.target.state.draining:
            self._move_away(self.scheduler.running)
            self._wait_or_fail(self._move_away(self.scheduler.waiting), str(self.refusal))
        else:
            await self.scheduler.admit(may_preempt=not self.rounds.is_running_ahead)
            if self.scheduler.waiting:
                self._move_away([self.scheduler.waiting[-1]])

    async def _await_work(self) -> None:
        """Sleeps until a lane wakes the loop.

        While paused lanes hold pages it also wakes every second, in case another coordinator wants those.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS if self.scheduler.running else None):
                await self._woken.wait()

    async def _await_room(self) -> None:
        """Waits while no lane can run, because pages are still being released, other coordinators hold them, or the
        target is draining.
        """
        await self.target.client.releases_done(timeout=1)
        await self._refresh()
        async with self._health.watching():
            await self._arrange()
        if all(lane.paused for lane in self.scheduler.running):
            await asyncio.sleep(RETRY_SECONDS)

    async def _refresh(self) -> None:
        await self.target.refresh(self.scheduler.demand())
        if self.fault:
            log.info("target is back", address=self.target.address, numerics_id=self.target.info.numerics_id)
        self.fault = None
        self.target.loss.reset()
        for lane in self._move_away(lane for lane in self.scheduler.lanes if not self.target.can_continue(lane)):
            cause = f"the target at {self.target.address} came back with another numerics id or smaller limits"
            lane.fail(IncompatibleServiceError(cause))

    async def _recover(self, sent: Mapping[Lane, int], error: DraftlaneError) -> None:
        """Moves lanes to other replicas, and waits with the rest for this one, each for as long as patience allows."""
        log.warning("target lost", cause=str(error), request_ids=_request_ids(self.scheduler.lanes))
        instance_id = self.target.info.instance_id
        self.fault = error
        self.target.loss.interrupt(ServiceUnavailableError(str(error)))
        while True:
            try:
                await self._refresh()
            except DraftlaneError as latest:
                self.fault = latest
                error = latest
            if self.fault or self.target.info.instance_id != instance_id:
                _suspect(sent, error)  # one of them may have brought the target down
                sent = {}
            staying = self._move_away(self.scheduler.lanes) if self.fault else self.scheduler.lanes
            self._wait_or_fail(staying, str(error))
            self._drop_finished()
            await asyncio.sleep(RETRY_SECONDS)
            if not self.fault:
                return

    def _move_away(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Offers the lanes to the other replicas, and returns those that none took."""
        moved = {lane: self._move(lane, self) for lane in list(lanes) if not lane.done}
        self.scheduler.remove([lane for lane, gone in moved.items() if gone])
        self.speculator.keep_only(self.scheduler.running)
        return [lane for lane, gone in moved.items() if not gone]

    def _wait_or_fail(self, lanes: Iterable[Lane], cause: str) -> None:
        """Fails each of the lanes that has been stuck for longer than patience allows."""
        now = asyncio.get_running_loop().time()
        self._stuck_since = {lane: self._stuck_since.get(lane, now) for lane in lanes}
        for lane, since in self._stuck_since.items():
            if now - since > self._patience:
                lane.fail(ServiceUnavailableError(cause))


def _suspect(sent: Mapping[Lane, int], error: DraftlaneError) -> None:
    for lane, num_tokens in sent.items():
        lane.suspect(num_tokens, error)


def _request_ids(lanes: Iterable[Lane]) -> list[str]:
    return sorted({lane.request.request_id for lane in lanes if lane.request.request_id})
