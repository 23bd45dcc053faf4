"""Gives calls the model one at a time.

Threading: each call runs on its own gRPC thread, and touches the model and the lanes only inside `turn`. The kernels
release the GIL, so Info and health checks are answered while a pass runs.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_POLL_SECONDS = 0.2


class AbandonedError(Exception):
    """The call's deadline passed, or its caller left, before its turn came."""


@dataclass
class LockTiming:
    queue_ms: float
    compute_ms: float = 0.0  # set when the turn ends


class ModelLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy_since: float | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the present turn has lasted."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    @contextmanager
    def turn(self, still_wanted: Callable[[], bool]) -> Iterator[LockTiming]:
        arrived = time.monotonic()
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if not still_wanted():
                raise AbandonedError
        try:
            if not still_wanted():
                raise AbandonedError
            started = self._busy_since = time.monotonic()
            timing = LockTiming((started - arrived) * 1000)
            yield timing
            timing.compute_ms = (time.monotonic() - started) * 1000
        finally:
            self._busy_since = None
            self._lock.release()
