"""Weights on a GPU: [outputs, inputs], padded with zeros to whole tiles. Quantized ones are widened in registers."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from draftlane_runtime.backend.gpu.launch import jit
from draftlane_runtime.backend.interface import Matrix, round_up
from draftlane_runtime.backend.quantized import Quantized, join_nibbles

COLUMNS = 64  # weights are padded to a multiple of this
DEPTH_BY_ITEM_SIZE = {2: 128, 4: 16}  # and of this
_INT8_GROUP = 128


@dataclass(frozen=True, kw_only=True)
class Tiled(Matrix):
    kind: str = ""  # as in Quantized, if it is

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1] * (2 if self.kind == "int4" else 1)

    @property
    def constants(self) -> dict[str, object]:
        """What a kernel passes on to `load_weights`."""
        groups = 0 if self.scales is None else self.scales.shape[1]
        return {"KIND": self.kind, "GROUP": self.group, "GROUPS": groups, "STRIDE": self.data.shape[1]}


def quantize(weight: Tensor) -> Quantized:
    """Quantizes a weight to int8. The scales are fp32, since an fp16 weight's could be too small for fp16."""
    codes = torch.empty(len(weight), round_up(weight.shape[1], _INT8_GROUP), dtype=torch.uint8, device=weight.device)
    scales = codes.new_empty(len(codes), codes.shape[1] // _INT8_GROUP, dtype=torch.float32)
    for part, its_codes, its_scales in zip(*(torch.split(each, 4096) for each in (weight, codes, scales)), strict=True):
        groups = torch.unflatten(pad(part.float(), (0, -part.shape[1] % _INT8_GROUP)), 1, (-1, _INT8_GROUP))
        its_scales.copy_((groups.abs().amax(2) / 127).clamp(min=torch.finfo(torch.float32).tiny))
        its_codes.copy_(((groups / its_scales[..., None]).round() + 128).flatten(1))
    return Quantized(kind="int8", codes=codes, scales=scales, group=_INT8_GROUP, dtype=weight.dtype)


def tile(weight: Tensor | Quantized, bias: Tensor | None, place: torch.device, *, gated: bool) -> Tiled:
    """Lays a weight out for the kernels. If it is gated, each gate output is followed by its up output."""

    def placed(by_output: Tensor, width: int) -> Tensor:
        by_output = torch.stack(by_output.chunk(2), 1).flatten(0, 1) if gated else by_output
        padded = torch.zeros(round_up(len(by_output), COLUMNS), width, dtype=by_output.dtype, device=place)
        padded[: len(by_output), : by_output.shape[1]] = by_output
        return padded

    bias = None if bias is None else placed(bias.float()[:, None], 1)[:, 0]
    if isinstance(weight, Tensor):
        inputs = round_up(weight.shape[1], DEPTH_BY_ITEM_SIZE[weight.itemsize])
        return Tiled(placed(weight, inputs), weight.dtype, bias=bias, gated=gated)
    codes = weight.codes
    inputs = round_up(weight.codes.shape[1], max(DEPTH_BY_ITEM_SIZE.values()))
    groups = -(-inputs // (group := weight.group or inputs))
    return Tiled(
        placed(join_nibbles(pad(codes, (0, codes.shape[1] % 2))), inputs // 2)
        if weight.kind == "int4"
        else placed(codes, inputs),
        weight.dtype,
        bias=bias,
        gated=gated,
        scales=placed(weight.scales, groups),
        zeros=None if weight.zeros is None else placed(weight.zeros, groups),
        order=None if weight.order is None else weight.order.to(place),
        group=group,
        kind=weight.kind,
    )


@jit
def _by_group(
    values: tl.tensor, first: tl.tensor, GROUP: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr
) -> Any:
    """Loads each value once, and spreads it over its inputs."""
    if GROUP % DEPTH == 0:
        spread = tl.load(values + first // GROUP)
    else:
        RUN: tl.constexpr = GROUP & -GROUP
        runs = tl.load(values + ((first + tl.arange(0, DEPTH // RUN) * RUN) // GROUP)[None, :])
        spread = tl.reshape(tl.broadcast_to(runs[:, :, None], OUTPUTS, DEPTH // RUN, RUN), OUTPUTS, DEPTH)
    return spread


@jit
def load_weights(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,  # int64 [OUTPUTS, 1]
    first: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Any:
    """DEPTH quantized inputs of each output from `first` on, in fp32."""
    if KIND == "int4":
        pairs = tl.load(weight + output * STRIDE + (first // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2))[None, :])
        codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), OUTPUTS, DEPTH)
    else:
        codes = tl.load(weight + output * STRIDE + (first + tl.arange(0, DEPTH))[None, :])
    if KIND == "fp8":  # as in csrc/vector.h, since older GPUs have no such type
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif zeros is not None:
        values = codes.to(tl.float32) - _by_group(zeros + output * GROUPS, first, GROUP, OUTPUTS, DEPTH).to(tl.float32)
    else:
        values = codes.to(tl.float32) - (8 if KIND == "int4" else 128)
    return values * _by_group(scales + output * GROUPS, first, GROUP, OUTPUTS, DEPTH).to(tl.float32)
