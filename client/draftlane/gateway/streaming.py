"""One completion, from its job to the wire, for as long as its client listens."""

import asyncio
import secrets
import time
from collections.abc import Iterator, Sequence

from pydantic_core import to_json
from starlette.types import Receive, Send

from draftlane.engine.job import Job, TokenRange
from draftlane.gateway.access import AccessRecord
from draftlane.gateway.errors import ApiError
from draftlane.gateway.responses import Formatter, Json
from draftlane.gateway.writer import BodyWriter, json_parts

COMMENT_SECONDS = 5.0  # of silence in a stream, after which it shows clients and proxies that it is alive

_WHOLE_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class CompletionResponse:
    """A stream's headers go out once it has been checked and has a target. Any earlier failure has its own status."""

    def __init__(self, job: Job, formatter: Formatter, record: AccessRecord, send: Send, turns: asyncio.Lock) -> None:
        self._job, self._formatter, self._record, self._options = job, formatter, record, formatter.options
        self._writer = BodyWriter(send, _STREAM_HEADERS if formatter.options.stream else _WHOLE_HEADERS, turns)
        self._num_sent = 0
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
            ending = _event(self._record.note_failure(error).body())
        finally:
            if usage := self._job.lanes and self._formatter.usage(self._job.lanes):
                self._record.prompt_tokens = usage["prompt_tokens"]
                self._record.completion_tokens = usage["completion_tokens"]
                self._record.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            self._job.close()
        await self._writer.flush(ending + b"data: [DONE]\n\n" * self._options.stream, last=True)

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

    def _head(self, kind: str) -> Json:
        return {
            "id": f"{self._formatter.id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self._job.model,
            "system_fingerprint": self._job.lanes[0].numerics_id,
        }

    async def _whole(self) -> bytes:
        ranges, lanes = sorted(await self._job.take(whole=True)), self._job.lanes
        choices = (self._formatter.choice(lanes[each.choice], each) for each in ranges)
        reply = self._head(self._formatter.whole_object) | {"choices": choices, "usage": self._formatter.usage(lanes)}
        await self._writer.write(json_parts(reply))
        return b""

    async def _stream(self) -> bytes:
        await self._writer.flush()
        comments = asyncio.create_task(self._comment_while_silent())
        try:
            ranges = await self._job.take()
            head = self._head(self._formatter.chunk_object)
            while ranges:
                await self._writer.write(self._events(head, ranges))
                await self._writer.flush()
                ranges = await self._job.take()
        finally:
            comments.cancel()
        if not self._options.stream_options.include_usage:
            return b""
        return _event(head | {"choices": [], "usage": self._formatter.usage(self._job.lanes)})

    async def _comment_while_silent(self) -> None:
        while True:
            await asyncio.sleep(self._writer.last_sent + COMMENT_SECONDS - time.monotonic())
            if time.monotonic() >= self._writer.last_sent + COMMENT_SECONDS:
                await self._writer.comment(b": waiting\n\n")

    def _events(self, head: Json, ranges: Sequence[TokenRange]) -> Iterator[bytes]:
        """An event a token, so that a stream is the same however many tokens each round gave."""
        options, lanes = self._options.stream_options, self._job.lanes
        usage = self._formatter.usage(lanes) if options.continuous_usage_stats else None
        for choice, start, end in ranges:
            for index in range(start, end):
                self._num_sent += 1
                fields = head | {
                    "choices": [self._formatter.choice(lanes[choice], TokenRange(choice, index, index + 1))]
                }
                if usage:
                    usage |= {
                        "completion_tokens": self._num_sent,
                        "total_tokens": usage["prompt_tokens"] + self._num_sent,
                    }
                if usage or options.include_usage:
                    fields["usage"] = usage
                yield _event(fields)


def _event(fields: Json) -> bytes:
    # In ASCII, since some clients also split lines at U+2028 and its kin.
    return b"data: " + to_json(fields, ensure_ascii=True) + b"\n\n"
