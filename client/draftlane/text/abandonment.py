"""Lets long work on a worker thread notice that nobody waits for it any more."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


class AbandonedError(BaseException):
    """Nobody waits for this work any more. Like a cancellation, this is not to be caught with ordinary errors."""


def run_unless(abandoned: threading.Event, work: Callable[[], Result]) -> Result:
    """Runs the work, in which `stop_if_abandoned` raises once the event is set."""
    token = _abandoned.set(abandoned)
    try:
        return work()
    finally:
        _abandoned.reset(token)


def stop_if_abandoned() -> None:
    abandoned = _abandoned.get()
    if abandoned and abandoned.is_set():
        raise AbandonedError
