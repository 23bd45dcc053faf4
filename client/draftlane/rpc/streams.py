"""Sends a round's calls down a stream that stays open, which costs less than a new call each time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

_IDLE_SECONDS = 1.0  # an open stream holds one of the service's threads, and delays its exit
_LIFE_SECONDS = 30.0  # so that the service also gets that thread back from a coordinator that has frozen


def deadline_exceeded() -> grpc.aio.AioRpcError:
    empty = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, empty, empty, "Deadline Exceeded")


@asynccontextmanager
async def deadline(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise deadline_exceeded() from None


async def try_write(stream: Any, request: object) -> bool:
    """Writes a request, and returns whether that worked. A failed write gives no cause, but a unary call will."""
    try:
        await stream.write(request)
    except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
        return False
    return True


class CallStreams:
    """A pool of open streams for one method. A stream carries one call at a time, so concurrent calls take one each."""

    def __init__(self, channel: grpc.aio.Channel, method: str) -> None:
        """`method` is the unary one. Requests and replies are bytes, so that features need never be parsed."""
        self.unary: Any = channel.unary_unary(method)
        self._streaming: Any = channel.stream_stream(f"{method}Stream")
        self._idle: dict[Any, asyncio.TimerHandle] = {}

    async def __call__(self, request: bytes, timeout: float) -> bytes:
        """Makes one call. It raises the same errors as the unary method would."""
        stream = self.take(timeout)
        reply = None
        try:
            async with asyncio.timeout(timeout):
                reply = await try_write(stream, request) and await stream.read()
                return reply if isinstance(reply, bytes) else bytes(await self.unary(request, timeout=timeout))
        except TimeoutError:
            raise deadline_exceeded() from None
        finally:
            self.put_back(stream, is_quiet=isinstance(reply, bytes))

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


async def upload(call: Any, first: Any, weights: AsyncIterator[bytes]) -> None:
    """Sends the first message, and then the weights in more of its type, until the service answers."""
    try:
        is_open = await try_write(call, first)
        while is_open and (piece := await anext(weights, None)) is not None:
            is_open = await try_write(call, type(first)(weights=piece))
        if is_open:
            await call.done_writing()
        await call
    finally:
        call.cancel()
