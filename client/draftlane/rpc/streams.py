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
    """A failed write does not say why, and a unary call will."""
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    return True


class CallStreams:
    """A stream carries one call at a time, so calls side by side open one each."""

    def __init__(self, unary: Any, streaming: Any) -> None:
        self.unary = unary
        self._streaming = streaming
        self._idle: dict[Any, asyncio.TimerHandle] = {}

    async def __call__(self, request: object, timeout: float) -> Any:
        """Fails as the unary call would."""
        stream = self.take(timeout)
        reply = None
        try:
            async with deadline(timeout):
                reply = await try_write(stream, request) and await stream.read()
                return reply or await self.unary(request, timeout=timeout)
        finally:
            self.put_back(stream, is_quiet=bool(reply))

    def take(self, timeout: float) -> Any:
        while self._idle:
            stream, closing = self._idle.popitem()
            closing.cancel()
            if stream.time_remaining() > timeout:
                return stream
            stream.cancel()
        return self._streaming(timeout=_LIFE_SECONDS + timeout)

    def put_back(self, stream: Any, *, is_quiet: bool) -> None:
        """`is_quiet`: every reply has been read. Otherwise a late one would answer the next call."""
        if is_quiet:
            self._idle[stream] = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close, stream)
        else:
            stream.cancel()

    def _close(self, stream: Any) -> None:
        del self._idle[stream]
        stream.cancel()
