"""Threads for the work that grows with a request: parsing it, tokenising it, and making its lanes."""

import asyncio
import heapq
import itertools
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_TINY_BYTES, _SMALL_BYTES = 2**10, 2**14  # at most about 0.5 ms and 8 ms of tokenising
_DELAY_SECONDS_PER_BYTE = 1e-5  # how long a large job lets smaller ones that come later go first
_MAX_REST_SECONDS = 0.1


class Workers:
    """A tiny job is quicker done than handed over. Small ones have a thread of their own, and wait for no large one."""

    def __init__(self) -> None:
        self._small, self._large = ThreadPoolExecutor(1), _LargeJobs()

    async def run(self, size_bytes: int, job: Callable[[], Result]) -> Result:
        if size_bytes <= _TINY_BYTES:
            return job()
        if size_bytes <= _SMALL_BYTES:
            return await asyncio.get_running_loop().run_in_executor(self._small, job)
        return await self._large.run(job, delay_seconds=size_bytes * _DELAY_SECONDS_PER_BYTE)


class _LargeJobs:
    """They run one at a time, which bounds their memory.

    Some hold the GIL throughout, so a rest follows each, in which the event loop can finish its round.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._queue: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals, self._busy = itertools.count(), False

    async def run(self, job: Callable[[], Result], delay_seconds: float) -> Result:
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        heapq.heappush(self._queue, (loop.time() + delay_seconds, next(self._arrivals), turn))
        if not self._busy:
            self._next()
        started = None
        try:
            await turn
            started = loop.time()
            return await loop.run_in_executor(self._executor, _without_locals_on_error, job)
        finally:
            if not turn.cancelled():
                rest_seconds = min(_MAX_REST_SECONDS, loop.time() - (started or loop.time()))
                loop.call_later(rest_seconds, self._next)

    def _next(self) -> None:
        self._busy = False
        while self._queue and not self._busy:
            if not (turn := heapq.heappop(self._queue)[-1]).cancelled():
                turn.set_result(None)
                self._busy = True


def _without_locals_on_error(job: Callable[[], Result]) -> Result:
    """An error's frames would keep all that the job had built until the next full collection."""
    try:
        return job()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        error.__context__ = None
        raise
