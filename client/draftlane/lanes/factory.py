"""From requests to lanes: tokenises each prompt off the event loop, and checks it against a target's limits."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from draftlane.chat.messages import Message
from draftlane.errors import InvalidRequestError, PromptTooLongError
from draftlane.lanes.adapter import Adapter
from draftlane.lanes.lane import Lane
from draftlane.lanes.output import Output
from draftlane.lanes.workers import Workers
from draftlane.protocol import ServiceInfo
from draftlane.request import Request
from draftlane.text.detokenizer import Detokenizer, PromptEnd
from draftlane.text.reply_format import ReplyFormat
from draftlane.text.reply_parser import ReplyParser
from draftlane.text.stops import StopFinder, StopStrings
from draftlane.text.system_turns import is_system
from draftlane.text.tokenizer import PromptEncoder
from draftlane.text.tool_prompt import with_format_instructions
from draftlane.turns import Owner
from draftlane_proto.history import History

BYTES_PER_MESSAGE = 256  # a template's work on one costs about as much as tokenising this much text
_REPLY_SHARE = 8  # dropping turns leaves one part in so many of the context free, or `max_tokens` if that is less


@dataclass(frozen=True)
class LaneFactory:
    """Makes lanes for a target as it was at one moment, so that all of a job's lanes have one numerics id."""

    model: str
    info: ServiceInfo
    encoder: PromptEncoder
    adapter: Adapter | None = None

    async def open(
        self, requests: Sequence[Request], workers: Workers, owner: Owner, reserve: Callable[[int], None]
    ) -> list[Lane]:
        """Makes a lane for each request. The requests may differ only in their prompts, sampling, stops and limits.

        `reserve` is told how many tokens some lanes will hold before they are made, and may refuse them by raising.
        """
        lanes: list[Lane] = []
        shared_format = None  # only a chat's depends on its prompt
        for _, group in groupby(requests, key=_identity):
            choices = self._with_defaults(list(group))
            first = choices[0]
            if lanes:
                await asyncio.sleep(0)  # many tiny prompts add up
            read = partial(self._read, first, shared_format)
            prompt, reply_format = await workers.run(owner, work_bytes(first), read)
            shared_format = None if first.is_chat else reply_format
            reserve(len(prompt) * len(choices))
            size = len(prompt) + (len(prompt) // 16 + len(first.sampling.logit_bias)) * len(choices)
            size += len(first.prediction)
            lanes += await workers.run(owner, size, partial(self._lanes, choices, prompt, reply_format))
        return lanes

    def tokens_of(self, request: Request, limit: int) -> list[int]:
        """Tokenises the request's prompt. One of far more than `limit` tokens is refused without being read."""
        prompt = request.prompt
        keep = request.truncate_prompt_tokens
        if keep == -1:
            keep = max(1, self.info.max_model_len - (request.max_tokens or 1))
        encode = partial(
            self.encoder.encode,
            add_special_tokens=request.add_special_tokens,
            keep=keep if keep and keep <= limit else None,
        )
        if isinstance(prompt, str):
            tokens = encode(prompt, limit)
        else:
            tokens = [item for item in prompt if isinstance(item, int)]
            if len(tokens) < len(prompt):
                tokens = encode(self._turns_that_fit(request), limit, request.chat)
        return tokens[-keep:] if keep else tokens

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.info.vocabulary_size:
            token = min(ids) if min(ids) < 0 else max(ids)
            raise InvalidRequestError(f"{name} token {token} is outside the vocabulary of {self.info.vocabulary_size}")

    def _turns_that_fit(self, request: Request) -> list[Message]:
        """The request's messages, less any oldest ones that it allows to be dropped and that leave no room."""
        if not request.chat.drops_oldest_turns:
            return _instructed(_messages_of(request), request)
        messages = _messages_of(request)
        starts = [0, *[index for index, message in enumerate(messages) if message.role == "user"][1:]]
        limit = self.info.max_model_len
        room = limit - min(request.max_tokens or limit, limit // _REPLY_SHARE)

        def turns_from(start: int) -> list[Message]:
            return _instructed([*filter(is_system, messages[:start]), *messages[start:]], request)

        def fits(start: int) -> bool:
            try:
                length = len(self.encoder.encode(turns_from(start), limit, request.chat))
            except PromptTooLongError:
                return False
            return length <= room if start else length < limit

        return turns_from(0 if fits(0) else starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])

    def _prediction_of(self, request: Request) -> list[int]:
        if not (request.prediction and request.draft):
            return []
        most = self.info.max_model_len
        return self.encoder.compact(self.encoder.encode_start(request.prediction, most))

    def _with_defaults(self, choices: list[Request]) -> list[Request]:
        """Fills in the model's own defaults for the fields that the caller left unset."""
        first = choices[0]
        given = {name: value for name, value in self.encoder.defaults.items() if name in first.model_defaults}
        if not given:
            return choices
        max_tokens = int(given.pop("max_tokens", 0)) or first.max_tokens
        values: dict[str, Any] = {name: int(value) if name == "top_k" else value for name, value in given.items()}
        sampling = replace(first.sampling, **values)
        return [replace(each, sampling=sampling, max_tokens=max_tokens) for each in choices]

    def _read(self, request: Request, reply_format: ReplyFormat | None) -> tuple[list[int], ReplyFormat]:
        """Tokenises and checks the prompt, and works out how its reply is to be constrained and parsed."""
        info = self.info
        tokens = self.tokens_of(request, info.max_model_len)
        if not tokens:
            raise InvalidRequestError("the prompt is empty")
        if len(tokens) >= info.max_model_len:
            limit = (
                "the context of" if info.max_model_len == info.max_context else "the cache; the whole KV cache holds"
            )
            cause = f"the prompt has {len(tokens)} tokens, and with a reply it must fit {limit} {info.max_model_len}"
            raise PromptTooLongError(len(tokens), info.max_model_len, cause)
        self.check_ids("prompt", tokens)
        self.check_ids("logit_bias", request.sampling.logit_bias)
        self.check_ids("stop", request.stop_token_ids)
        if not reply_format or request.is_chat:
            reply_format = ReplyFormat.of(request, tokens, self.encoder)
        if reply_format.constraint.grammar and not info.grammar_engine:
            raise InvalidRequestError("this target serves no schemas or forced tools, and its log says why")
        if request.sampling.processed_logprobs and not info.processes_logprobs:
            raise InvalidRequestError("this target gives no processed log-probabilities: upgrade it")
        return self.encoder.compact(tokens), reply_format

    def _lanes(self, choices: Sequence[Request], prompt: list[int], reply_format: ReplyFormat) -> list[Lane]:
        """Makes the lanes of one prompt, whose requests differ only in their choice numbers."""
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
        prediction = self._prediction_of(first)

        def lane(request: Request) -> Lane:
            name = f"{history.hash_before(len(prompt))} {request.choice}"
            output = Output(
                Detokenizer(token_bytes, prompt_end, shown_ids=reply_format.shown_ids),
                ReplyParser(reply_format, StopFinder(stops, keeps_stops=keeps_stops), name),
                eos_token_ids=frozenset() if first.ignore_eos else encoder.eos_token_ids,
                stop_token_ids=stop_token_ids,
                keeps_stops=keeps_stops,
            )
            grammar = reply_format.constraint.grammar
            return Lane(
                request,
                history.copy(),
                output,
                max_length=max_length,
                model=self.model,
                info=info,
                grammar=grammar,
                prediction=prediction,
                adapter=self.adapter,
            )

        return list(map(lane, choices))


def _identity(request: Request) -> tuple[int, int, int, int | None]:
    """The same for the choices of one prompt, which share these objects."""
    return id(request.prompt), id(request.stop), id(request.sampling), request.max_tokens


def _messages_of(request: Request) -> list[Message]:
    messages = [item for item in request.prompt if isinstance(item, Message)]
    if len(messages) < len(request.prompt):
        raise InvalidRequestError("a prompt must be text, a list of Message, or a list of token ids")
    return messages


def _instructed(messages: list[Message], request: Request) -> list[Message]:
    if request.structured_output and request.chat.callable_tools and not request.chat.must_call:
        return with_format_instructions(messages, request.structured_output)
    return messages


def work_bytes(request: Request) -> int:
    """Estimates the work of reading a request, as the bytes of plain text that would take as long to tokenise."""
    if not request.is_chat:
        return request.schema_bytes + len(request.prompt)
    messages = [each for each in request.prompt if isinstance(each, Message)]
    num_items = len(messages) + sum(len(each.tool_calls) for each in messages)
    return request.schema_bytes + BYTES_PER_MESSAGE * num_items + sum(sum(map(len, each.texts)) for each in messages)
