"""Relays a learner's versions to one head, and records which it holds. The services never call each other."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import aclosing, suppress
from functools import partial

from draftlane.errors import DraftlaneError
from draftlane.log import log
from draftlane.replicas.uploads import Delivery, Tries, Uploader
from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.learner import LearnerClient

_UPLOAD_SECONDS = 300.0


class VersionRelay:
    def __init__(self, head: DrafterClient, uploader: Uploader) -> None:
        self.held: frozenset[str] = frozenset()  # digests
        self._head = head
        self._uploader = uploader
        self._uploading: set[str] = set()
        self._tries: defaultdict[str, Tries] = defaultdict(Tries)

    def note_held(self, digests: Iterable[str]) -> None:
        """Records all the versions that the head says it has, perhaps from another coordinator."""
        self.held = frozenset(digests)

    def supply(self, digest: str, source: LearnerClient) -> bool:
        """Returns whether the head has the version. If not, it starts an upload, unless the last was too recent."""
        if not digest or digest in self.held:
            return True
        if digest not in self._uploading and self._tries[digest].take(asyncio.get_running_loop().time()):
            self._uploading.add(digest)
            self._uploader.send_later(partial(self._put, digest, source), partial(self._end, digest))
        return False

    async def keep_only(self, kept: Collection[str], *, among: frozenset[str]) -> None:
        """Has the head drop those `among` its versions that are not `kept`. If that fails, a later call does it."""
        for digest in self._tries.keys() - kept:
            del self._tries[digest]
        if unwanted := among.difference(kept):
            self.held -= unwanted
            with suppress(DraftlaneError):
                await self._head.drop_versions(unwanted)

    async def _put(self, digest: str, source: LearnerClient) -> None:
        async with aclosing(source.version_weights(digest, _UPLOAD_SECONDS)) as weights:
            await self._head.put_version(digest, weights, _UPLOAD_SECONDS)

    def _end(self, digest: str, delivery: Delivery) -> None:
        self._uploading.discard(digest)
        if delivery.has_arrived:
            self.held |= {digest}
            log.info("version sent", to=self._head.address, digest=digest)
        elif delivery.error:
            log.warning("a version drafts nothing until it can be sent", digest=digest, cause=str(delivery.error))
