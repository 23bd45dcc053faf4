"""From requests to lanes: tokenises each prompt off the event loop, and checks it against a target's limits."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from draftlane.chat.messages import Message
from draftlane.errors import InvalidRequestError, PromptTooLongError
from draftlane.lanes.lane import Lane
from draftlane.lanes.output import Output
from draftlane.lanes.workers import Workers
from draftlane.protocol import ServiceInfo
from draftlane.request import Request
from draftlane.text.detokenizer import Detokenizer, PromptEnd
from draftlane.text.reply_format import ReplyFormat
from draftlane.text.stops import StopStrings
from draftlane.text.tokenizer import PromptEncoder
from draftlane.turns import Owner
from draftlane_proto.history import History

BYTES_PER_MESSAGE = 256  # a template's work on one costs about as much as tokenising this much text


@dataclass(frozen=True)
class LaneFactory:
    """A target as it was at one moment, so that all of a job's lanes have one numerics id."""

    model: str
    info: ServiceInfo
    encoder: PromptEncoder

    async def open(
        self, requests: Sequence[Request], workers: Workers, owner: Owner, reserve: Callable[[int], None]
    ) -> list[Lane]:
        """`reserve` hears how many tokens some lanes will hold before they are made, and may refuse by raising.

        The requests differ in nothing but their prompts, sampling, stops and limits.
        """
        lanes: list[Lane] = []
        for _, group in groupby(requests, key=lambda r: (id(r.prompt), id(r.stop), id(r.sampling), r.max_tokens)):
            first, *_ = choices = self._with_defaults(list(group))
            if lanes:
                await asyncio.sleep(0)  # many tiny prompts add up
            prompt, reply_format = await workers.run(owner, work_bytes(first), partial(self._read, first))
            reserve(len(prompt) * len(choices))
            size = len(prompt) + (len(prompt) // 16 + len(first.sampling.logit_bias)) * len(choices)
            lanes += await workers.run(owner, size, partial(self._lanes, choices, prompt, reply_format))
        return lanes

    def tokens_of(self, request: Request, limit: int) -> list[int]:
        """A prompt of far more than `limit` tokens is refused without being read."""
        prompt, keep = request.prompt, request.truncate_prompt_tokens
        if keep == -1:
            keep = max(1, self.info.max_model_len - (request.max_tokens or 1))
        terms: dict[str, Any] = {"add_special_tokens": request.add_special_tokens}
        terms["keep"] = keep if keep and keep <= limit else None
        if isinstance(prompt, str):
            tokens = self.encoder.encode(prompt, limit, **terms)
        elif len(tokens := [item for item in prompt if isinstance(item, int)]) < len(prompt):
            if len(messages := [item for item in prompt if isinstance(item, Message)]) < len(prompt):
                raise InvalidRequestError("a prompt must be text, a list of Message, or a list of token ids")
            tokens = self.encoder.encode(messages, limit, request.chat, **terms)
        return tokens[-keep:] if keep else tokens

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.info.vocabulary_size:
            token = min(ids) if min(ids) < 0 else max(ids)
            raise InvalidRequestError(f"{name} token {token} is outside the vocabulary of {self.info.vocabulary_size}")

    def _with_defaults(self, choices: list[Request]) -> list[Request]:
        first = choices[0]
        if not (given := {name: v for name, v in self.encoder.defaults.items() if name in first.model_defaults}):
            return choices
        max_tokens = given.pop("max_tokens", None)
        values: dict[str, Any] = {name: int(v) if name == "top_k" else v for name, v in given.items()}
        terms: dict[str, Any] = {"sampling": replace(first.sampling, **values)}
        terms |= {"max_tokens": int(max_tokens)} if max_tokens else {}
        return [replace(each, **terms) for each in choices]

    def _read(self, request: Request) -> tuple[list[int], ReplyFormat]:
        info = self.info
        if not (tokens := self.tokens_of(request, info.max_model_len)):
            raise InvalidRequestError("the prompt is empty")
        if len(tokens) >= info.max_model_len:
            limit = (
                "the context of" if info.max_model_len == info.max_context else "the cache; the whole KV cache holds"
            )
            cause = f"the prompt has {len(tokens)} tokens, and with a reply it must fit {limit} {info.max_model_len}"
            raise PromptTooLongError(info.max_model_len, cause)
        for name, ids in (
            ("prompt", tokens),
            ("logit_bias", request.sampling.logit_bias),
            ("stop", request.stop_token_ids),
        ):
            self.check_ids(name, ids)
        reply_format = ReplyFormat.of(request, tokens, self.encoder)
        if (reply_format.grammar and not info.grammar_engine) or (
            request.prompt_logprobs is not None and not info.scores_prompts
        ):
            raise InvalidRequestError(
                "this target serves no schemas, forced tools or prompt log-probabilities: see its version and its log"
            )
        return self.encoder.compact(tokens), reply_format

    def _lanes(self, choices: Sequence[Request], prompt: list[int], reply_format: ReplyFormat) -> list[Lane]:
        """The choices differ only in their numbers."""
        first, info, encoder, token_bytes = choices[0], self.info, self.encoder, self.encoder.token_bytes
        max_length = min(len(prompt) + first.max_tokens, info.max_context) if first.max_tokens else info.max_model_len
        if max_length > info.cache_tokens and "max_tokens" in first.model_defaults:
            max_length = info.max_model_len
        if max_length > info.cache_tokens:
            cause = (
                f"the prompt and reply may need {max_length} tokens, and the whole KV cache holds {info.cache_tokens}"
            )
            raise PromptTooLongError(info.max_model_len, cause)
        history, prompt_end = History(prompt), PromptEnd.of(prompt, token_bytes)
        stops = StopStrings(first.stop, encoder.controls, token_bytes.special_ids - reply_format.shown_ids)
        eos_token_ids, stop_token_ids = (
            () if first.ignore_eos else encoder.eos_token_ids,
            frozenset(first.stop_token_ids),
        )

        def lane(request: Request) -> Lane:
            shown, keeps_stops = reply_format.shown_ids, request.include_stop_str_in_output
            detokenizer = Detokenizer(token_bytes, prompt_end, stops, shown_ids=shown, keeps_stops=keeps_stops)
            parser = reply_format.parser(f"{history.hash_before(len(prompt))} {request.choice}")
            output = Output(detokenizer, eos_token_ids, stop_token_ids, parser)
            terms: dict[str, Any] = {"max_length": max_length, "model": self.model, "grammar": reply_format.grammar}
            return Lane(request, history.copy(), output, info=info, **terms)

        return list(map(lane, choices))


def work_bytes(request: Request) -> int:
    """A measure of the work in reading it."""
    if not request.is_chat:
        return request.schema_bytes + len(request.prompt)
    messages = [each for each in request.prompt if isinstance(each, Message)]
    num_items = len(messages) + sum(len(each.tool_calls) for each in messages)
    return request.schema_bytes + BYTES_PER_MESSAGE * num_items + sum(sum(map(len, each.texts)) for each in messages)
