"""The loss, and the steps that lower it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from draftlane_learner.training.lessons import Lesson, draw_excerpt
from draftlane_learner.training.soap import Soap
from draftlane_learner.training.student import Student
from draftlane_proto.samples import Sample
from draftlane_runtime.backend.select import choose_gpu
from draftlane_runtime.machine import usable_threads

SAMPLES_A_STEP = 6
ANCHORS_A_SAMPLE = 64

# A rate is this over the head's width, up to _MOST_RATE.
_RATE_FROM_NOTHING = 2.0
_RATE_OF_A_TRAINED_HEAD = 0.6
_MOST_RATE = 4e-3
_TOKEN_TABLES = re.compile(r"markov_w1|predecessor_codebook")  # each row is seldom used, so it takes larger steps
_TABLE_RATE_FACTOR = 5
_TOKEN_SCORES = re.compile("markov_w2")  # its rows are a vocabulary
_BETAS = 0.9, 0.95
# SOAP keeps six numbers for each weight and does much work on them, which pays for a small new head.
_MOST_SOAP_WEIGHTS = 2**26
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
        num_weights = sum(each.numel() for name, each in student.parameters.items() if _is_matrix(name, each))
        uses_soap = is_from_nothing and num_weights <= _MOST_SOAP_WEIGHTS
        rate = _RATE_FROM_NOTHING if is_from_nothing else _RATE_OF_A_TRAINED_HEAD
        self._peak_rate = min(_MOST_RATE, rate / student.stored.fusion.hidden_size)
        self.optimizers = _optimizers(student.parameters, decays=is_from_nothing, uses_soap=uses_soap)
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
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        torch.autograd.backward(loss)
        if torch.nn.utils.clip_grad_norm_(student.parameters.values(), 1.0).isfinite():
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = self._peak_rate * rate * group["factor"]
                optimizer.step()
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


def _is_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.dim() > 1 and not _TOKEN_TABLES.search(name)


def _optimizers(parameters: Mapping[str, Tensor], *, decays: bool, uses_soap: bool) -> list[torch.optim.Optimizer]:
    for_adam = []
    for_soap = []
    for name, parameter in parameters.items():
        is_matrix = _is_matrix(name, parameter)
        group = {
            "params": [parameter],
            "factor": _TABLE_RATE_FACTOR if _TOKEN_TABLES.search(name) else 1,
            "weight_decay": _WEIGHT_DECAY if decays and is_matrix else 0.0,
        }
        if uses_soap and is_matrix and len(parameter) > 1:
            for_soap.append(group | {"turns_rows": not _TOKEN_SCORES.search(name)})
        else:
            for_adam.append(group)
    adam = torch.optim.AdamW(for_adam, betas=_BETAS, fused=True)
    return [adam, Soap(for_soap, _BETAS)] if for_soap else [adam]


def _multiplies_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
