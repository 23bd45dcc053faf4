"""The samples that a learner holds. They are only ever in its memory."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from draftlane_proto.samples import Sample

_HELD_OUT_ONE_IN = 8
_MOST_HELD_OUT = 64
_OVERHEAD_BYTES = 1024  # of a sample's objects
_BYTES_A_BIAS = 128


def is_held_out(sample: Sample) -> bool:
    """It goes by the prompt, so that no prompt is both trained on and replayed, however often it is sent."""
    prompt = array("I", sample.tokens[: sample.prompt_length])
    return hashlib.sha256(prompt).digest()[0] % _HELD_OUT_ONE_IN == 0


def _size_of(sample: Sample) -> int:
    return sample.size_bytes + _OVERHEAD_BYTES + _BYTES_A_BIAS * len(sample.sampling.logit_bias)


@dataclass(repr=False)
class Samples:
    """One scope's, oldest first."""

    for_training: deque[Sample] = field(default_factory=deque)
    held_out: deque[Sample] = field(default_factory=deque)
    size_bytes: int = 0
    num_tokens: int = 0
    tokens_ever: int = 0  # that have come for training

    def add(self, sample: Sample) -> None:
        self.size_bytes += _size_of(sample)
        self.num_tokens += len(sample.anchors)
        if not is_held_out(sample):
            self.for_training.append(sample)
            self.tokens_ever += len(sample.anchors)
            return
        self.held_out.append(sample)
        if len(self.held_out) > _MOST_HELD_OUT:
            self._drop_from(self.held_out)

    def drop_oldest(self) -> None:
        has_too_many_held_out = len(self.held_out) * (_HELD_OUT_ONE_IN // 2) > len(self.for_training)
        self._drop_from(self.held_out if has_too_many_held_out else self.for_training)

    def _drop_from(self, samples: deque[Sample]) -> None:
        dropped = samples.popleft()
        self.size_bytes -= _size_of(dropped)
        self.num_tokens -= len(dropped.anchors)


def trim(all_samples: Iterable[Samples], most_bytes: int) -> None:
    """While there are too many, the scope that has most loses its oldest."""
    all_samples = list(all_samples)
    while sum(each.size_bytes for each in all_samples) > most_bytes:
        max(all_samples, key=lambda each: each.size_bytes).drop_oldest()
