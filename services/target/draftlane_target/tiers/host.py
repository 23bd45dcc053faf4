"""The tier in host memory."""

import threading
from collections import OrderedDict

from draftlane_runtime.errors import NoMemoryError
from draftlane_runtime.machine import spare_memory_bytes
from draftlane_runtime.model import Model
from draftlane_target.tiers.keys import Key, Saved

# On a GPU, the default is the lesser of these shares of the free host memory and of the device's cache.
_DEFAULT_OF_MEMORY = 0.25
_DEFAULT_OF_CACHE = 2


def host_tier_bytes(model: Model) -> int:
    is_on_host = model.backend.kind == "cpu"
    spare = spare_memory_bytes() - (model.plan.cache_bytes if is_on_host else 0)
    wanted = model.options.host_cache_bytes
    if wanted is None:
        cache_bytes = model.plan.cache_bytes * model.backend.group.size
        return 0 if is_on_host else int(min(_DEFAULT_OF_MEMORY * spare, _DEFAULT_OF_CACHE * cache_bytes))
    if wanted > max(0, spare):
        raise NoMemoryError(
            f"a host cache of {wanted / 2**30:.1f} GiB does not fit the {max(0, spare) / 2**30:.1f} GiB free: "
            "lower --host-cache-size"
        )
    return wanted


class HostTier:
    """Keeps records up to a size, and drops the least recently used. Any thread may call it."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.num_read = 0
        self.num_written = 0
        self._records: OrderedDict[Key, Saved] = OrderedDict()
        self._lock = threading.Lock()

    def __contains__(self, key: Key) -> bool:
        return key in self._records

    def put(self, key: Key, saved: Saved) -> None:
        with self._lock:
            if key in self._records or saved.record.nbytes > self.limit_bytes:
                return
            self._records[key] = saved
            self.used_bytes += saved.record.nbytes
            self.num_written += 1
            while self.used_bytes > self.limit_bytes:
                _, oldest = self._records.popitem(last=False)
                self.used_bytes -= oldest.record.nbytes

    def get(self, key: Key) -> Saved | None:
        with self._lock:
            saved = self._records.get(key)
            self.num_read += saved is not None
            return saved

    def clear(self) -> None:
        with self._lock:
            self._records.clear()
            self.used_bytes = 0

    def refresh(self, key: Key) -> None:
        """Makes any record with this key the last to be dropped."""
        with self._lock:
            if key in self._records:
                self._records.move_to_end(key)

    def demote(self, key: Key) -> None:
        """Makes any record with this key the first to be dropped."""
        with self._lock:
            if key in self._records:
                self._records.move_to_end(key, last=False)
