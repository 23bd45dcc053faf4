"""From requests to lanes: tokenises each prompt off the event loop, and checks it against a target's limits."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from draftlane.errors import InvalidRequestError, PromptTooLongError
from draftlane.lanes.lane import Lane
from draftlane.lanes.output import Output
from draftlane.lanes.workers import Workers
from draftlane.protocol import ServiceInfo
from draftlane.request import Message, Request
from draftlane.text.detokenizer import Detokenizer, PromptEnd
from draftlane.text.stops import StopStrings
from draftlane.text.tokenizer import PromptEncoder
from draftlane_proto.history import History

_BYTES_PER_MESSAGE = 256  # a template's work on one costs about as much as tokenising this much text


@dataclass(frozen=True)
class LaneFactory:
    """A target as it was at one moment, so that all of a job's lanes have one numerics id."""

    model: str
    info: ServiceInfo
    encoder: PromptEncoder

    async def open(self, requests: Sequence[Request], workers: Workers, reserve: Callable[[int], None]) -> list[Lane]:
        """`reserve` hears how many tokens some lanes will hold before they are made, and may refuse by raising."""
        lanes: list[Lane] = []
        for _, group in groupby(requests, key=lambda r: (id(r.prompt), id(r.stop), id(r.sampling), r.max_tokens)):
            first, *_ = choices = list(group)
            if lanes:
                await asyncio.sleep(0)  # many tiny prompts add up
            prompt = await workers.run(_size_bytes(first), partial(self._tokens_of, first))
            reserve(len(prompt) * len(choices))
            size = len(prompt) + (len(prompt) // 16 + len(first.sampling.logit_bias)) * len(choices)
            lanes += await workers.run(size, partial(self._lanes, choices, prompt))
        return lanes

    def _tokens_of(self, request: Request) -> list[int]:
        prompt, info = request.prompt, self.info
        if isinstance(prompt, str):
            tokens = self.encoder.encode(prompt, info.max_model_len)
        elif len(tokens := [item for item in prompt if isinstance(item, int)]) < len(prompt):
            if len(messages := [item for item in prompt if isinstance(item, Message)]) < len(prompt):
                raise InvalidRequestError("a prompt must be text, a list of Message, or a list of token ids")
            tokens = self.encoder.encode(messages, info.max_model_len)
        if not tokens:
            raise InvalidRequestError("the prompt is empty")
        if len(tokens) >= info.max_model_len:
            limit = (
                "the context of" if info.max_model_len == info.max_context else "the cache; the whole KV cache holds"
            )
            raise PromptTooLongError(
                f"the prompt has {len(tokens)} tokens, and with a reply it must fit {limit} {info.max_model_len}"
            )
        for name, ids in (("prompt", tokens), ("logit_bias", request.sampling.logit_bias)):
            if ids and not 0 <= min(ids) <= max(ids) < info.vocabulary_size:
                token = min(ids) if min(ids) < 0 else max(ids)
                raise InvalidRequestError(f"{name} token {token} is outside the vocabulary of {info.vocabulary_size}")
        return self.encoder.compact(tokens)

    def _lanes(self, choices: Sequence[Request], prompt: list[int]) -> list[Lane]:
        """The choices have the same prompt, stop strings and limit."""
        first, info, encoder, token_bytes = choices[0], self.info, self.encoder, self.encoder.token_bytes
        max_length = min(len(prompt) + first.max_tokens, info.max_context) if first.max_tokens else info.max_model_len
        if max_length > info.cache_tokens:
            raise PromptTooLongError(
                f"the prompt and reply may need {max_length} tokens, and the whole KV cache holds {info.cache_tokens}"
            )
        history, prompt_end = History(prompt), PromptEnd.of(prompt, token_bytes)
        stops = StopStrings(first.stop, encoder.controls, token_bytes.special_ids)
        return [
            Lane(
                request,
                history.copy(),
                Output(
                    Detokenizer(token_bytes, prompt_end, stops), () if request.ignore_eos else encoder.eos_token_ids
                ),
                max_length=max_length,
                model=self.model,
                numerics_id=info.numerics_id,
            )
            for request in choices
        ]


def _size_bytes(request: Request) -> int:
    prompt = request.prompt
    if isinstance(prompt, str) or not (prompt and isinstance(prompt[0], Message)):
        return len(prompt)
    return sum(_BYTES_PER_MESSAGE + len(m.content) + len(m.name or "") for m in prompt if isinstance(m, Message))
