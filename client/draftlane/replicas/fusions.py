"""Relays heads' fusions to one target, in the background. The services never call each other."""

import asyncio
from contextlib import aclosing

from draftlane.errors import DraftlaneError
from draftlane.log import log
from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.target import TargetClient
from draftlane.tasks import Interrupter, cancel
from draftlane_proto.fusion import Fusion

_LEAST_SECONDS = 30.0  # of an upload's deadline
_LEAST_BYTES_A_SECOND = 2**22  # that an upload must manage
_MAX_PAUSE = 60.0


class FusionRelay:
    def __init__(self, target: TargetClient, loss: Interrupter) -> None:
        self._target = target
        self._loss = loss
        self._held: set[str] = set()
        self._uploads: dict[DrafterClient, asyncio.Task[None]] = {}  # by where each comes from
        self._pauses: dict[DrafterClient, tuple[float, float]] = {}  # the last one, and when it ends

    def has(self, fusion: Fusion) -> bool:
        return fusion.digest in self._held

    def note_lack(self, digest: str) -> None:
        self._held.discard(digest)
        self._target.fusion_digests.discard(digest)

    def note_restart(self) -> None:
        self._held = set()
        self._pauses = {}

    def send(self, fusion: Fusion, source: DrafterClient) -> asyncio.Task[None] | None:
        """Unless the target has it. Pauses grow, so that heads which do not all fit cannot keep the link busy."""
        if self.has(fusion) or fusion.digest in self._target.fusion_digests:
            self._held.add(fusion.digest)
            return None
        now = asyncio.get_running_loop().time()
        (pause, ends_at) = self._pauses.get(source, (0.0, 0.0))
        if now >= ends_at and all(task.get_name() != fusion.digest for task in self._uploads.values()):
            self._pauses[source] = (pause := min(_MAX_PAUSE, 2 * pause + 0.25)), now + pause
            self._uploads[source] = asyncio.create_task(self._upload(fusion, source), name=fusion.digest)
        return self._uploads.get(source)

    async def forget(self, source: DrafterClient) -> None:
        """Before it is closed."""
        self._pauses.pop(source, None)
        await cancel(self._uploads.pop(source, None))

    async def close(self) -> None:
        await cancel(*self._uploads.values())

    async def _upload(self, fusion: Fusion, source: DrafterClient) -> None:
        timeout = _LEAST_SECONDS + fusion.weight_bytes / _LEAST_BYTES_A_SECOND
        try:
            async with self._loss.scope(), aclosing(source.fusion_weights(timeout)) as weights:
                await self._target.put_fusion(fusion, weights, timeout)
            self._held.add(fusion.digest)
            log.info("fusion sent", to=self._target.address, digest=fusion.digest, bytes=fusion.weight_bytes)
        except DraftlaneError as error:
            log.warning("the head gets no features until its fusion can be sent", cause=str(error))
        finally:
            self._uploads.pop(source, None)
