"""Replies to completions and chats, which have choices. Lists that grow with the reply are iterators: see writer.py."""

import secrets
import time
from abc import abstractmethod
from codecs import utf_8_decode
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import ClassVar

from draftlane.engine.job import Job, TokenRange
from draftlane.gateway.dialects import OPENAI
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Formatter, Json, event
from draftlane.gateway.logprobs import Row, logprob_entries, prompt_logprobs, rows_of, spelling_for
from draftlane.gateway.requests import ReplyOptions
from draftlane.lanes.lane import Lane

_PROMPT_TOKENS_AN_EVENT = 32
_DONE = b"data: [DONE]\n\n"


class ChoicesFormatter(Formatter):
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
            "model": self._job.served_name,
            "system_fingerprint": self._job.lanes[0].fingerprint,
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
        return event(OPENAI.error_body(error)) + _DONE

    def _ending(self, lane: Lane, start: int, end: int) -> Json:
        is_last = end == lane.output_length
        fields: Json = {
            "finish_reason": lane.output.finish_reason if is_last else None,
            "stop_reason": lane.output.stop_reason if is_last else None,
        }
        return fields | {"token_ids": lane.tokens(start, end)} if self.options.return_token_ids else fields


class ChatFormatter(ChoicesFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, options: ReplyOptions, job: Job) -> None:
        super().__init__(options, job)
        self._calls_begun = Counter[Lane]()

    def _once(self) -> Json:
        lane = self._job.lanes[0]
        fields: Json = {"prompt_token_ids": lane.prompt} if self.options.return_token_ids else {}
        return fields | {"prompt_logprobs": prompt_logprobs(lane)} if self.options.shows_prompt_logprobs else fields

    def _choices(self, lane: Lane, start: int, end: int) -> Iterable[Json]:
        output = lane.output
        is_whole = not self.options.stream
        message: Json = {} if start else {"role": "assistant"}
        message["content"] = output.text.between(start, end)
        if reasoning := output.reasoning.between(start, end):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := [call.as_dict() for call in output.calls] if is_whole else self._call_deltas(lane, start):
            message["tool_calls"] = calls
            message["content"] = message["content"] or None
        logprobs = None
        if output.logprobs:
            entries = logprob_entries(lane, range(start, end), spelling_for(lane, self.options))
            logprobs = {"content": entries, "refusal": None}
        ending = self._ending(lane, start, end)
        if is_whole:
            return [{"message": message | {"refusal": None}, "logprobs": logprobs, **ending}]
        has_news = any(message.values()) or logprobs or any(ending.values())
        return [{"delta": message, "logprobs": logprobs, **ending}] if has_news else []

    def _call_deltas(self, lane: Lane, index: int) -> list[Json]:
        deltas = []
        for delta in lane.output.call_deltas_at(index):
            self._calls_begun[lane] += delta.is_first
            place = {"index": self._calls_begun[lane] - 1}
            if delta.is_first:
                function = {"name": delta.name, "arguments": delta.arguments}
                deltas.append({**place, "id": delta.id, "type": "function", "function": function})
            elif delta.arguments:
                deltas.append({**place, "function": {"arguments": delta.arguments}})
        return deltas


class CompletionFormatter(ChoicesFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _choices(self, lane: Lane, start: int, end: int) -> Iterator[Json]:
        options = self.options
        output = lane.output
        echoed = range(0)
        first: Json = {"prompt_token_ids": lane.prompt} if options.return_token_ids and not start else {}
        if options.shows_prompt_logprobs:
            first["prompt_logprobs"] = prompt_logprobs(lane)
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
        spell = spelling_for(lane, self.options)
        unscored = [None] * (0 in echoed)
        scored = range(max(1, echoed.start) - 1, echoed.stop - 1)
        if lane not in self._echo_lengths:
            self._echo_lengths[lane] = len(_prompt_text(lane)) if self.options.echo else 0

        def rows() -> Iterator[Row]:
            yield from rows_of(lane, output.prompt_logprobs, 1, scored)
            yield from rows_of(lane, output.logprobs, lane.prompt_length, indices)

        tokens = chain(lane.history.tokens[echoed.start : echoed.stop], lane.tokens(indices.start, indices.stop))
        offsets = (self._echo_lengths[lane] + output.text_offsets[index] for index in indices)
        return {
            "tokens": map(spell, tokens),
            "token_logprobs": chain(unscored, (row[-1][1] for row in rows())),
            "top_logprobs": chain(unscored, ({spell(t): logprob for t, logprob in row} for row in rows())),
            "text_offset": chain(islice(prompt_offsets, len(echoed)), offsets),
        }


def _prompt_text(lane: Lane) -> str:
    if isinstance(prompt := lane.request.prompt, str) and not lane.request.truncate_prompt_tokens:
        return prompt
    data = lane.output.detokenizer.token_bytes.joined(lane.prompt)
    return utf_8_decode(data, "replace", not lane.output.detokenizer.continues_character)[0]


def _prompt_offsets(lane: Lane) -> Iterator[int]:
    """Yields each prompt token's offset in characters. A character has exactly one byte that is not a continuation."""
    pieces = lane.output.detokenizer.token_bytes.pieces(lane.prompt)
    yield from accumulate((sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces), initial=0)
