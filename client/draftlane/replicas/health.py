"""Notices that a target is gone while there is nothing to send it, or while a call to it hangs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from draftlane.errors import DraftlaneError, ServiceUnavailableError
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import NeverSentError
from draftlane.tasks import POLL_SECONDS, Interrupter, cancel
from draftlane_proto.messages import Demand


class HealthMonitor:
    def __init__(self, target: TargetReplica, demand: Callable[[], Demand]) -> None:
        """Each check also renews the coordinator's `demand`, which the target would otherwise let lapse."""
        self._demand = demand
        self._target = target
        self._watched: Interrupter | None = None
        self._task = asyncio.create_task(self._poll())

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Breaks into the block with the cause, if the target stops answering, stalls or is replaced."""
        self._watched = Interrupter()
        try:
            async with self._watched.scope():
                yield
        finally:
            self._watched = None

    async def close(self) -> None:
        await cancel(self._task)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if not self._watched:
                continue
            info_before = self._target.info
            try:
                await self._target.check(self._demand())
            except DraftlaneError as error:
                has_recovered = self._target.info is not info_before
                if self._watched and not has_recovered:
                    # This call may never have been sent, but the one that hangs was.
                    is_unsent = isinstance(error, NeverSentError)
                    self._watched.interrupt(ServiceUnavailableError(str(error)) if is_unsent else error)
