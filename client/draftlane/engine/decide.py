"""Puts questions to a target, and to another if that one is lost."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from draftlane.chat.messages import Message
from draftlane.decisions import MAX_QUESTIONS, Decision, Question, weigh
from draftlane.engine.router import Router
from draftlane.engine.scoring import Continuation, Scoring
from draftlane.errors import IncompatibleServiceError, InvalidRequestError, ServiceUnavailableError
from draftlane.tasks import POLL_SECONDS
from draftlane.text.tokenizer import PromptEncoder
from draftlane.turns import Owner
from draftlane_proto.sampling import check_integer, check_range

_MOST_TARGETS = 3  # in case the questions are what brings each one down
_LEAST_WORK_BYTES = 2**12  # so that none is done on the event loop, where many small questions would add up


@dataclass(frozen=True, kw_only=True)
class DecisionTerms:
    """The options of a decision, which `Coordinator.decide` describes."""

    raw: bool
    threshold: float
    min_mass: float
    cache_salt: str
    model: str | None


async def decide(router: Router, context: str, questions: Sequence[Question], terms: DecisionTerms) -> list[Decision]:
    raw = terms.raw
    threshold = terms.threshold
    min_mass = terms.min_mass
    model = terms.model
    check_integer("the number of questions", len(questions), 1, MAX_QUESTIONS)
    check_range("threshold", threshold, 0, 1)
    check_range("min_mass", min_mass, 0, 1)
    tries = 0
    while True:
        loop = await router.choose_loop(model)
        assert loop
        target = loop.target
        model = target.model
        info = target.info
        encoder = target.encoder
        texts = []
        for question in questions:
            size = len(context) + len(question.text) + sum(map(len, question.candidates))
            work = partial(_texts, encoder, context, question, raw, info.max_context)
            texts.append(await router.workers.run(Owner(tenant=terms.cache_salt), max(_LEAST_WORK_BYTES, size), work))
        scoring = Scoring(target, loop.scheduler, cache_salt=terms.cache_salt, patience=router.patience)
        try:
            scores = iter(await scoring.run([text for each in texts for text in each]))
            break
        except (ServiceUnavailableError, IncompatibleServiceError):
            tries += 1
            if tries == _MOST_TARGETS:
                raise
            await asyncio.sleep(2 * POLL_SECONDS)  # so that the target's engine loop notices the loss too
    return [
        weigh(question, [text.tokens for text in own], [math.fsum(next(scores)) for _ in own], threshold, min_mass)
        for question, own in zip(questions, texts, strict=True)
    ]


def _texts(encoder: PromptEncoder, context: str, question: Question, raw: bool, max_context: int) -> list[Continuation]:
    """Tokenises the question's prompt, and each of its candidates as a continuation of that."""
    asked = "\n\n".join(filter(None, (context, question.text)))
    chat = [Message("user", f"{asked}\nAnswer with one of: {', '.join(question.candidates)}")]
    prompt = tuple(encoder.encode(asked if raw else chat, max_context))
    before = asked if raw else encoder.template.render(encoder.template.prepare(chat))
    space = " " if raw and not asked[-1].isspace() else ""
    endings = [encoder.encode_after(before, space + candidate, raw=raw) for candidate in question.candidates]
    if not all(endings) or len(set(endings)) < len(endings):
        raise InvalidRequestError(f"the tokenizer cannot tell the candidates of {question.text!r} apart")
    return [Continuation(prompt, ending) for ending in endings]
