"""One completion, from its job to the wire, for as long as its client listens."""

import asyncio
import time

from starlette.types import Receive, Send

from draftlane.engine.job import Job
from draftlane.gateway.access import AccessRecord
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Formatter
from draftlane.gateway.writer import JSON_HEADERS, BodyWriter, json_parts

COMMENT_SECONDS = 5.0  # of silence in a stream, after which it shows clients and proxies that it is alive

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CompletionResponse:
    """A stream's headers go out once it has been checked and has a target. Any earlier failure has its own status."""

    def __init__(self, job: Job, formatter: Formatter, record: AccessRecord, send: Send, turns: asyncio.Lock) -> None:
        self._job, self._formatter, self._record, self._options = job, formatter, record, formatter.options
        self._writer = BodyWriter(send, _STREAM_HEADERS if formatter.options.stream else JSON_HEADERS, turns)
        self._interruption: ApiError | None = None
        self._scope: asyncio.Timeout | None = None

    def interrupt(self, error: ApiError) -> None:
        """Ends it wherever it is waiting, even on a client that does not read."""
        self._job.fail(error)
        if self._scope and not self._interruption:
            self._interruption = error
            self._scope.reschedule(0)

    async def run(self, receive: Receive) -> None:
        try:
            ending = await self._write_until_interrupted(receive)
        except Exception as error:
            if not (self._options.stream and self._writer.has_started):
                raise
            ending = self._formatter.failure_events(self._record.note_failure(error))
        finally:
            if usage := self._job.lanes and self._formatter.usage():
                self._record.prompt_tokens = usage["prompt_tokens"]
                self._record.completion_tokens = usage["completion_tokens"]
                self._record.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            self._job.close()
        await self._writer.flush(ending, last=True)

    async def _write_until_interrupted(self, receive: Receive) -> bytes:
        listener = asyncio.create_task(self._notice_leaving(receive))
        try:
            async with asyncio.timeout(None) as self._scope:
                await self._job.start()
                return await (self._stream() if self._options.stream else self._whole())
        except TimeoutError as error:
            raise self._interruption or error from None
        finally:
            self._scope = None
            listener.cancel()

    async def _notice_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.interrupt(ApiError(499, "the client has left", code="client_left"))

    async def _whole(self) -> bytes:
        await self._job.take(whole=True)
        await self._writer.write(json_parts(self._formatter.whole()))
        return b""

    async def _stream(self) -> bytes:
        await self._writer.flush()
        comments = asyncio.create_task(self._comment_while_silent())
        try:
            while ranges := await self._job.take():
                await self._writer.write(self._formatter.events(ranges))
                await self._writer.flush()
        finally:
            comments.cancel()
        return self._formatter.last_events()

    async def _comment_while_silent(self) -> None:
        while True:
            await asyncio.sleep(self._writer.last_sent + COMMENT_SECONDS - time.monotonic())
            if time.monotonic() >= self._writer.last_sent + COMMENT_SECONDS:
                await self._writer.comment(b": waiting\n\n")
