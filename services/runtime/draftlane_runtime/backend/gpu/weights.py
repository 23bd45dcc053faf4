"""Weights on a GPU: [outputs, inputs], padded with zeros to whole tiles.

Quantized ones are widened in registers, or go to the tensor cores as they are if their inputs are rounded too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from draftlane_runtime.backend.gpu.launch import jit, tl
from draftlane_runtime.backend.gpu.nibbles import STEP, load_nibbles, pack_nibbles
from draftlane_runtime.backend.interface import Matrix, round_up
from draftlane_runtime.backend.quantized import FOUR_BIT_KINDS, FP4_GROUPS, InputRounding, Quantized, join_nibbles

COLUMNS = 64  # weights are padded to a multiple of this
DEPTH_BY_ITEM_SIZE = {1: 128, 2: 128, 4: 16}  # and of this
TENSOR_FIELDS = "data", "bias", "scales", "zeros", "factors", "order"  # of a matrix
_INT8_GROUP = 128


@dataclass(frozen=True, kw_only=True)
class Tiled(Matrix):
    """int8 codes are stored signed. Eight int4 codes share an int32, as nibbles.py describes. FP4's do so in order."""

    kind: str = ""  # as in Quantized, like the next, if it is quantized
    rounding: InputRounding | None = None
    is_blank: bool = False  # its values come later

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1] * (8 if self.kind in FOUR_BIT_KINDS else 1)

    @property
    def zeros_or_factors(self) -> Tensor | None:
        """No matrix has both, so the kernels take either as `zeros`."""
        return self.zeros if self.factors is None else self.factors

    @property
    def constants(self) -> dict[str, object]:
        """What a kernel passes on to `load_weights`."""
        groups = 0 if self.scales is None else self.scales.shape[1]
        return {"KIND": self.kind, "GROUP": self.group, "GROUPS": groups, "STRIDE": self.data.shape[1]}

    def __str__(self) -> str:
        """Names its shape and format, alike on every rank."""
        outputs, inputs = self.shape
        stored = f"{self.kind} by {self.group}{' with zeros' * (self.zeros is not None)} to " * bool(self.kind)
        return f"{self.whole_outputs or outputs}x{inputs} {stored}{self.dtype}{' gated' * self.gated}"


def quantize(weight: Tensor) -> Quantized:
    """Quantizes a weight to int8. The scales are fp32, since an fp16 weight's could be too small for fp16."""
    codes = torch.empty(len(weight), round_up(weight.shape[1], _INT8_GROUP), dtype=torch.uint8, device=weight.device)
    scales = codes.new_empty(len(codes), codes.shape[1] // _INT8_GROUP, dtype=torch.float32)
    parts = zip(*(torch.split(each, 4096) for each in (weight, codes, scales)), strict=True)
    for part, its_codes, its_scales in () if weight.is_meta else parts:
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
    inputs = round_up(weight.codes.shape[1], max(DEPTH_BY_ITEM_SIZE.values()))
    groups = -(-inputs // (group := weight.group or inputs))
    if weight.kind in FOUR_BIT_KINDS:
        codes = pad(weight.codes, (0, inputs - weight.codes.shape[1]))
        packed = join_nibbles(codes) if weight.kind in FP4_GROUPS else pack_nibbles(codes)
        data = placed(packed, inputs // 2).view(torch.int32)
    else:
        data = placed(weight.codes ^ 128 if weight.kind == "int8" else weight.codes, inputs).view(torch.int8)
    return Tiled(
        data,
        weight.dtype,
        bias=bias,
        gated=gated,
        scales=placed(weight.scales, groups),
        zeros=None if weight.zeros is None else placed(weight.zeros, groups),
        factors=None if weight.factors is None else placed(weight.factors, 1),
        order=None if weight.order is None else weight.order.to(place),
        group=group,
        kind=weight.kind,
        rounding=weight.rounding,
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
def _widen_fp8(codes: tl.tensor) -> Any:
    """Widens signed bytes as csrc/vector.h does, since older GPUs have no such type."""
    return ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True).to(tl.float32) * 256


@jit
def _load_fp4(
    words: tl.tensor,  # this and the next are [OUTPUTS, 1], and point at the first of each output's that is wanted
    scales: tl.tensor,
    factors: tl.tensor,  # likewise, or None in MXFP4
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Any:
    """A code's bits are moved to where an fp16 has them, which divides it by 2 ** 14."""
    codes = tl.load(words + tl.arange(0, DEPTH // 8)[None, :])[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]
    values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    stored = tl.load(scales + tl.arange(0, DEPTH // GROUP)[None, :])
    if factors is None:
        by_group = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        by_group = _widen_fp8(stored.to(tl.int8, bitcast=True)) * tl.load(factors)
    groups = tl.reshape(values, OUTPUTS, DEPTH // GROUP, GROUP) * (by_group * 16384)[:, :, None]
    return tl.reshape(groups, OUTPUTS, DEPTH)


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
    DTYPE: tl.constexpr,
) -> Any:
    """DEPTH quantized inputs of each output from `first` on, rounded once to DTYPE."""
    if KIND == "int4":
        tl.static_assert(DEPTH == STEP)
        values = load_nibbles(weight, scales, zeros, output, first, GROUP, GROUPS, STRIDE, OUTPUTS, DTYPE)
    elif weight.dtype.element_ty == tl.int32:
        words = weight + output * STRIDE + first // DEPTH * (DEPTH // 8)
        factors = None if zeros is None else zeros + output
        values = _load_fp4(words, scales + output * GROUPS + first // GROUP, factors, GROUP, OUTPUTS, DEPTH)
    else:
        codes = tl.load(weight + output * STRIDE + (first + tl.arange(0, DEPTH))[None, :])
        values = _widen_fp8(codes) if KIND == "fp8" else codes.to(tl.float32)
        if zeros is not None:
            values -= _by_group(zeros + output * GROUPS, first, GROUP, OUTPUTS, DEPTH).to(tl.float32) - 128
        values *= _by_group(scales + output * GROUPS, first, GROUP, OUTPUTS, DEPTH).to(tl.float32)
    return values.to(DTYPE)
