"""A reply in OpenAI's Responses API: a list of items, each of which is opened, filled and closed in turn."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any

from draftlane.chat.messages import ToolCall
from draftlane.engine.job import Job, TokenRange
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Formatter, Json, event
from draftlane.gateway.requests import ReplyOptions

_Event = tuple[str, Json]
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}


class ResponsesFormatter(Formatter):
    def __init__(self, options: ReplyOptions, job: Job) -> None:
        super().__init__(options, job)
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._numbers = count()
        self._items: list[Json] = []  # the items that have been closed
        self._open_kind = ""
        self._open_text = list[str]()
        self._has_begun = False

    def whole(self) -> Json:
        (lane,) = self._job.lanes
        for start, end in pairwise(sorted({0, *(token + 1 for token in lane.output.call_tokens), lane.output_length})):
            list(self._advance(start, end))
        return list(self._finish())[-1][1]["response"]  # type: ignore[no-any-return]

    def events(self, ranges: Sequence[TokenRange]) -> Iterator[bytes]:
        if not self._has_begun:
            begun = {"response": self._response("in_progress")}
            self._has_begun = True
            yield from map(self._written, [("created", begun), ("in_progress", begun)])
        for _, start, end in ranges:
            for index in range(start, end):
                yield b"".join(map(self._written, self._advance(index, index + 1)))

    def last_events(self) -> bytes:
        return b"".join(map(self._written, self._finish()))

    def failure_events(self, error: ApiError) -> bytes:
        details = {"code": "server_error", "message": error.body()["error"]["message"]}
        return self._written(("failed", {"response": self._response("failed") | {"error": details}}))

    def _written(self, made: _Event) -> bytes:
        kind = f"response.{made[0]}"
        fields = made[1]
        return f"event: {kind}\n".encode() + event({"type": kind, "sequence_number": next(self._numbers), **fields})

    def _advance(self, start: int, end: int) -> Iterator[_Event]:
        """Yields the events for these tokens, of which only the last may complete a call."""
        output = self._job.lanes[0].output
        for kind, log in (("reasoning", output.reasoning), ("message", output.text)):
            if text := log.between(start, end):
                yield from self._open(kind)
                self._open_text.append(text)
                yield f"{_PARTS[kind]}.delta", self._place() | {"delta": text, "logprobs": []}
        for index in output.calls_in(start, end):
            yield from self._close()
            yield from self._call(output.calls[index])

    def _finish(self) -> Iterator[_Event]:
        is_cut_off = self._job.lanes[0].output.finish_reason == "length"
        usage = self.usage()
        if not (self._items or self._open_kind):
            yield from self._open("message")
        status = "incomplete" if is_cut_off else "completed"
        yield from self._close(status)
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
        details = {"reason": "max_output_tokens"} if is_cut_off else None
        yield status, {"response": self._response(status) | {"usage": counts, "incomplete_details": details}}

    def _response(self, status: str) -> Json:
        head = {"id": f"resp_{self._id}", "object": "response", "created_at": self._created, "model": self._job.model}
        rest = {"status": status, "output": self._items[:], "error": None, "store": False}
        return {**head, **self.options.echoed, **rest}

    def _item_id(self, kind: str) -> str:
        return f"{_ID_PREFIXES[kind]}_{self._id}{len(self._items)}"

    def _place(self) -> Json:
        return {"item_id": self._item_id(self._open_kind), "output_index": len(self._items), "content_index": 0}

    def _item(self, status: str, parts: list[Json]) -> Json:
        own: dict[str, Any] = {"role": "assistant"} if self._open_kind == "message" else {"summary": []}
        return {
            "id": self._item_id(self._open_kind),
            "type": self._open_kind,
            "status": status,
            "content": parts,
            **own,
        }

    def _part(self) -> Json:
        own: Json = {"annotations": [], "logprobs": []} if self._open_kind == "message" else {}
        return {"type": _PARTS[self._open_kind], "text": "".join(self._open_text), **own}

    def _open(self, kind: str) -> Iterator[_Event]:
        if kind != self._open_kind:
            yield from self._close()
            self._open_kind = kind
            yield "output_item.added", {"output_index": len(self._items), "item": self._item("in_progress", [])}
            yield "content_part.added", self._place() | {"part": self._part()}

    def _close(self, status: str = "completed") -> Iterator[_Event]:
        if self._open_kind:
            place = self._place()
            item = self._item(status, [part := self._part()])
            yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
            yield "output_item.done", {"output_index": len(self._items), "item": item}
            self._items.append(item)
            self._open_kind = ""
            self._open_text = []

    def _call(self, call: ToolCall) -> Iterator[_Event]:
        item = {"id": self._item_id("function_call"), "type": "function_call", "call_id": call.id, "name": call.name}
        place = {"output_index": len(self._items)}
        own = {**place, "item_id": item["id"]}
        yield "output_item.added", {**place, "item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", own | {"delta": call.arguments}
        yield "function_call_arguments.done", own | {"name": call.name, "arguments": call.arguments}
        self._items.append(item | {"arguments": call.arguments, "status": "completed"})
        yield "output_item.done", {**place, "item": self._items[-1]}
