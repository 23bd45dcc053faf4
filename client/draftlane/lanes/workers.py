"""Threads for the work that grows with a request: parsing it, tokenising it, and making its lanes."""

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from draftlane.text.abandonment import run_unless
from draftlane.turns import Owner, Turns

Result = TypeVar("Result")

# Tokenising these takes at most about 0.5 ms, 8 ms and 60 ms.
_TINY_BYTES = 2**10
_SMALL_BYTES = 2**14
_MEDIUM_BYTES = 2**17
_MAX_REST_SECONDS = 0.1


class Workers:
    """Runs jobs on a thread for their size, so that none waits for a much larger one.

    A tiny job runs on the event loop, since handing it over would take longer.
    """

    def __init__(self) -> None:
        self._small = WorkerThread(rests=False)
        self._medium = WorkerThread(rests=True)
        self._large = WorkerThread(rests=True)

    async def run(self, owner: Owner, size_bytes: int, job: Callable[[], Result]) -> Result:
        if size_bytes <= _TINY_BYTES:
            return job()
        if size_bytes <= _SMALL_BYTES:
            return await self._small.run(owner, job)
        return await (self._medium if size_bytes <= _MEDIUM_BYTES else self._large).run(owner, job)


class WorkerThread:
    """Runs one job at a time, which bounds their memory. Keys take turns, and then tenants."""

    def __init__(self, *, rests: bool) -> None:
        """Some jobs hold the GIL throughout. With `rests`, the event loop gets time after each to finish its round."""
        self._executor = ThreadPoolExecutor(1)
        self._turns = Turns()
        self._most_rest_seconds = _MAX_REST_SECONDS if rests else 0.0

    async def run(self, owner: Owner, job: Callable[[], Result]) -> Result:
        """Runs the job in its turn. If the caller is cancelled, the job ends at its next `stop_if_abandoned`."""
        loop = asyncio.get_running_loop()
        await self._turns.acquire(owner)
        started = loop.time()
        abandoned = threading.Event()

        def end_turn(done: asyncio.Future[Any]) -> None:
            done.exception()  # or asyncio would log that of an abandoned job
            loop.call_later(min(self._most_rest_seconds, loop.time() - started), self._turns.release, owner)

        running = loop.run_in_executor(self._executor, _without_locals_on_error, abandoned, job)
        running.add_done_callback(end_turn)
        try:
            return await asyncio.shield(running)
        finally:
            abandoned.set()
            del running  # an error's traceback would otherwise hold this frame, and this frame the error


def _without_locals_on_error(abandoned: threading.Event, job: Callable[[], Result]) -> Result:
    """Runs the job, and clears an error's frames, which would keep all that the job built until a full collection."""
    try:
        return run_unless(abandoned, job)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        error.__context__ = None
        raise
