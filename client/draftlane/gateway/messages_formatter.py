"""A reply in Anthropic's Messages API: a list of blocks, each of which is started, filled and stopped in turn."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import groupby

from draftlane.engine.job import Job, TokenRange
from draftlane.gateway.dialects import ANTHROPIC
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Formatter, Json, named_event
from draftlane.gateway.pieces import Words, pieces_at, whole_pieces
from draftlane.gateway.requests import ReplyOptions
from draftlane.gateway.writer import RawJson
from draftlane.text.call_stream import CallDelta, Ending

_PING = named_event({"type": "ping"})
_SIGNATURE = "unsigned"  # clients expect one, and none is checked when thinking comes back


class MessagesFormatter(Formatter):
    def __init__(self, options: ReplyOptions, job: Job) -> None:
        super().__init__(options, job)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._has_begun = False
        self._num_blocks = 0
        self._open_kind = ""
        self._has_abandoned_a_call = False

    def whole(self) -> Json:
        return self._message() | self._ending() | {"content": self._blocks()}

    def keep_alive(self) -> bytes:
        return self._beginning() or _PING

    def events(self, ranges: Sequence[TokenRange]) -> Iterator[bytes]:
        yield self._beginning()
        for _, start, end in ranges:
            for index in range(start, end):
                contents = (piece.content for piece in pieces_at(self._job.lanes[0], index))
                yield b"".join(named_event(each) for content in contents for each in self._add(content))

    def last_events(self) -> bytes:
        events = list(self._stop_block())
        ending = self._ending()
        if self._has_abandoned_a_call and ending["stop_reason"] == "tool_use":
            # Clients read a block's JSON leniently, so they would run the broken call along with the others.
            error = ApiError(500, "the model wrote a call that is not valid", code="invalid_reply")
            events.append(ANTHROPIC.error_body(error))
        else:
            events += {"type": "message_delta", "delta": ending, "usage": self._usage()}, {"type": "message_stop"}
        return b"".join(map(named_event, events))

    def failure_events(self, error: ApiError) -> bytes:
        return named_event(ANTHROPIC.error_body(error))

    def _message(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._job.served_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self.usage()
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": usage["completion_tokens"],
        }

    def _ending(self) -> Json:
        (lane,) = self._job.lanes
        output = lane.output
        if output.finish_reason == "length":
            is_cut_by_context = lane.output_length < (lane.request.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_cut_by_context else "max_tokens"
        elif output.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(output.stop_reason, str) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": output.stop_reason if reason == "stop_sequence" else None}

    def _blocks(self) -> Iterator[Json]:
        contents = (piece.content for piece in whole_pieces(self._job.lanes[0]))
        for kind, group in groupby(contents, _kind_of):
            run = list(group)
            text = "".join(each.text for each in run if isinstance(each, Words))
            if kind == "thinking":
                yield {"type": kind, "thinking": text, "signature": _SIGNATURE}
            elif kind == "text":
                yield {"type": kind, "text": text}
            for call in (each for each in run if isinstance(each, CallDelta)):
                yield {"type": kind, "id": call.id, "name": call.name, "input": RawJson(call.arguments.encode())}

    def _beginning(self) -> bytes:
        """The first events, unless they have been sent. They wait for the first token, to have the cache's counts."""
        if self._has_begun:
            return b""
        self._has_begun = True
        message = self._message()
        message["usage"]["output_tokens"] = 0
        return named_event({"type": "message_start", "message": message}) + _PING

    def _add(self, content: Words | CallDelta) -> Iterator[Json]:
        kind = _kind_of(content)
        if isinstance(content, Words):
            if kind != self._open_kind:
                yield from self._start_block(
                    {"type": kind, kind: ""} | ({"signature": ""} if content.is_thinking else {})
                )
            yield self._delta({"type": f"{kind}_delta", kind: content.text})
            return
        if content.is_first:
            yield from self._start_block({"type": kind, "id": content.id, "name": content.name, "input": {}})
        if content.arguments:
            yield self._delta({"type": "input_json_delta", "partial_json": content.arguments})
        if content.ending is Ending.COMPLETED:
            yield from self._stop_block()
        elif content.ending is Ending.ABANDONED:  # its block is never stopped, since that would say that it is whole
            self._open_kind = ""
            self._has_abandoned_a_call = True

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._open_kind = block["type"]
        self._num_blocks += 1
        yield {"type": "content_block_start", "index": self._num_blocks - 1, "content_block": block}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._num_blocks - 1, "delta": delta}

    def _stop_block(self) -> Iterator[Json]:
        if self._open_kind == "thinking":
            yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open_kind:
            self._open_kind = ""
            yield {"type": "content_block_stop", "index": self._num_blocks - 1}


def _kind_of(content: Words | CallDelta) -> str:
    if isinstance(content, CallDelta):
        return "tool_use"
    return "thinking" if content.is_thinking else "text"
