"""Sends a round's calls down a stream that stays open, which costs less than a new call each time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

_IDLE_SECONDS = 1.0  # an open stream holds one of the service's threads, and delays its exit
_LIFE_SECONDS = 30.0  # so that the service also gets that thread back from a coordinator that has frozen


@asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        code = grpc.StatusCode.DEADLINE_EXCEEDED
        empty = grpc.aio.Metadata()
        raise grpc.aio.AioRpcError(code, empty, empty, "Deadline Exceeded") from None


async def try_write(stream: Any, request: object) -> bool:
    """Writes a request, and returns whether that worked. A failed write gives no cause, but a unary call will."""
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    return True


class CallStreams:
    """A pool of open streams for one method. A stream carries one call at a time, so concurrent calls take one each."""

    def __init__(self, unary: Any, streaming: Any) -> None:
        self.unary = unary
        self._streaming = streaming
        self._idle: dict[Any, asyncio.TimerHandle] = {}

    async def __call__(self, request: object, timeout: float) -> Any:
        """Makes one call. It raises the same errors as the unary method would."""
        stream = self.take(timeout)
        reply = None
        try:
            async with deadline(timeout):
                reply = await try_write(stream, request) and await stream.read()
                return reply or await self.unary(request, timeout=timeout)
        finally:
            self.put_back(stream, is_quiet=bool(reply))

    def take(self, timeout: float) -> Any:
        """Returns an idle stream that will outlive the timeout, or opens a new one."""
        while self._idle:
            stream, closing = self._idle.popitem()
            closing.cancel()
            if stream.time_remaining() > timeout:
                return stream
            stream.cancel()
        return self._streaming(timeout=_LIFE_SECONDS + timeout)

    def put_back(self, stream: Any, *, is_quiet: bool) -> None:
        """Keeps the stream for another call if it `is_quiet`, which means that every reply has been read.

        Otherwise it is closed, since a late reply would be taken for the next call's.
        """
        if is_quiet:
            self._idle[stream] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close, stream)
        else:
            stream.cancel()

    def _close(self, stream: Any) -> None:
        del self._idle[stream]
        stream.cancel()
