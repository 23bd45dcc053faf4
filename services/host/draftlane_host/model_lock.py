"""Gives calls the model one at a time.

Threading: each call runs on its own gRPC thread, and touches the model and the lanes only inside `turn`. The kernels
release the GIL, so Info and health checks are answered while a pass runs. A target that runs ahead leaves its passes
queued on the device between its turns.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.2


class AbandonedError(Exception):
    """The call's deadline passed, or its caller left, before its turn came."""


class ModelLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._busy_since: dict[int, float] = {}  # by thread

    @property
    def busy_seconds(self) -> float:
        """How long the present turn, or the longest wait for a pass, has lasted."""
        now = time.monotonic()
        return now - min(self._busy_since.copy().values(), default=now)

    def note_progress(self) -> None:
        """Says that the caller's turn, though long, has not stalled."""
        self._busy_since[threading.get_ident()] = time.monotonic()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            yield
        finally:
            del self._busy_since[threading.get_ident()]

    @contextmanager
    def turn(self, still_wanted: Callable[[], bool]) -> Iterator[None]:
        """Gives the block the model to itself."""
        self.take(still_wanted)
        try:
            yield
        finally:
            self.give_back()

    def take(self, still_wanted: Callable[[], bool], wait: Callable[[], None] | None = None) -> None:
        """Begins a turn, and then calls `wait`. Unless this raises, the caller must `give_back` the model."""
        while not self._lock.acquire(timeout=_POLL_SECONDS):
            if not still_wanted():
                raise AbandonedError
        self._busy_since[threading.get_ident()] = time.monotonic()
        try:
            if wait:
                wait()
            if not still_wanted():
                raise AbandonedError
        except BaseException:
            self.give_back()
            raise

    def give_back(self) -> None:
        del self._busy_since[threading.get_ident()]
        self._lock.release()
