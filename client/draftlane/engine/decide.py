"""Puts questions to a target, and to another if that one is lost."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from draftlane.chat.messages import Message
from draftlane.chat.options import ChatOptions
from draftlane.decisions import MAX_QUESTIONS, Decision, Question, weigh
from draftlane.engine.router import Router
from draftlane.engine.scoring import Continuation, Scoring
from draftlane.errors import IncompatibleServiceError, InvalidRequestError, ServiceUnavailableError
from draftlane.replicas.target import TargetReplica
from draftlane.tasks import POLL_SECONDS
from draftlane.text.tokenizer import PromptEncoder
from draftlane.turns import Owner
from draftlane_proto.history import common_length
from draftlane_proto.sampling import check_integer, check_range

_MOST_TARGETS = 3  # in case the questions are what brings each one down
_LEAST_WORK_BYTES = 2**12  # so that none is done on the event loop, where many small questions would add up
_WITHOUT_THINKING = ChatOptions(template_kwargs={"enable_thinking": False})  # the answer has to come first


@dataclass(frozen=True, kw_only=True)
class DecisionTerms:
    """The options of a decision. `Coordinator.decide` describes the first five."""

    raw: bool
    threshold: float
    min_mass: float
    cache_salt: str
    model: str | None
    owner: Owner
    is_batch: bool = False
    on_prompt: Callable[[int], None] | None = None  # is told the tokens of each question, and may refuse by raising


@dataclass(frozen=True, kw_only=True)
class Decided:
    decisions: list[Decision]
    model: str
    served_name: str  # the adapter's, if there was one
    num_tokens: int  # in the tree of prompts and candidates, so what they share counts once
    cached_tokens: int


async def decide(
    router: Router, context: str | Sequence[Message], questions: Sequence[Question], terms: DecisionTerms
) -> Decided:
    check_integer("the number of questions", len(questions), 1, MAX_QUESTIONS)
    check_range("threshold", terms.threshold, 0, 1)
    check_range("min_mass", terms.min_mass, 0, 1)
    async with router.passage():
        return await _decide(router, context, questions, terms)


async def _decide(
    router: Router, context: str | Sequence[Message], questions: Sequence[Question], terms: DecisionTerms
) -> Decided:
    tries = 0
    adapter = None
    while True:
        loop = await router.choose_loop(terms.model)
        assert loop
        adapter = adapter or router.adapters.find(terms.model)
        terms = replace(terms, model=loop.target.model)
        loop = router.loop_for(loop.target.model, adapter)
        scoring = Scoring(
            loop.target,
            loop.scheduler,
            adapter=adapter,
            cache_salt=terms.cache_salt,
            owner=terms.owner,
            is_batch=terms.is_batch,
            patience=router.patience,
        )
        texts, num_tokens = await _tokenised(router, loop.target, context, questions, terms)
        try:
            scores = iter(await scoring.run([text for each in texts for text in each]))
            break
        except (ServiceUnavailableError, IncompatibleServiceError):
            tries += 1
            if tries == _MOST_TARGETS:
                raise
            await asyncio.sleep(2 * POLL_SECONDS)  # so that the target's engine loop notices the loss too
    decisions = []
    for question, own in zip(questions, texts, strict=True):
        logprobs = [math.fsum(next(scores)) for _ in own]
        decisions.append(weigh(question, [text.tokens for text in own], logprobs, terms.threshold, terms.min_mass))
    return Decided(
        decisions=decisions,
        model=loop.target.model,
        served_name=adapter.name if adapter else loop.target.model,
        num_tokens=num_tokens,
        cached_tokens=scoring.cached_tokens or 0,
    )


async def _tokenised(
    router: Router,
    target: TargetReplica,
    context: str | Sequence[Message],
    questions: Sequence[Question],
    terms: DecisionTerms,
) -> tuple[list[list[Continuation]], int]:
    """Returns each question's candidates, and the number of tokens that they all take."""
    encoder = target.encoder
    max_context = target.info.max_context
    context_size = len(context) if isinstance(context, str) else sum(sum(map(len, each.texts)) for each in context)
    texts: list[list[Continuation]] = []
    num_tokens = 0
    for question in questions:
        size = context_size + len(question.text) + sum(map(len, question.candidates))
        work = partial(_texts, encoder, context, question, terms.raw, max_context)
        own = await router.workers.run(terms.owner, max(_LEAST_WORK_BYTES, size), work)
        prompt = own[0].prompt
        candidate_tokens = sum(len(each.tokens) for each in own)
        if terms.on_prompt:
            terms.on_prompt(len(prompt) + candidate_tokens)
        num_shared = common_length(texts[0][0].prompt, prompt) if texts else 0
        num_tokens += len(prompt) - num_shared + candidate_tokens
        texts.append(own)
    return texts, num_tokens


def _texts(
    encoder: PromptEncoder, context: str | Sequence[Message], question: Question, raw: bool, max_context: int
) -> list[Continuation]:
    """Tokenises the question's prompt, and each of its candidates as a continuation of that."""
    earlier = [Message("user", context)] if isinstance(context, str) else list(context)
    last_words = earlier.pop().content if earlier and earlier[-1].role == "user" else ""
    asked = "\n\n".join(filter(None, (last_words, question.text)))
    chat = [*earlier, Message("user", f"{asked}\nAnswer with one of: {', '.join(question.candidates)}")]
    prompt = tuple(encoder.compact(encoder.encode(asked if raw else chat, max_context, _WITHOUT_THINKING)))
    before = asked if raw else encoder.template.render(encoder.template.prepare(chat, _WITHOUT_THINKING))
    space = " " if raw and not asked[-1].isspace() else ""
    endings = [encoder.encode_after(before, space + candidate, raw=raw) for candidate in question.candidates]
    if not all(endings) or len(set(endings)) < len(endings):
        raise InvalidRequestError(f"the tokenizer cannot tell the candidates of {question.text!r} apart")
    return [Continuation(prompt, ending) for ending in endings]
