"""Replies as each endpoint writes them. Lists that grow with the reply are iterators: see writer.py."""

import secrets
import time
from abc import ABC, abstractmethod
from codecs import utf_8_decode
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, ClassVar

from pydantic_core import to_json

from draftlane.engine.job import Job, TokenRange
from draftlane.gateway.errors import ApiError
from draftlane.gateway.requests import ReplyOptions
from draftlane.lanes.lane import Lane
from draftlane.lanes.packed import LogprobTable

Json = dict[str, Any]
_Row = list[tuple[int, float]]  # a token's alternatives and then itself, with their log-probabilities

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in
_PROMPT_TOKENS_AN_EVENT = 32
_DONE = b"data: [DONE]\n\n"


def event(fields: Json) -> bytes:
    # In ASCII, since some clients also split lines at U+2028 and its kin.
    return b"data: " + to_json(fields, ensure_ascii=True) + b"\n\n"


class Formatter(ABC):
    """Writes one job's reply.

    It is not called until the job's lanes have tokens, after which they are never replaced.
    """

    def __init__(self, options: ReplyOptions, job: Job) -> None:
        self.options = options
        self._job = job

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def events(self, ranges: Sequence[TokenRange]) -> Iterator[bytes]:
        """Yields each token's events in turn, so that a stream is the same however many tokens each round gave."""

    @abstractmethod
    def last_events(self) -> bytes: ...

    @abstractmethod
    def failure_events(self, error: ApiError) -> bytes: ...

    def usage(self) -> Json:
        lanes = self._job.lanes
        prompt_tokens = sum(lane.prompt_length for lane in lanes[:: self.options.n])
        completion_tokens = 0 if self.options.is_echo_only else sum(lane.output_length for lane in lanes)
        drafts = {
            name: sum([getattr(lane.output, name) for lane in lanes]) for name in ("rounds", "drafted", "accepted")
        }
        if self.options.stream_options.include_draft_time:
            drafts["hidden_hold_ms"] = sum(lane.output.hidden_hold_ms for lane in lanes)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(x.output.cached_tokens for x in lanes[:: self.options.n])},
            "completion_tokens_details": {"reasoning_tokens": sum(lane.output.reasoning_tokens for lane in lanes)},
            "drafts": drafts,
        }


class _ChoicesFormatter(Formatter):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _num_sent = 0

    @abstractmethod
    def _choices(self, lane: Lane, start: int, end: int) -> Iterable[Json]:
        """Returns one choice object for a whole reply. In a stream, each object that it returns becomes an event."""

    def _once(self) -> Json:
        """The fields that are sent only once: in the whole reply, or in a stream's first event."""
        return {}

    @cached_property
    def _head(self) -> Json:
        return {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.options.stream else self.whole_object,
            "created": int(time.time()),
            "model": self._job.model,
            "system_fingerprint": self._job.lanes[0].numerics_id,
        }

    def whole(self) -> Json:
        lanes = enumerate(self._job.lanes)
        choices = ({"index": i, **each} for i, lane in lanes for each in self._choices(lane, 0, lane.output_length))
        return self._head | {"choices": choices, "usage": self.usage()} | self._once()

    def events(self, ranges: Sequence[TokenRange]) -> Iterator[bytes]:
        options = self.options.stream_options
        lanes = self._job.lanes
        usage = self.usage() if options.continuous_usage_stats else None
        for choice, start, end in ranges:
            for index in range(start, end):
                head = self._head if self._num_sent else self._head | self._once()
                self._num_sent += 1
                if usage and not self.options.is_echo_only:
                    usage |= {
                        "completion_tokens": self._num_sent,
                        "total_tokens": usage["prompt_tokens"] + self._num_sent,
                    }
                tail = {"usage": usage} if usage or options.include_usage else {}
                for each in self._choices(lanes[choice], index, index + 1):
                    yield event({**head, "choices": [{"index": choice, **each}], **tail})

    def last_events(self) -> bytes:
        has_usage = self.options.stream_options.include_usage
        return (event(self._head | {"choices": [], "usage": self.usage()}) if has_usage else b"") + _DONE

    def failure_events(self, error: ApiError) -> bytes:
        return event(error.body()) + _DONE

    def _ending(self, lane: Lane, start: int, end: int) -> Json:
        fields: Json = {"finish_reason": lane.output.finish_reason if end == lane.output_length else None}
        return fields | {"token_ids": lane.tokens(start, end)} if self.options.return_token_ids else fields


