"""/v1/decisions: OpenAI's questions about one input, answered by scoring every candidate in full."""

import json
import math
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from draftlane.chat.messages import Message
from draftlane.decisions import MAX_CANDIDATES, MAX_QUESTIONS, Decision, Question
from draftlane.engine.decide import Decided, DecisionTerms
from draftlane.errors import InvalidRequestError
from draftlane.gateway.access import record_of
from draftlane.gateway.admission import Admission
from draftlane.gateway.body import ANY, Body, length_of, require_at_most
from draftlane.gateway.chat_requests import check_chat_sizes
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Json
from draftlane.gateway.reception import Reception
from draftlane.gateway.responses_items import Content, Input, conversation_of, text_of
from draftlane.gateway.responses_tools import Toolbox
from draftlane.gateway.visit import Visit
from draftlane.gateway.writer import JSON_HEADERS, BodyWriter, json_parts

_PARSED_BYTES_A_BYTE = 32
_BYTES_PER_TOKEN = 20


class Choice(Body):
    value: str | bool
    description: str = ""


class Level(Body):
    label: str
    description: str = ""


class AskedQuestion(Body):
    type: Literal["predicate", "choice", "score"]
    name: str | None = None
    instructions: Content
    choices: Annotated[list[Choice], Field(fail_fast=True, max_length=MAX_CANDIDATES)] = []
    levels: Annotated[list[Level], Field(fail_fast=True, max_length=MAX_CANDIDATES)] = []

    def question(self) -> Question:
        text = text_of(self.instructions)
        if self.type == "predicate":
            return Question(text, ["Yes", "No"])
        if self.type == "choice":
            has_booleans = any(isinstance(each.value, bool) for each in self.choices)  # then "true" must be quoted
            spell = partial(json.dumps, ensure_ascii=False) if has_booleans else str
            options = [(spell(each.value), each.description) for each in self.choices]
        else:
            options = [(each.label, each.description) for each in self.levels]
        if len(options) < 2:
            raise InvalidRequestError(f"it needs at least two {'choices' if self.type == 'choice' else 'levels'}")
        notes = [f"{candidate}: {description}" for candidate, description in options if description]
        return Question("\n".join([text, *notes]), [candidate for candidate, _ in options])

    def answer(self, decision: Decision) -> Json:
        shares = [candidate.probability for candidate in decision.candidates]
        head = {"type": self.type, "name": self.name}
        if self.type == "predicate":
            return {**head, "probability": shares[0]}
        options: list[Json]
        if self.type == "choice":
            options = [{"value": each.value} for each in self.choices]
            own: Json = {"choice": self.choices[shares.index(max(shares))].value}
        else:
            options = [{"value": index, "label": each.label} for index, each in enumerate(self.levels)]
            own = {"score": math.fsum(index * share for index, share in enumerate(shares))}
        probabilities = [option | {"probability": share} for option, share in zip(options, shares, strict=True)]
        return {**head, **own, "confidence": max(shares), "probabilities": probabilities}


class DecisionsBody(Body):
    harmless = {"prompt_cache_options": ANY}
    model: str | None = Field(None, max_length=4096)
    input: Input
    questions: Annotated[list[AskedQuestion], Field(fail_fast=True, min_length=1)]
    cache_salt: str = Field("", max_length=1024)
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        require_at_most(MAX_QUESTIONS, length_of(fields.get("questions")), "questions", "questions")
        check_chat_sizes(fields, "input")


class _Parsed(NamedTuple):
    body: DecisionsBody
    size_bytes: int
    context: list[Message]
    questions: list[Question]
    salt: str


class Deciding:
    """The endpoint. It is an ASGI app, so that its work ends when its client leaves."""

    def __init__(self, admission: Admission, reception: Reception) -> None:
        self._admission = admission
        self._reception = reception

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission = self._admission
        visit = self._reception.user(HttpRequest(scope, receive))
        quota = admission.quota_of(visit)
        with quota.request(), visit.account_in(admission.requests) as account:
            parsed = await admission.read(visit, partial(self._parse, visit))
            account.owner = visit.owner
            account.reserve(_PARSED_BYTES_A_BYTE * parsed.size_bytes)
            terms = DecisionTerms(
                raw=False,
                threshold=0,
                min_mass=0,
                cache_salt=parsed.salt,
                model=self._reception.choose_model(visit, parsed.body.model),
                owner=visit.owner,
                is_batch=visit.caller.policy.batch,
                on_prompt=lambda num_tokens: account.reserve(_BYTES_PER_TOKEN * num_tokens),
            )
            writer = BodyWriter(send, JSON_HEADERS, admission.writing_turns, visit.owner)
            async with visit.while_wanted():
                decided = await admission.engine.decide(parsed.context, parsed.questions, terms)
                quota.spend(decided.num_tokens - decided.cached_tokens)
                self._count(visit, decided)
                await writer.write(json_parts(_reply(parsed.body, decided)))
            await writer.flush(last=True)

    def _parse(self, visit: Visit, content: bytes) -> _Parsed:
        body = DecisionsBody.parse(content)
        questions = []
        for index, asked in enumerate(body.questions):
            try:
                questions.append(asked.question())
            except InvalidRequestError as error:
                raise ApiError(400, f"questions[{index}]: {error}", param=f"questions[{index}]") from None
        identifiers = body.user, body.safety_identifier, body.prompt_cache_key
        salt = self._reception.choose_tenant(visit, identifiers, body.cache_salt)
        return _Parsed(body, len(content), conversation_of(body.input, Toolbox([])), questions, salt)

    def _count(self, visit: Visit, decided: Decided) -> None:
        record = record_of(visit.request.scope)
        record.model = decided.model
        record.prompt_tokens = decided.num_tokens
        record.cached_tokens = decided.cached_tokens
        metrics = self._admission.metrics.of(decided.model)
        metrics.count_prompt(record.key_name, decided.num_tokens, decided.cached_tokens)


def _reply(body: DecisionsBody, decided: Decided) -> Json:
    usage = {
        "input_tokens": decided.num_tokens,
        "input_tokens_details": {"cached_tokens": decided.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": decided.num_tokens,
    }
    answers = map(AskedQuestion.answer, body.questions, decided.decisions)
    return {"model": decided.served_name, "answers": answers, "usage": usage}
