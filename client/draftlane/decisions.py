"""Questions with fixed candidate answers, and the choice that their probabilities make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.errors import InvalidRequestError
from draftlane_proto.sampling import check_integer

MAX_QUESTIONS = 1024
MAX_CANDIDATES = 256
MAX_CANDIDATE_LENGTH = 1024
THRESHOLD = 0.5
MIN_MASS = 0.01


@dataclass(frozen=True)
class Question:
    text: str
    candidates: Sequence[str]

    def __post_init__(self) -> None:
        if not (isinstance(self.text, str) and self.text.strip()):
            raise InvalidRequestError("a question must be text that is not blank")
        if isinstance(self.candidates, str) or not all(isinstance(c, str) and c.strip() for c in self.candidates):
            raise InvalidRequestError("the candidates must be a list of texts that are not blank")
        check_integer("the number of candidates", len(self.candidates), 1, MAX_CANDIDATES)
        check_integer("the length of a candidate", max(map(len, self.candidates)), 1, MAX_CANDIDATE_LENGTH)
        if repeated := [each for each in self.candidates if self.candidates.count(each) > 1]:
            raise InvalidRequestError(f"the candidate {repeated[0]!r} is given twice")


@dataclass(frozen=True, kw_only=True)
class Candidate:
    text: str
    token_ids: tuple[int, ...]
    logprob: float
    """That the answer begins with these tokens."""
    probability: float
    """Its share of the candidates' mass."""


@dataclass(frozen=True, kw_only=True)
class Decision:
    question: str
    choice: str | None
    reason: str | None
    """Why there is no choice."""
    mass: float
    """The probability that the answer begins with any of the candidates."""
    candidates: tuple[Candidate, ...]


def weigh(
    question: Question, tokens: Sequence[tuple[int, ...]], logprobs: Sequence[float], threshold: float, min_mass: float
) -> Decision:
    """An answer counts for the longest candidate that it begins with: "New York" adds nothing to "New"."""
    top = max(logprobs)
    weights = dict[tuple[int, ...], float]()
    for own, logprob in sorted(zip(tokens, logprobs, strict=True), reverse=True):  # a longer one before its beginning
        longer = math.fsum(weight for other, weight in weights.items() if other[: len(own)] == own)
        weights[own] = max(0.0, math.exp(logprob - top) - longer) if top > -math.inf else 1.0
    total = math.fsum(weights.values())
    candidates = tuple(
        Candidate(text=text, token_ids=own, logprob=logprob, probability=weights[own] / total)
        for text, own, logprob in zip(question.candidates, tokens, logprobs, strict=True)
    )
    best = max(candidates, key=lambda each: each.probability)
    mass = min(1.0, total * math.exp(top))
    reason = None
    if mass < min_mass:
        reason = f"the candidates hold {mass:.3g} of the probability, which is below {min_mass:g}"
    elif best.probability < threshold:
        reason = f"the likeliest candidate has {best.probability:.3g}, which is below {threshold:g}"
    choice = None if reason else best.text
    return Decision(question=question.text, choice=choice, reason=reason, mass=mass, candidates=candidates)
