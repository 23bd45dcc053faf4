"""Sends whole finished replies to a drafter that learns from them. Holds have shown it only a part of each."""

import contextlib

from draftlane.errors import DraftlaneError
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.protocol import ServiceInfo
from draftlane.rpc.clients import DrafterClient
from draftlane.tasks import Interrupter, TaskSet
from draftlane_proto.messages import Hold, Outcome

_CALL_SECONDS = 10.0
_CLOSING_SECONDS = 2.0


class Backfill:
    """Sends the rest of each reply outside the rounds, and gives up on a reply if a call fails."""

    def __init__(self, client: DrafterClient, loss: Interrupter) -> None:
        self._client = client
        self._loss = loss
        self._tasks = TaskSet()

    def send(self, lane: Lane, cursor: CacheCursor, info: ServiceInfo) -> None:
        self._tasks.start(self._send(lane, cursor, info))

    async def _send(self, lane: Lane, cursor: CacheCursor, info: ServiceInfo) -> None:
        try:
            with contextlib.suppress(DraftlaneError):
                while lane.num_uncached(cursor):
                    hold = Hold(lane.entry(cursor, info.max_rows), 0)
                    async with self._loss.scope():
                        (chain,), _ = await self._client.propose(info.instance_id, [hold], _CALL_SECONDS)
                    if chain.status.outcome is not Outcome.OK:
                        return
                    cursor.acknowledge(hold.entry, chain.status)
        finally:
            self._client.release([cursor.key])

    async def close(self) -> None:
        await self._tasks.wait(_CLOSING_SECONDS)
        await self._tasks.cancel()
