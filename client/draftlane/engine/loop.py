"""Keeps one target replica busy, and deals with losing it. One task does this, and it alone drives the scheduler."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping

from draftlane.engine.round import RoundRunner
from draftlane.engine.scheduler import Scheduler
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace
from draftlane.errors import DraftlaneError, GenerationError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.lanes.lane import Lane
from draftlane.log import log
from draftlane.replicas.health import HealthMonitor
from draftlane.rpc.clients import CallFailedError
from draftlane.speculation.speculator import Speculator
from draftlane.tasks import RETRY_SECONDS, cancel

_MAX_FAILED_PASSES = 2

Move = Callable[[Lane, "EngineLoop"], bool]
"""Offers a lane of this loop to the other replicas, and says whether it has gone."""


class EngineLoop:
    def __init__(
        self, drafting: Speculator, totals: Mapping[str, Totals], *, patience: float, move: Move, trace: Trace | None
    ) -> None:
        self.target, self.drafting = drafting.target, drafting
        self.scheduler = Scheduler(self.target)
        self.rounds = RoundRunner(self.scheduler, drafting, totals, trace)
        self.fault: DraftlaneError | None = None
        self.listed = True  # in DNS
        self._patience, self._move = patience, move
        self._stuck_since: dict[Lane, float] = {}
        self._woken = asyncio.Event()
        self._health = HealthMonitor(self.target)
        self._task = asyncio.create_task(self._run())

    @property
    def refusal(self) -> str | None:
        """Why it takes no new lane, if it does not."""
        if self.fault:
            return str(self.fault)
        if self.target.client.draining or not self.listed:
            state = "is draining" if self.target.client.draining else "has left DNS"
            return f"the target at {self.target.client.address} {state}"
        return None

    def add(self, lane: Lane) -> None:
        self.scheduler.add(lane)
        lane.wake = self._woken.set
        self._woken.set()

    async def close(self) -> None:
        await cancel(self._task)
        await self._health.close()
        for lane in self.scheduler.lanes:
            lane.fail(ServiceUnavailableError("the coordinator was closed"))
        self._sweep()
        await self.target.client.close()

    def _sweep(self) -> None:
        self.scheduler.sweep()
        self.drafting.keep_only(self.scheduler.cursors)

    async def _run(self) -> None:
        while True:
            self._sweep()
            try:
                await self._advance()
            except Exception as error:  # a bug, ours or a trace callback's, must end streams and not leave them hanging
                log.error("round failed", error=repr(error), request_ids=_request_ids(self.scheduler.lanes))
                for lane in self.scheduler.lanes:
                    lane.fail(error)
                await asyncio.sleep(RETRY_SECONDS)

    async def _advance(self) -> None:
        self._woken.clear()
        self._arrange()
        turn = self.scheduler.next_turn(self.target.info.max_rows)
        try:
            if not turn and any(not lane.paused for lane in self.scheduler.lanes):
                await self._await_room()
                return
            async with self._health.watching():
                if turn:
                    await self.rounds.run(turn)
                else:
                    await self._woken.wait()
            if not self.target.client.draining:
                self._stuck_since.clear()
        except DraftlaneError as error:
            if turn and isinstance(error, CallFailedError):
                self._strike(turn, error)
            else:
                await self._recover(turn, error)

    def _arrange(self) -> None:
        """Seats the lanes that fit, and offers elsewhere those that would be better off there."""
        if self.target.client.draining:
            self._move_away(self.scheduler.cursors)
            self._wait_or_fail(self._move_away(self.scheduler.waiting), str(self.refusal))
        else:
            self.scheduler.admit(self.target.info, self.target.client.free_pages)
            if self.scheduler.waiting:
                self._move_away([self.scheduler.waiting[-1]])

    async def _await_room(self) -> None:
        """No lane can run: the pages are still being released, other coordinators hold them, or it is draining."""
        await self.target.client.releases_done(timeout=1)
        await self._refresh()
        self._arrange()
        if all(lane.paused for lane in self.scheduler.cursors):
            await asyncio.sleep(RETRY_SECONDS)

    async def _refresh(self) -> None:
        await self.target.refresh()
        if self.fault:
            log.info("target is back", address=self.target.client.address, numerics_id=self.target.info.numerics_id)
        self.fault = None
        for lane in self._move_away(lane for lane in self.scheduler.lanes if not self.target.can_continue(lane)):
            cause = f"the target at {self.target.client.address} came back with another numerics id or smaller limits"
            lane.fail(IncompatibleServiceError(cause))

    async def _recover(self, turn: Collection[Lane], error: DraftlaneError) -> None:
        """Moves lanes to other replicas, and waits with the rest for this one, each for as long as patience allows."""
        log.warning("target lost", cause=str(error), request_ids=_request_ids(self.scheduler.lanes))
        instance_id, suspects = self.target.info.instance_id, list(turn)
        self.fault = error
        while True:
            try:
                await self._refresh()
            except DraftlaneError as latest:
                self.fault = error = latest
            if self.fault or self.target.info.instance_id != instance_id:
                self._strike(suspects, error)  # one of them may have brought it down
                suspects = []
            self._wait_or_fail(
                self._move_away(self.scheduler.lanes) if self.fault else self.scheduler.lanes, str(error)
            )
            self._sweep()
            await asyncio.sleep(RETRY_SECONDS)
            if not self.fault:
                return

    def _move_away(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Returns the lanes that no other replica took."""
        moved = {lane: self._move(lane, self) for lane in list(lanes) if not lane.done}
        self.scheduler.remove([lane for lane, gone in moved.items() if gone])
        self.drafting.keep_only(self.scheduler.cursors)
        return [lane for lane, gone in moved.items() if not gone]

    def _wait_or_fail(self, lanes: Iterable[Lane], cause: str) -> None:
        now = asyncio.get_running_loop().time()
        self._stuck_since = {lane: self._stuck_since.get(lane, now) for lane in lanes}
        for lane, since in self._stuck_since.items():
            if now - since > self._patience:
                lane.fail(ServiceUnavailableError(cause))

    @staticmethod
    def _strike(lanes: Collection[Lane], error: DraftlaneError) -> None:
        for lane in lanes:
            lane.failed_passes += 1
            if lane.failed_passes >= _MAX_FAILED_PASSES:
                lane.fail(GenerationError(f"this request was in {_MAX_FAILED_PASSES} failed passes in a row: {error}"))


def _request_ids(lanes: Iterable[Lane]) -> list[str]:
    return sorted({lane.request.request_id for lane in lanes if lane.request.request_id})
