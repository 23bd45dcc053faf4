"""Quantized weights in one form, between the formats that checkpoints use and the layouts that back ends do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

GROUP_UNIT = 32  # a group is a multiple of this many inputs


@dataclass(frozen=True, kw_only=True)
class Quantized:
    """A weight is (code - zero) * scale, or for FP8 the code's value times the scale."""

    kind: Literal["int4", "int8", "fp8"]
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zeros: Tensor | None = None  # uint8, like the scales. None if all are the middle code, 8 or 128
    group: int  # inputs that share a scale; 0 for all
    order: Tensor | None = None  # int32: the input that each column of `codes` is for, if they are not in order
    int8_inputs: bool = False  # the checkpoint was made for 8-bit activations
    dtype: torch.dtype  # of the model that was quantized

    def by_output(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros)


def join_nibbles(codes: Tensor) -> Tensor:
    """Two 4-bit codes to a byte, the first in its low half."""
    return codes[..., ::2] | codes[..., 1::2] << 4
