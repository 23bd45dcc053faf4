"""The loss, and the steps that lower it."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from draftlane_learner.training.lessons import Lesson, draw_excerpt
from draftlane_learner.training.student import Student
from draftlane_proto.samples import Sample
from draftlane_runtime.backend.select import choose_gpu
from draftlane_runtime.machine import usable_threads

SAMPLES_A_STEP = 6
ANCHORS_A_SAMPLE = 64

# A rate is this over the head's width, up to _MOST_RATE.
_RATE_FROM_NOTHING = 1.5
_RATE_OF_A_TRAINED_HEAD = 0.6
_MOST_RATE = 4e-3
_TOKEN_TABLES = re.compile(r"markov_w1|predecessor_codebook")  # each row is seldom used, so it takes larger steps
_TABLE_RATE_FACTOR = 5
_WEIGHT_DECAY = 0.1  # only from nothing, since it would wear away what a trained head knows of other traffic
_LEAST_OVERLAP = 0.02  # so that a draft which is nowhere near right does not decide a step
_LEAST_REACH = 0.3  # of a draft's weight, beside that of the draft before it


def choose_device(device: str, threads: int | None) -> torch.device:
    """`device` is auto, cpu, cuda or cuda:N."""
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_threads()))
    gpu = choose_gpu(device, 0)
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


def count_tokens(samples: Sequence[Sample], vocabulary_size: int) -> Tensor:
    counts = np.zeros(vocabulary_size, np.int64)
    for sample in samples:
        np.add.at(counts, np.asarray(sample.tokens[sample.prompt_length :]), 1)
    return torch.from_numpy(counts)


class Trainer:
    def __init__(self, student: Student, *, is_from_nothing: bool) -> None:
        self._student = student
        width = student.stored.fusion.hidden_size
        self._peak_rate = min(_MOST_RATE, (_RATE_FROM_NOTHING if is_from_nothing else _RATE_OF_A_TRAINED_HEAD) / width)
        groups = []
        for name, parameter in student.parameters.items():
            is_table = bool(_TOKEN_TABLES.search(name))
            decay = _WEIGHT_DECAY if is_from_nothing and parameter.dim() > 1 and not is_table else 0.0
            groups.append(
                {"params": [parameter], "factor": _TABLE_RATE_FACTOR if is_table else 1, "weight_decay": decay}
            )
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._in_bf16 = _multiplies_bf16(student.device)

    def step(self, samples: Sequence[Sample], random: np.random.Generator, *, rate: float, focus: float) -> float:
        """Trains on some anchors of each sample, and returns the share of first drafts that would have been accepted.

        `rate` is a share of the peak learning rate. As `focus` goes from 0 to 1, the loss turns from cross-entropy to
        the chance of acceptance, which gives up on what a small head cannot learn.
        """
        student = self._student
        excerpts = [draw_excerpt(sample, ANCHORS_A_SAMPLE, random) for sample in samples]
        lesson = Lesson.of(excerpts, student.depth, student.device)
        with torch.autocast(student.device.type, torch.bfloat16, enabled=self._in_bf16):
            scores = student.scores(lesson)
        loss, acceptance = self._loss(scores.float(), lesson, focus)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        for group in self.optimizer.param_groups:
            group["lr"] = self._peak_rate * rate * group["factor"]
        if torch.nn.utils.clip_grad_norm_(student.parameters.values(), 1.0).isfinite():
            self.optimizer.step()
        return float(acceptance)

    def _loss(self, scores: Tensor, lesson: Lesson, focus: float) -> tuple[Tensor, Tensor]:
        ids = self._student.token_ids
        logits, confidences = torch.split(scores, [len(ids), scores.shape[2] - len(ids)], 2)
        by_token = ids.new_full((self._student.stored.config.family.config.vocabulary_size,), -1)
        columns = by_token.index_put((ids,), torch.arange(len(ids), device=ids.device))[lesson.wanted_tokens]
        wanted = lesson.wanted_chances * (columns >= 0)
        logprobs = logits.log_softmax(2).gather(2, columns.clamp(min=0))
        overlap = torch.minimum(logprobs.exp(), wanted).sum(2)  # the chance of acceptance
        cross_entropy = -(wanted * logprobs).sum(2)
        losses = (1 - focus) * cross_entropy - focus * (overlap + _LEAST_OVERLAP).log()
        overlap = overlap.detach().clamp(max=1)
        if confidences.shape[2]:
            losses = losses + binary_cross_entropy_with_logits(confidences[..., 0], overlap, reduction="none")
        # A draft counts as far as those before it would let the target reach it.
        reach = pad(_LEAST_REACH + (1 - _LEAST_REACH) * overlap[:, :-1], (1, 0), value=1).cumprod(1)
        weights = reach * lesson.is_in_reply
        return (weights * losses).sum() / weights.sum(), overlap[:, 0].mean()


def _multiplies_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
