"""Relays heads' fusions to one target, and records which it holds. The services never call each other."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from functools import partial

from draftlane.log import log
from draftlane.replicas.uploads import Delivery, Tries, Uploader
from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.target import TargetClient
from draftlane.tasks import cancel
from draftlane_proto.fusion import Fusion

# An upload's deadline allows this long, plus the time that its bytes take at this rate.
_LEAST_SECONDS = 30.0
_LEAST_BYTES_A_SECOND = 2**22


class FusionRelay:
    def __init__(self, target: TargetClient, uploader: Uploader) -> None:
        self._target = target
        self._uploader = uploader
        self._held: set[str] = set()  # digests
        self._uploads: dict[DrafterClient, asyncio.Task[Delivery]] = {}  # by the head that each comes from
        self._tries: defaultdict[DrafterClient, Tries] = defaultdict(Tries)

    def has(self, fusion: Fusion) -> bool:
        return fusion.digest in self._held

    def note_held(self, digests: Iterable[str]) -> None:
        """Records fusions that the target says it has, perhaps from another coordinator."""
        self._held.update(digests)

    def note_lack(self, digest: str) -> None:
        self._held.discard(digest)

    def note_restart(self) -> None:
        self._held.clear()
        self._tries.clear()

    def send(self, fusion: Fusion, source: DrafterClient) -> asyncio.Task[Delivery] | None:
        """Starts an upload, unless the target has the fusion, it is on its way, or the last try was too recent.

        Returns the upload from this source that is in progress, if there is one.
        """
        if self.has(fusion):
            return None
        is_on_its_way = any(upload.get_name() == fusion.digest for upload in self._uploads.values())
        if not is_on_its_way and self._tries[source].take(asyncio.get_running_loop().time()):
            upload = self._uploader.send_later(partial(self._put, fusion, source), partial(self._end, fusion, source))
            upload.set_name(fusion.digest)
            self._uploads[source] = upload
        return self._uploads.get(source)

    async def put_raw(self, fusion: Fusion) -> None:
        """Gives the target a raw fusion, which has no weights, unless it has that."""
        if not self.has(fusion):
            await self._target.put_fusion(fusion, _no_weights(), _LEAST_SECONDS)
            self._held.add(fusion.digest)

    async def forget(self, source: DrafterClient) -> None:
        """Ends any upload from a head whose client is about to be closed."""
        self._tries.pop(source, None)
        await cancel(self._uploads.pop(source, None))

    async def _put(self, fusion: Fusion, source: DrafterClient) -> None:
        timeout = _LEAST_SECONDS + fusion.weight_bytes / _LEAST_BYTES_A_SECOND
        async with aclosing(source.fusion_weights(timeout)) as weights:
            await self._target.put_fusion(fusion, weights, timeout)

    def _end(self, fusion: Fusion, source: DrafterClient, delivery: Delivery) -> None:
        self._uploads.pop(source, None)
        if delivery.has_arrived:
            self._held.add(fusion.digest)
            log.info("fusion sent", to=self._target.address, digest=fusion.digest, bytes=fusion.weight_bytes)
        elif delivery.error:
            log.warning("the head gets no features until its fusion can be sent", cause=str(delivery.error))


async def _no_weights() -> AsyncIterator[bytes]:
    yield b""
