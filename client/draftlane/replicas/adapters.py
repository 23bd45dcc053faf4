"""Sends one target the adapters of its lanes, outside the rounds. Only those lanes wait."""

import asyncio
from collections import OrderedDict
from functools import partial

from draftlane.errors import InvalidRequestError
from draftlane.lanes.adapter import Adapter
from draftlane.lanes.lane import Lane
from draftlane.replicas.uploads import Delivery, Uploader
from draftlane.rpc.target import TargetClient

_MOST_CALLS = 2  # each holds one of the target's threads, and it takes one upload at a time
_MOST_REMEMBERED = 4096


class AdapterRelay:
    def __init__(self, client: TargetClient, uploader: Uploader) -> None:
        self._client = client
        self._uploader = uploader
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        self._sent: OrderedDict[str, None] = OrderedDict()  # the digests that the target is believed to have
        self._waiting: dict[str, list[Lane]] = {}  # by the digest that is on its way

    def lacks_adapter_of(self, lane: Lane) -> bool:
        return bool(lane.adapter) and lane.adapter_digest not in self._sent

    def supply(self, lane: Lane) -> None:
        """Pauses the lane until the target has its adapter, if it needs one."""
        lane.awaits_adapter = self.lacks_adapter_of(lane)
        if not (lane.adapter and lane.awaits_adapter):
            return
        digest = lane.adapter_digest
        if digest not in self._waiting:
            self._waiting[digest] = []
            self._uploader.send_later(partial(self._put_if_wanted, lane.adapter), partial(self._end_waits, digest))
        self._waiting[digest].append(lane)

    def supply_again(self, lane: Lane) -> None:
        """Is `supply`, after the target has said that it lacks the adapter."""
        self._sent.pop(lane.adapter_digest, None)
        self.supply(lane)

    def note_restart(self) -> None:
        self._sent.clear()

    async def put(self, adapter: Adapter, *, only_check: bool = False) -> None:
        """Raises InvalidRequestError if the target cannot serve the adapter."""
        try:
            await self._client.put_adapter(adapter.digest, adapter.config, adapter.pieces(), only_check=only_check)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"cannot serve adapter {adapter.name}: {error}") from None
        if not only_check:
            self._sent[adapter.digest] = None
            if len(self._sent) > _MOST_REMEMBERED:
                self._sent.popitem(last=False)

    async def _put_if_wanted(self, adapter: Adapter) -> None:
        async with self._calls:
            if not all(lane.done for lane in self._waiting[adapter.digest]):
                await self.put(adapter)

    def _end_waits(self, digest: str, delivery: Delivery) -> None:
        for lane in self._waiting.pop(digest):
            lane.end_wait_for_adapter(delivery.refusal)
