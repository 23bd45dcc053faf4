"""Choices and usage, as each endpoint writes them. Lists that grow with the reply are iterators: see writer.py."""

from abc import ABC, abstractmethod
from codecs import utf_8_decode
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from draftlane.engine.job import TokenRange
from draftlane.gateway.requests import ReplyOptions
from draftlane.lanes.lane import Lane

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


class Formatter(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, options: ReplyOptions) -> None:
        self.options = options

    def choice(self, lane: Lane, tokens: TokenRange) -> Json:
        """For the whole reply, or one token of a stream."""
        index, start, end = tokens
        choice = {"index": index, **self._content(lane, lane.output.text(start, end), is_first=not start)}
        choice["logprobs"] = self._logprobs(lane, range(start, end)) if lane.output.has_logprobs else None
        choice["finish_reason"] = lane.output.finish_reason if end == lane.output_length else None
        if self.options.return_token_ids:
            choice["token_ids"] = lane.tokens(start, end)
        return choice

    def usage(self, lanes: Sequence[Lane]) -> Json:
        prompt_tokens = sum(lane.prompt_length for lane in lanes[:: self.options.n])
        completion_tokens = sum(lane.output_length for lane in lanes)
        drafts = {
            name: sum([getattr(lane.output, name) for lane in lanes]) for name in ("rounds", "drafted", "accepted")
        }
        if self.options.stream_options.include_draft_time:
            drafts["hidden_hold_ms"] = sum(lane.output.hidden_hold_ms for lane in lanes)
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        cached = {"cached_tokens": sum(lane.output.cached_tokens for lane in lanes[:: self.options.n])}
        details = {"prompt_tokens_details": cached, "drafts": drafts}
        return {**counts, "total_tokens": prompt_tokens + completion_tokens, **details}

    @abstractmethod
    def _content(self, lane: Lane, text: str, *, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, lane: Lane, indices: range) -> Json: ...


class ChatFormatter(Formatter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, lane: Lane, text: str, *, is_first: bool) -> Json:
        if not self.options.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"role": "assistant", "content": text} if is_first else {"content": text}}

    def _logprobs(self, lane: Lane, indices: range) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = lane.output.detokenizer.token_bytes.of(token)
            return {"token": _spelt(raw), "logprob": logprob, "bytes": list(raw)}

        content = (
            entry(*chosen) | {"top_logprobs": [entry(*pair) for pair in top]} for *top, chosen in _rows(lane, indices)
        )
        return {"content": content, "refusal": None}


class CompletionFormatter(Formatter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, lane: Lane, text: str, *, is_first: bool) -> Json:
        return {"text": _prompt_text(lane) + text if is_first and self.options.echo else text}

    def _logprobs(self, lane: Lane, indices: range) -> Json:
        bytes_of = lane.output.detokenizer.token_bytes.of
        return {
            "tokens": (_spelt(bytes_of(token)) for token in lane.tokens(indices.start, indices.stop)),
            "token_logprobs": (row[-1][1] for row in _rows(lane, indices)),
            "top_logprobs": ({_spelt(bytes_of(t)): logprob for t, logprob in row} for row in _rows(lane, indices)),
            "text_offset": lane.output.text_offsets[indices.start : indices.stop].tolist(),
        }


def _rows(lane: Lane, indices: range) -> Iterator[list[tuple[int, float]]]:
    """For each token, its alternatives and then itself, with their log-probabilities."""
    for index in indices:
        row, (token,) = lane.output.logprobs(index), lane.tokens(index, index + 1)
        yield [(each, max(logprob, _LEAST_LOGPROB)) for each, logprob in (*row.top, (token, row.logprob))]


def _spelt(raw: bytes) -> str:
    """A token that is not whole characters is written as OpenAI writes it, so that no two look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _prompt_text(lane: Lane) -> str:
    if isinstance(prompt := lane.request.prompt, str):
        return prompt
    data = lane.output.detokenizer.token_bytes.joined(lane.history.tokens[: lane.prompt_length])
    return utf_8_decode(data, "replace", not lane.output.detokenizer.continues_character)[0]
