"""Keyed sampling over rows of logits. There is no generator state: see csrc/sample.c."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from draftlane_proto.sampling import MAX_DEPTH, Sampling
from draftlane_runtime.backend.batch import RESULT, SETTINGS, InputBatch
from draftlane_runtime.backend.interface import Launch


@dataclass(frozen=True)
class SampleRequest:
    """One lane's consecutive rows. The last sees all of `tokens`, the one before it all but one, and so on."""

    sampling: Sampling
    tokens: Sequence[int]
    prompt_length: int
    rows: int = 1


@dataclass(frozen=True)
class Choice:
    token: int
    kept: int  # how many tokens passed the filters
    margin: float  # by which its noise-added score beat the next best
    logprob: float  # meaningful only if log-probabilities were asked for
    top: tuple[tuple[int, float], ...]
    runner_up: int = field(repr=False)  # the next best, or the token itself if there is none. It decides no reply.


class Sampler:
    def __init__(
        self, inputs: InputBatch, logits: Tensor, eos_token_ids: Collection[int], trace: Tensor | None = None
    ) -> None:
        """For `trace`, see Program.sample."""
        self._inputs, self._vocabulary_size, backend = inputs, logits.shape[1], inputs.backend
        self.results = backend.buffer(inputs.max_rows, RESULT.itemsize // 4)
        self._results = self.results.host.numpy().reshape(-1).view(RESULT)
        bans = torch.tensor([token for token in eos_token_ids if token < self._vocabulary_size], dtype=torch.int32)
        self._program = backend.program(inputs.max_rows, inputs.logit_count.device)
        self._program.sample(logits, inputs.on_device, backend.vector(bans), self.results.device, trace)
        self._program.seal()

    def sample(self, lanes: Sequence[SampleRequest], after: Sequence[Launch] = ()) -> list[Choice | None]:
        """Samples the first rows of the logits, in one call with the pass that makes them, if that is given.

        A row that is not finite gives None.
        """
        _, rows = launch = self.stage(lanes)
        self._inputs.run([*after, launch], self.results[:rows])
        alternatives = [max(0, self._top_count(lane.sampling)) for lane in lanes for _ in range(lane.rows)]
        return [self._choice(row, count) for row, count in enumerate(alternatives)]

    def stage(self, lanes: Sequence[SampleRequest]) -> Launch:
        inputs = self._inputs
        inputs.fill(inputs.settings, [self._settings(lane) for lane in lanes], SETTINGS)
        inputs.fill(inputs.draw_lanes, [index for index, lane in enumerate(lanes) for _ in range(lane.rows)])
        positions = [len(lane.tokens) - back for lane in lanes for back in reversed(range(lane.rows))]
        inputs.fill(inputs.draw_positions, positions)
        inputs.fill(inputs.logit_count, [len(positions)])
        return self._program, len(positions)

    def _settings(self, lane: SampleRequest) -> tuple[float, ...]:
        sampling, history_start, bias_start = lane.sampling, -1, 0
        if sampling.has_penalties:
            history_start = self._inputs.append(lane.tokens, spare=MAX_DEPTH)
        if biases := {token: bias for token, bias in sampling.logit_bias.items() if token < self._vocabulary_size}:
            bias_start = self._inputs.append(list(biases))
            self._inputs.append(np.array(list(biases.values()), np.float32).view(np.int32))
        ban_until = lane.prompt_length + sampling.min_tokens if sampling.min_tokens else 0
        return (
            *(sampling.temperature, sampling.top_p, sampling.min_p),
            *(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
            *((sampling.seed or 0) % 2**64, sampling.top_k, lane.prompt_length, history_start),
            *(bias_start, len(biases), ban_until, self._top_count(sampling)),
        )

    def _top_count(self, sampling: Sampling) -> int:
        return -1 if sampling.logprobs is None else min(sampling.logprobs, self._vocabulary_size)

    def _choice(self, row: int, alternatives: int) -> Choice | None:
        token, kept, margin, logprob, top_tokens, top_logprobs, runner_up = self._results[row].item()
        top = tuple(zip(top_tokens[:alternatives].tolist(), top_logprobs[:alternatives].tolist(), strict=True))
        return None if token < 0 else Choice(token, kept, margin, logprob, top, runner_up)
