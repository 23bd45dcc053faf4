"""A reply in OpenAI's Responses API: a list of items, each of which is opened, filled and closed in turn."""

import secrets
import time
from collections.abc import Iterator, Sequence
from itertools import count

from draftlane.engine.job import Job, TokenRange
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Formatter, Json, named_event
from draftlane.gateway.logprobs import logprob_entries, spelling_for
from draftlane.gateway.pieces import Piece, Words, pieces_at, whole_pieces
from draftlane.gateway.requests import ReplyOptions
from draftlane.gateway.responses_output import CALL_ITEMS, CallItem, Event, OutputItem, WordsItem
from draftlane.text.call_stream import CallDelta, Ending


class ResponsesFormatter(Formatter):
    def __init__(self, options: ReplyOptions, job: Job) -> None:
        super().__init__(options, job)
        self._id = secrets.token_hex(12)
        self._created = int(time.time())
        self._event_numbers = count()
        self._item_numbers = count()
        self._closed: list[Json] = []
        self._open: OutputItem | None = None
        self._num_placed_tokens = 0  # those that belong to an earlier text or call
        self._has_begun = False

    def whole(self) -> Json:
        for piece in whole_pieces(self._job.lanes[0]):
            list(self._add(piece))
        *_, (_, last) = self._finish()
        response: Json = last["response"]
        return response

    def events(self, ranges: Sequence[TokenRange]) -> Iterator[bytes]:
        if not self._has_begun:
            begun = {"response": self._response("in_progress")}
            self._has_begun = True
            yield from map(self._written, [("created", begun), ("in_progress", begun)])
        for _, start, end in ranges:
            for index in range(start, end):
                pieces = pieces_at(self._job.lanes[0], index)
                yield b"".join(self._written(each) for piece in pieces for each in self._add(piece))

    def last_events(self) -> bytes:
        return b"".join(map(self._written, self._finish()))

    def failure_events(self, error: ApiError) -> bytes:
        details = {"code": "server_error", "message": str(error)}
        return self._written(("failed", {"response": self._response("failed") | {"error": details}}))

    def _written(self, made: Event) -> bytes:
        kind, fields = made
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._event_numbers), **fields})

    def _add(self, piece: Piece) -> Iterator[Event]:
        if isinstance(piece.content, Words):
            yield from self._add_words(piece.content, piece.end)
        else:
            yield from self._add_to_call(piece.content)
            if piece.content.ending is Ending.COMPLETED:
                self._num_placed_tokens = piece.end

    def _add_words(self, words: Words, end: int) -> Iterator[Event]:
        item = self._open
        if not (isinstance(item, WordsItem) and item.is_thinking == words.is_thinking):
            item = WordsItem(self._id, next(self._item_numbers), is_thinking=words.is_thinking)
            yield from self._begin(item)
        lane = self._job.lanes[0]
        logprobs = []
        if lane.output.logprobs and not words.is_thinking:
            tokens = range(max(self._num_placed_tokens, lane.output.reasoning_tokens), end)
            logprobs = list(logprob_entries(lane, tokens, spelling_for(lane, self.options)))
            self._num_placed_tokens = end
        yield from item.add(words.text, logprobs)

    def _add_to_call(self, delta: CallDelta) -> Iterator[Event]:
        if delta.is_first:
            tool = self.options.tools[delta.name]
            yield from self._begin(CALL_ITEMS[tool.type](self._id, next(self._item_numbers), delta.id, tool))
        assert isinstance(self._open, CallItem)
        if delta.ending is Ending.ABANDONED:  # it is never closed, since a client runs a call as soon as it is
            self._open = None
            return
        yield from self._open.add(delta)
        if delta.ending:
            yield from self._close()

    def _begin(self, item: OutputItem) -> Iterator[Event]:
        yield from self._close()
        self._open = item
        yield from item.opening()

    def _close(self, status: str = "completed") -> Iterator[Event]:
        if item := self._open:
            self._open = None
            self._closed.append(item.as_json(status))
            yield from item.closing(status)

    def _finish(self) -> Iterator[Event]:
        is_cut_off = self._job.lanes[0].output.finish_reason == "length"
        usage = self.usage()
        if not (self._closed or self._open):
            yield from self._begin(WordsItem(self._id, next(self._item_numbers), is_thinking=False))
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
        head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._job.served_name,
        }
        rest = {"status": status, "output": self._closed[:], "error": None, "store": False}
        return {**head, **self.options.echoed, **rest}
