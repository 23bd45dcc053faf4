"""Sampling settings and their valid ranges, checked the same way at both ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from draftlane_proto.errors import InvalidRequestError

MAX_DEPTH = 64
FIXED_DEPTH = 4  # the fixed policy's default, at which a trainer judges its heads
MAX_RUN_AHEAD = 1024  # passes
MAX_GUESSES = 4  # for one ending of a window
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
_MAX_COUNT = 2**31 - 1


def check_range(name: str, value: float, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """Require a finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, int | float) and low <= value <= high and value != math.inf and not (above and value == low):
        return
    upper = "finite" if high == math.inf else f"at most {high}"
    raise InvalidRequestError(f"{name} must be {'above' if above else 'at least'} {low} and {upper}, not {value!r}")


def check_integer(name: str, value: int, low: int, high: int = _MAX_COUNT) -> None:
    if not isinstance(value, int):
        raise InvalidRequestError(f"{name} must be a whole number, not {value!r}")
    check_range(name, value, low, high)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The defaults are greedy, with every filter and penalty off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    """Any signed or unsigned 64-bit integer. If missing, one is drawn for the request."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    """Divides the logits of tokens in the prompt or the output."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    """No end-of-text token is chosen, and no stop string matched, within this many output tokens."""
    logprobs: int | None = None
    """If set, each token comes with its log-probability and those of this many likeliest tokens."""
    processed_logprobs: bool = False
    """Whether those are of the distribution that the token was drawn from, after every setting and any grammar.
    Otherwise they are the model's own."""

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0)
        check_integer("top_k", self.top_k, 0)
        check_range("top_p", self.top_p, 0, 1, above=True)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0, above=True)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_integer("min_tokens", self.min_tokens, 0)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        check_integer("the number of logit_bias entries", len(self.logit_bias), 0, MAX_LOGIT_BIASES)
        for token, bias in self.logit_bias.items():
            check_integer("a logit_bias token id", token, 0)
            check_range(f"logit_bias[{token}]", bias, -100, 100)

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
