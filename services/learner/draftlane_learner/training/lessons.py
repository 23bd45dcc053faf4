"""Turns samples into the tensors of one training step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_proto.samples import NUM_CHOICES, Sample

_ANCHOR_SPAN = 256  # one sample's anchors in a step lie this close together, so that they share their context
_CONTEXT = 1024  # the positions that a head sees before the first of them
# A head that is taught a sharper distribution finds the likeliest token more often.
_LEAST_TEMPERATURE = 0.6
_SHARE_OF_CHOSEN = 0.1  # of what is taught at a position, for the token that the reply has there


class Excerpt(NamedTuple):
    sample: Sample
    anchors: NDArray[np.int64]  # in order

    @property
    def context(self) -> range:
        return range(max(self.sample.first, int(self.anchors[0]) - _CONTEXT), int(self.anchors[-1]))


def draw_excerpt(sample: Sample, count: int, random: np.random.Generator) -> Excerpt:
    anchors = sample.anchors
    start = random.integers(max(1, len(anchors) - _ANCHOR_SPAN + 1))
    nearby = np.array(anchors[start : start + _ANCHOR_SPAN])
    return Excerpt(sample, np.sort(random.permutation(nearby)[:count]))


def vectors_of(sample: Sample) -> NDArray[np.int16]:
    """The bits of its features, with a row for each position."""
    return np.frombuffer(sample.features, np.int16).reshape(len(sample.tokens) - 1 - sample.first, -1)


def choices_of(sample: Sample) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """The likeliest tokens at each place in its reply, and their log-probabilities."""
    words = np.frombuffer(sample.choices, np.int32).reshape(-1, 2, NUM_CHOICES)
    return words[:, 0], words[:, 1].view(np.float32)


@dataclass(frozen=True, kw_only=True, repr=False)
class Lesson:
    """Several excerpts, end to end. An anchor is a lane's last token, from which a head drafts."""

    num_anchors: Sequence[int]  # of each excerpt, like the next
    num_context: Sequence[int]
    # These have a row for each position of context.
    vectors: Tensor
    context_positions: Tensor
    following_tokens: Tensor
    # These have a row for each anchor, and most a column for each draft.
    anchors: Tensor
    latest_rows: Tensor  # of the context, just before the anchor
    previous_tokens: Tensor  # before each draft, as the reply has them
    is_in_reply: Tensor
    wanted_tokens: Tensor  # with one more dimension, like the next
    wanted_chances: Tensor

    @classmethod
    def of(cls, excerpts: Sequence[Excerpt], depth: int, device: torch.device) -> "Lesson":
        num_context = [len(each.context) for each in excerpts]
        parts = [_arrays(each, depth) for each in excerpts]
        joined = {
            name: torch.from_numpy(np.concatenate([each[name] for each in parts])).to(device) for name in parts[0]
        }
        num_anchors = [len(each.anchors) for each in excerpts]
        first_rows = np.repeat(np.cumsum([0, *num_context[:-1]]), num_anchors)
        joined["latest_rows"] += torch.from_numpy(first_rows).to(device)
        joined["vectors"] = joined["vectors"].view(torch.bfloat16).float()
        return cls(num_anchors=num_anchors, num_context=num_context, **joined)


def _arrays(excerpt: Excerpt, depth: int) -> dict[str, NDArray[Any]]:
    sample, anchors = excerpt
    tokens = np.asarray(sample.tokens, np.int64)
    context = np.array(excerpt.context)
    drafted = anchors[:, None] + 1 + np.arange(depth)
    within = np.minimum(drafted, len(tokens) - 1)
    wanted_tokens, wanted_chances = _wanted(sample, tokens[within], within - sample.prompt_length)
    return {
        "vectors": vectors_of(sample)[context - sample.first],
        "context_positions": context,
        "following_tokens": tokens[context + 1],
        "anchors": anchors,
        "latest_rows": anchors - 1 - context[0],
        "previous_tokens": tokens[within - 1],
        "is_in_reply": drafted == within,
        "wanted_tokens": wanted_tokens,
        "wanted_chances": wanted_chances,
    }


def _wanted(sample: Sample, chosen: NDArray[Any], places: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distribution to teach at these places in the reply, over the target's top choices.

    Where a grammar, a bias or a penalty has overruled those, it is the chosen token alone.
    """
    tokens, logprobs = (each[places] for each in choices_of(sample))
    temperature = sample.sampling.temperature
    chances = np.exp((logprobs - logprobs[..., :1]) / min(1.0, max(_LEAST_TEMPERATURE, temperature)))
    chances /= chances.sum(-1, keepdims=True)
    is_chosen = tokens == chosen[..., None]
    is_overruled = ~(is_chosen.any(-1) if temperature else is_chosen[..., 0])
    chances = (1 - _SHARE_OF_CHOSEN) * chances + _SHARE_OF_CHOSEN * is_chosen
    chances[is_overruled] = np.arange(NUM_CHOICES) == 0
    tokens[is_overruled] = chosen[is_overruled, None]
    return tokens.astype(np.int64), chances.astype(np.float32)