class ChatFormatter(_ChoicesFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _once(self) -> Json:
        return {"prompt_token_ids": self._job.lanes[0].prompt} if self.options.return_token_ids else {}

    def _choices(self, lane: Lane, start: int, end: int) -> Iterable[Json]:
        output = lane.output
        is_whole = not self.options.stream
        message: Json = {} if start else {"role": "assistant"}
        message["content"] = output.text.between(start, end)
        if reasoning := output.reasoning.between(start, end):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := output.calls_in(start, end):
            message["tool_calls"] = [output.calls[i].as_dict() | ({} if is_whole else {"index": i}) for i in calls]
            message["content"] = message["content"] or None
        content = {"message": message | {"refusal": None}} if is_whole else {"delta": message}
        logprobs = self._logprobs(lane, range(start, end)) if output.logprobs else None
        return [{**content, "logprobs": logprobs, **self._ending(lane, start, end)}]

    def _logprobs(self, lane: Lane, indices: range) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = lane.output.detokenizer.token_bytes.of(token)
            return {"token": _spelt(raw), "logprob": logprob, "bytes": list(raw)}

        rows = _rows(lane, lane.output.logprobs, lane.prompt_length, indices)
        content = (entry(*chosen) | {"top_logprobs": [entry(*pair) for pair in top]} for *top, chosen in rows)
        return {"content": content, "refusal": None}


class CompletionFormatter(_ChoicesFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _choices(self, lane: Lane, start: int, end: int) -> Iterator[Json]:
        options = self.options
        output = lane.output
        echoed = range(0)
        first: Json = {"prompt_token_ids": lane.prompt} if options.return_token_ids and not start else {}
        ending = self._ending(lane, start, end)
        text = _prompt_text(lane) if options.echo and not start else ""
        if options.is_echo_only:
            end = 0
            ending = self._ending(lane, 0, 0) | {"finish_reason": "length"}
        offsets = _prompt_offsets(lane)
        if options.echo and output.logprobs and not start:
            echoed = range(lane.prompt_length)
            while options.stream and len(echoed) > _PROMPT_TOKENS_AN_EVENT:
                part = echoed[:_PROMPT_TOKENS_AN_EVENT]
                echoed = echoed[_PROMPT_TOKENS_AN_EVENT:]
                yield {"text": text, "logprobs": self._logprobs(lane, part, offsets, range(0)), "finish_reason": None}
                text = ""
        logprobs = self._logprobs(lane, echoed, offsets, range(start, end)) if output.logprobs else None
        yield {"text": text + output.text.between(start, end), "logprobs": logprobs, **ending, **first}

    @cached_property
    def _echo_lengths(self) -> dict[Lane, int]:
        return {}

    def _logprobs(self, lane: Lane, echoed: range, prompt_offsets: Iterator[int], indices: range) -> Json:
        """The log-probabilities of the prompt's `echoed` tokens, and then of the reply's `indices`.

        The prompt's first token has none, since nothing comes before it.
        """
        output = lane.output
        bytes_of = lane.output.detokenizer.token_bytes.of
        unscored = [None] * (0 in echoed)
        scored = range(max(1, echoed.start) - 1, echoed.stop - 1)
        if lane not in self._echo_lengths:
            self._echo_lengths[lane] = len(_prompt_text(lane)) if self.options.echo else 0

        def rows() -> Iterator[_Row]:
            yield from _rows(lane, output.prompt_logprobs, 1, scored)
            yield from _rows(lane, output.logprobs, lane.prompt_length, indices)

        tokens = chain(lane.history.tokens[echoed.start : echoed.stop], lane.tokens(indices.start, indices.stop))
        offsets = (self._echo_lengths[lane] + output.text_offsets[index] for index in indices)
        return {
            "tokens": (_spelt(bytes_of(token)) for token in tokens),
            "token_logprobs": chain(unscored, (row[-1][1] for row in rows())),
            "top_logprobs": chain(unscored, ({_spelt(bytes_of(t)): logprob for t, logprob in row} for row in rows())),
            "text_offset": chain(islice(prompt_offsets, len(echoed)), offsets),
        }


def _rows(lane: Lane, table: LogprobTable, first_position: int, indices: range) -> Iterator[_Row]:
    for index in indices:
        row = table[index]
        token = lane.history.tokens[first_position + index]
        yield [(each, max(logprob, _LEAST_LOGPROB)) for each, logprob in (*row.top, (token, row.logprob))]


def _spelt(raw: bytes) -> str:
    """A token that is not whole characters is written as OpenAI writes it, so that no two look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _prompt_text(lane: Lane) -> str:
    if isinstance(prompt := lane.request.prompt, str) and not lane.request.truncate_prompt_tokens:
        return prompt
    data = lane.output.detokenizer.token_bytes.joined(lane.prompt)
    return utf_8_decode(data, "replace", not lane.output.detokenizer.continues_character)[0]


def _prompt_offsets(lane: Lane) -> Iterator[int]:
    """Yields each prompt token's offset in characters. A character has exactly one byte that is not a continuation."""
    pieces = lane.output.detokenizer.token_bytes.pieces(lane.prompt)
    yield from accumulate((sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces), initial=0)
