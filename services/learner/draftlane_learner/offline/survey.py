"""What one reading of the corpus says of how to set a head up."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from draftlane_learner.offline.corpus import Corpus
from draftlane_learner.training.lessons import choices_of, vectors_of
from draftlane_learner.training.trainer import count_tokens
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.samples import KEPT_BACK

_LEAST_TAP_SIZE = 1e-3  # beside the mean of all dimensions


@dataclass(frozen=True, kw_only=True)
class Survey:
    kept_back: list[str]
    num_anchors: dict[str, int]  # of each reply that is trained on
    token_counts: Tensor
    token_mass: Tensor  # the sum of each token's probabilities
    tap_scales: Tensor  # the reciprocal of each dimension's size

    @classmethod
    def of(cls, corpus: Corpus, vocabulary_size: int) -> "Survey":
        kept_back = []
        num_anchors = {}
        counts = count_tokens([], vocabulary_size)
        mass = np.zeros(vocabulary_size)
        squares = torch.zeros(())
        for name, sample in corpus.scan():
            if name.startswith(KEPT_BACK):
                kept_back.append(name)
                continue
            num_anchors[name] = len(sample.anchors)
            tokens, logprobs = choices_of(sample)
            np.add.at(mass, tokens, np.exp(logprobs))
            counts += count_tokens([sample], vocabulary_size)
            taps = torch.tensor(vectors_of(sample)[-len(sample.anchors) :]).view(torch.bfloat16)
            squares = squares + taps.float().square().sum(0)
        if not (kept_back and num_anchors):
            raise DraftlaneError(
                "the target has written too few replies to train on: raise --max-minutes, or add prompts"
            )
        sizes = (squares / sum(num_anchors.values())).sqrt()
        return cls(
            kept_back=kept_back,
            num_anchors=num_anchors,
            token_counts=counts,
            token_mass=torch.from_numpy(mass) + counts,
            tap_scales=1 / sizes.clamp(min=_LEAST_TAP_SIZE * float(sizes.mean())),
        )
