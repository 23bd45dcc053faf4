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
from draftlane.text.reply_parser import ReplyParser
from draftlane.text.stops import StopFinder, StopStrings
from draftlane.text.tokenizer import PromptEncoder
from draftlane.text.tool_prompt import with_format_instructions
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
        shared_format = None  # only a chat's depends on its prompt
        for _, group in groupby(requests, key=lambda r: (id(r.prompt), id(r.stop), id(r.sampling), r.max_tokens)):
            first, *_ = choices = self._with_defaults(list(group))
            if lanes:
                await asyncio.sleep(0)  # many tiny prompts add up
            read = partial(self._read, first, shared_format)
            prompt, reply_format = await workers.run(owner, work_bytes(first), read)
            shared_format = None if first.is_chat else reply_format
            reserve(len(prompt) * len(choices))
            size = len(prompt) + (len(prompt) // 16 + len(first.sampling.logit_bias)) * len(choices)
            lanes += await workers.run(owner, size, partial(self._lanes, choices, prompt, reply_format))
        return lanes

    def tokens_of(self, request: Request, limit: int) -> list[int]:
        """A prompt of far more than `limit` tokens is refused without being read."""
        prompt = request.prompt
        keep = request.truncate_prompt_tokens
        if keep == -1:
            keep = max(1, self.info.max_model_len - (request.max_tokens or 1))
        terms: dict[str, Any] = {"add_special_tokens": request.add_special_tokens}
        terms["keep"] = keep if keep and keep <= limit else None
        if isinstance(prompt, str):
            tokens = self.encoder.encode(prompt, limit, **terms)
        elif len(tokens := [item for item in prompt if isinstance(item, int)]) < len(prompt):
            if len(messages := [item for item in prompt if isinstance(item, Message)]) < len(prompt):
                raise InvalidRequestError("a prompt must be text, a list of Message, or a list of token ids")
            if request.structured_output and request.chat.callable_tools and not request.chat.must_call:
                messages = with_format_instructions(messages, request.structured_output)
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

    def _read(self, request: Request, reply_format: ReplyFormat | None) -> tuple[list[int], ReplyFormat]:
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
        if not reply_format or request.is_chat:
            reply_format = ReplyFormat.of(request, tokens, self.encoder)
        if (reply_format.constraint.grammar and not info.grammar_engine) or (
            request.prompt_logprobs is not None and not info.scores_prompts
        ):
            raise InvalidRequestError(
                "this target serves no schemas, forced tools or prompt log-probabilities: see its version and its log"
            )
        return self.encoder.compact(tokens), reply_format

    def _lanes(self, choices: Sequence[Request], prompt: list[int], reply_format: ReplyFormat) -> list[Lane]:
        """The choices differ only in their numbers."""
        first = choices[0]
        info = self.info
        encoder = self.encoder
        token_bytes = self.encoder.token_bytes
        max_length = min(len(prompt) + (first.max_tokens or info.max_model_len), info.max_model_len)
        history = History(prompt)
        prompt_end = PromptEnd.of(prompt, token_bytes)
        stops = StopStrings(first.stop, encoder.controls, token_bytes.special_ids - reply_format.shown_ids)
        stop_token_ids = frozenset(first.stop_token_ids)
        keeps_stops = first.include_stop_str_in_output

        def lane(request: Request) -> Lane:
            name = f"{history.hash_before(len(prompt))} {request.choice}"
            output = Output(
                Detokenizer(token_bytes, prompt_end, shown_ids=reply_format.shown_ids),
                ReplyParser(reply_format, StopFinder(stops, keeps_stops=keeps_stops), name),
                eos_token_ids=() if first.ignore_eos else encoder.eos_token_ids,
                stop_token_ids=stop_token_ids,
                keeps_stops=keeps_stops,
            )
            grammar = reply_format.constraint.grammar
            return Lane(
                request, history.copy(), output, max_length=max_length, model=self.model, info=info, grammar=grammar
            )

        return list(map(lane, choices))


def work_bytes(request: Request) -> int:
    """A measure of the work in reading it."""
    if not request.is_chat:
        return request.schema_bytes + len(request.prompt)
    messages = [each for each in request.prompt if isinstance(each, Message)]
    num_items = len(messages) + sum(len(each.tool_calls) for each in messages)
    return request.schema_bytes + BYTES_PER_MESSAGE * num_items + sum(sum(map(len, each.texts)) for each in messages)
