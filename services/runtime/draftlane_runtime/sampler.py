"""Keyed sampling over rows of logits. There is no generator state: see csrc/sample.c."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.batch import RESULT, SETTINGS, InputBatch
from draftlane_runtime.backend.interface import Launch, round_up


def mask_bytes(vocabulary_size: int) -> int:
    return round_up(vocabulary_size, 32) // 8


@dataclass(slots=True)
class SampleRequest:
    """One lane's consecutive rows. The last chooses the token at `position`, the one before it the token before.

    Penalties find the earlier tokens in the pages of the row that made the logits.
    """

    sampling: Sampling
    position: int
    prompt_length: int
    rows: int = 1
    # From its first row's position on: a bit for each token that may be chosen. A mask stands in for `min_tokens`.
    masks: Sequence[bytes] = ()
    choices: int = 0  # how many of the likeliest tokens to list, whatever its sampling asks for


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
        self,
        inputs: InputBatch,
        logits: Tensor,
        *,
        token_pages: Tensor,
        eos_token_ids: Collection[int] = (),
        trace: Tensor | None = None,
    ) -> None:
        """See Program.sample."""
        self._inputs = inputs
        self._vocabulary_size = logits.shape[1]
        backend = inputs.backend
        self.results = inputs.on_device.results  # a row's first word is its token, or -1 if it is not finite
        bans = torch.tensor([token for token in eos_token_ids if token < self._vocabulary_size], dtype=torch.int32)
        self._program = backend.program(inputs.max_logit_rows, inputs.on_device.draw_count)
        self._program.sample(logits, inputs.on_device, token_pages, backend.vector(bans), trace)
        self._program.seal()

    def sample(self, lanes: Sequence[SampleRequest], after: Sequence[Launch] = ()) -> list[Choice | None]:
        """Samples the first rows of the logits, in one call with the pass that makes them, if that is given."""
        _, rows = launch = self.stage(lanes)
        (results,), _ = self._inputs.backend.run(self._inputs.finish([*after, launch], [self.results[:rows]]))
        samplings = [lane.sampling for lane in lanes for _ in range(lane.rows)]
        return [self.choice(results, row, sampling) for row, sampling in enumerate(samplings)]

    def stage(self, lanes: Sequence[SampleRequest]) -> Launch:
        indices: list[int] = []
        positions: list[int] = []
        for index, lane in enumerate(lanes):
            indices += [index] * lane.rows
            positions += range(lane.position + 1 - lane.rows, lane.position + 1)
        self._inputs.fill("settings", b"".join(map(self._settings, lanes)))
        self._inputs.fill("draw_lanes", indices)
        self._inputs.fill("draw_positions", positions)
        self._inputs.fill("draw_count", [len(positions)])
        return self._program, len(positions)

    def choice(self, results: NDArray[Any], row: int, sampling: Sampling) -> Choice | None:
        """Reads a row's choice from the `results` that a call has fetched. A row that is not finite gives None."""
        token, kept, margin, logprob, top_tokens, top_logprobs, runner_up = results[row].view(RESULT).item()
        count = max(0, self._top_count(sampling))
        top = tuple(zip(top_tokens[:count].tolist(), top_logprobs[:count].tolist(), strict=True))
        return None if token < 0 else Choice(token, kept, margin, logprob, top, runner_up)

    def top_choices(self, results: NDArray[Any], rows: Sequence[int], count: int) -> bytes:
        """Packs the likeliest tokens of each row, and then their log-probabilities. See `choices` in target.proto."""
        found = results[list(rows)].view(RESULT)[:, 0]
        _, _, _, _, tokens, logprobs, _ = (found[name] for name in RESULT.names or ())
        return np.concatenate([tokens[:, :count], logprobs[:, :count].view(np.int32)], 1).tobytes()

    def _settings(self, lane: SampleRequest) -> bytes:
        sampling = lane.sampling
        bias_start = 0
        bias_count = 0
        if sampling.logit_bias:
            biases = {token: bias for token, bias in sampling.logit_bias.items() if token < self._vocabulary_size}
            bias_start = self._inputs.append(list(biases))
            bias_count = len(biases)
            self._inputs.append(array("f", biases.values()).tobytes())
        first = lane.position + 1 - lane.rows
        mask_start = self._inputs.append(b"".join(lane.masks)) if lane.masks else 0
        return SETTINGS.pack(
            sampling.temperature,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            (sampling.seed or 0) % 2**64,
            sampling.top_k,
            lane.prompt_length,
            sampling.has_penalties,
            bias_start,
            bias_count,
            sampling.min_tokens and lane.prompt_length + sampling.min_tokens,
            max(self._top_count(sampling), min(lane.choices, self._vocabulary_size) or -1),
            mask_start,
            first,
            first + len(lane.masks),
            sampling.processed_logprobs,
        )

    def _top_count(self, sampling: Sampling) -> int:
        return -1 if sampling.logprobs is None else min(sampling.logprobs, self._vocabulary_size)
