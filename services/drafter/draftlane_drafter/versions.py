"""The versions of a head that a learner has made, and that coordinators have brought."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import safetensors.torch
import torch
from safetensors import SafetensorError

from draftlane_host.service import NotNowError
from draftlane_host.uploads import UploadTable
from draftlane_proto.errors import InvalidRequestError
from draftlane_runtime.errors import ModelError
from draftlane_runtime.heads.runner import RecordedHead
from draftlane_runtime.loading.head_assembly import Head, load_version

_IDLE_SECONDS = 30.0  # after this long, an unused version gives way to another
_MOST_GROWTH = 4  # over the head's own files, which may be quantized where a version is not


class Versions:
    def __init__(self, head: Head, clock: Callable[[], float]) -> None:
        self._head = head
        self._loaded = UploadTable[str, RecordedHead](clock)

    @property
    def digests(self) -> list[str]:
        return list(self._loaded.by_last_use())

    def use(self, digest: str) -> RecordedHead | None:
        return self._loaded.use(digest) if digest else self._head.runner.own

    def put(self, digest: str, pieces: Iterable[bytes], turn: Callable[[], AbstractContextManager[object]]) -> None:
        """Receives a version while holds go on, and then loads it in the model's `turn`."""
        if self.use(digest):
            return
        self._choose_to_drop()
        content = bytearray()
        for piece in pieces:
            content += piece
            if len(content) > _MOST_GROWTH * self._head.stored.size_bytes:
                raise InvalidRequestError("the version is far larger than its head")
        if hashlib.sha256(content).hexdigest() != digest:
            raise InvalidRequestError("the version is cut short, or does not match its digest")
        try:
            tensors = safetensors.torch.load(bytes(content))
            with turn():
                if not self.use(digest):
                    self.drop(self._choose_to_drop())
                    self.add(digest, load_version(self._head, tensors))
        except (SafetensorError, ModelError) as error:
            raise InvalidRequestError(f"the version does not suit this head: {error}") from error
        except torch.OutOfMemoryError as error:
            raise NotNowError("its device has no room for a version: lower its --kv-cache-fraction") from error

    def add(self, digest: str, version: RecordedHead) -> None:
        self._loaded.add(digest, version)

    def drop(self, digests: Iterable[str]) -> None:
        for digest in set(digests).intersection(self.digests):
            self._loaded.remove(digest)

    def _choose_to_drop(self) -> list[str]:
        """Returns what must go in order to make room for one more, or raises if that is in use."""
        most = self._head.options.max_versions
        if len(self.digests) < most:
            return []
        if not (idle := list(self._loaded.by_last_use(_IDLE_SECONDS))):
            raise NotNowError(f"all of its {most} versions are in use: see the drafter's --max-versions")
        return idle[:1]
