"""Lays weights out for the CPU kernels: see Matrix in csrc/ops.h."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from draftlane_runtime import _kernels
from draftlane_runtime.backend.cpu.arena import Arena
from draftlane_runtime.backend.interface import Matrix, round_up
from draftlane_runtime.backend.quantized import FP4_GROUPS, Quantized, join_nibbles

BF16_SETS = "amx", "avx512bf16"  # the instruction sets that have bf16 arithmetic
_BYTE_SETS = *BF16_SETS, "avx512vnni"  # and those that multiply bytes
DTYPES = {torch.bfloat16: _kernels.BF16, torch.float16: _kernels.F16, torch.float32: _kernels.F32}
_FP4_LAYOUTS = {"mxfp4": _kernels.MXFP4, "nvfp4": _kernels.NVFP4}


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@dataclass(frozen=True, kw_only=True)
class Packed(Matrix):
    layout: int
    panels: int
    inputs: int
    starts: Tensor | None = None
    dotted: bool = False
    block: int = _kernels.DEPTH_BLOCK
    input_limit: int = 0
    rotated: bool = False

    @property
    def fields(self) -> tuple[int, ...]:
        plain = self.data.data_ptr(), self.layout, self.panels, self.inputs, pointer(self.starts), self.dotted
        tensors = map(pointer, (self.scales, self.zeros, self.order, self.factors))
        scale_dtype = 0 if self.scales is None or self.layout in _FP4_LAYOUTS.values() else DTYPES[self.scales.dtype]
        return *plain, self.block, *tensors, scale_dtype, self.group, self.input_limit, self.rotated


@dataclass(frozen=True)
class Packer:
    pool: "_kernels._Pool"
    # As Backend.zeros. It is asked for the data, and then for any scales, zeros or factors.
    allocate: Callable[..., Tensor]
    instruction_set: str

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None, *, gated: bool, arithmetic: str) -> Packed:
        """`arithmetic` is fp32, bf16 or int8, and applies to a weight that is not quantized already."""

        def arrange(by_output: Tensor) -> Tensor:
            return _interleave(by_output) if gated else by_output

        if isinstance(weight, Quantized) and weight.kind in FP4_GROUPS:
            matrix = self._pack_fp4(weight.by_output(arrange))
        elif isinstance(weight, Quantized):
            matrix = self._pack_quantized(weight.by_output(arrange))
        elif arithmetic == "int8":
            matrix = self._pack_quantized(self._quantize(weight).by_output(arrange))
            matrix = replace(matrix, inputs=weight.shape[1], rotated=True)
        else:
            matrix = self._pack_floats(arrange(weight), kblocks=arithmetic == "bf16")
        if bias is not None:
            bias = _pad_to(arrange(bias[:, None].float()), _kernels.PANEL, 1).flatten()
        return replace(matrix, bias=bias, gated=gated)

    def _pack_floats(self, weight: Tensor, *, kblocks: bool) -> Packed:
        dtype = weight.dtype
        compressed = kblocks and self.instruction_set in BF16_SETS
        (outputs, inputs) = weight.shape
        weight = (weight.bfloat16() if kblocks else weight).contiguous()
        panels = math.ceil(outputs / _kernels.PANEL)
        layout = _kernels.KBLOCKS if kblocks else DTYPES[dtype]
        shape = panels, round_up(inputs, _kernels.KBLOCK_DEPTH if kblocks else 1), _kernels.PANEL
        data = torch.empty(shape, dtype=weight.dtype) if compressed else self.allocate(*shape, dtype=weight.dtype)
        dotted = kblocks and self.instruction_set == "avx512bf16"
        matrix = Packed(data, dtype, layout=layout, panels=panels, inputs=inputs, dotted=dotted)
        _kernels.pack(self.pool, matrix.fields, weight.data_ptr(), outputs)
        return self._compress(matrix) if compressed else matrix

    def _compress(self, kblocks: Packed) -> Packed:
        starts = self.allocate(kblocks.panels + 1, dtype=torch.int64)
        _kernels.compress(self.pool, kblocks.fields, starts.data_ptr(), 0)
        data = self.allocate(int(np.cumsum(starts.numpy(), out=starts.numpy())[-1]), dtype=torch.uint8)
        _kernels.compress(self.pool, kblocks.fields, starts.data_ptr(), data.data_ptr())
        return replace(kblocks, data=data, layout=_kernels.COMPRESSED, starts=starts)

    def _quantize(self, weight: Tensor) -> Quantized:
        """The codes are of rotated weights: see csrc/quantize.h."""
        block = _kernels.MAX_INTEGER_BLOCK // (2 if weight.shape[1] % _kernels.MAX_INTEGER_BLOCK else 1)
        outputs, depth = (weight := _pad_to(weight, 1, block).contiguous()).shape
        codes = torch.empty(outputs, depth, dtype=torch.uint8)
        scales = torch.empty(outputs, depth // block, dtype=torch.bfloat16)
        source = weight.data_ptr(), DTYPES[weight.dtype], outputs, depth, block
        index = _kernels.instruction_sets().index(self.instruction_set)
        _kernels.quantize(self.pool, index, *source, codes.data_ptr(), scales.data_ptr())
        return Quantized(kind="int8", codes=codes, scales=scales, group=block, int8_inputs=True, dtype=weight.dtype)

    def _pack_quantized(self, weight: Quantized) -> Packed:
        most = _kernels.DEPTH_BLOCK if weight.kind == "fp8" else _kernels.MAX_INTEGER_BLOCK
        inputs = weight.codes.shape[1]
        block = math.gcd(most, weight.group)
        if weight.kind == "fp8":
            layout = _kernels.FP8
            words = weight.codes
        else:
            codes = _pad_to(weight.codes, 1, block)
            if weight.kind == "int4":
                layout = _kernels.PAIRS4
                codes = join_nibbles(_evens_first(codes, 8))
            elif weight.int8_inputs and self.instruction_set in _BYTE_SETS and block % 64 == 0:  # a line of bytes
                layout = _kernels.QUADS
            else:
                layout = _kernels.PAIRS8
                codes = _evens_first(codes, 4)
            words = codes.contiguous().view(torch.int32)
        return Packed(
            data := self._in_panels(words),
            weight.dtype,
            scales=self._in_panels(weight.scales),
            zeros=None if weight.zeros is None else self._in_panels(weight.zeros),
            order=weight.order,
            group=weight.group or round_up(inputs, block),
            layout=layout,
            panels=len(data),
            inputs=inputs,
            block=block,
            input_limit=torch.iinfo(torch.int8 if weight.int8_inputs else torch.int16).max,
        )

    def _pack_fp4(self, weight: Quantized) -> Packed:
        fours = _pad_to(weight.codes, 1, weight.group).contiguous().view(torch.int32)
        words = fours[:, ::2] | fours[:, 1::2] << 4
        return Packed(
            data := self._in_panels(words),
            weight.dtype,
            scales=self._in_panels(weight.scales),
            factors=None if weight.factors is None else self._in_panels(weight.factors),
            group=weight.group,
            layout=_FP4_LAYOUTS[weight.kind],
            panels=len(data),
            inputs=weight.codes.shape[1],
            block=weight.group,
        )

    def _in_panels(self, by_output: Tensor) -> Tensor:
        panels = torch.unflatten(_pad_to(by_output, _kernels.PANEL, 1), 0, (-1, _kernels.PANEL)).mT
        return self.allocate(*panels.shape, dtype=panels.dtype).copy_(panels)


def blank_matrix(arena: Arena, outputs: int, inputs: int) -> Packed:
    """A matrix of zeros.

    It has fp32 arithmetic's layout whatever the model's is, since a compressed one has no fixed size.
    """
    panels = round_up(outputs, _kernels.PANEL) // _kernels.PANEL
    data = arena.zeros(panels, inputs, _kernels.PANEL, dtype=torch.bfloat16)
    return Packed(data, data.dtype, layout=_kernels.BF16, panels=panels, inputs=inputs)


def write_outputs(matrix: Matrix, first: int, weights: NDArray[Any]) -> None:
    """Writes some outputs' weights, without the kernels' threads, which may be in a pass.

    See panel_slot in csrc/ops.h.
    """
    panels, columns = np.divmod(first + np.arange(len(weights)), _kernels.PANEL)
    slots = columns % _kernels.GROUP * 2 + columns // _kernels.GROUP
    matrix.data.view(torch.int16).numpy()[panels, :, slots] = weights


def _pad_to(matrix: Tensor, row_unit: int, column_unit: int) -> Tensor:
    rows = -matrix.shape[-2] % row_unit
    columns = -matrix.shape[-1] % column_unit
    return pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _evens_first(codes: Tensor, per_word: int) -> Tensor:
    words = torch.unflatten(codes, 1, (-1, per_word))
    return torch.stack([words[..., k] for first in (0, 1) for k in range(first, per_word, 2)], 2).flatten(1)


def _interleave(stacked: Tensor) -> Tensor:
    """Puts GROUP gate outputs, then the same GROUP up outputs, in each panel."""
    halves = _pad_to(torch.unflatten(stacked, 0, (2, -1)), _kernels.GROUP, 1)
    return torch.unflatten(halves, 1, (-1, _kernels.GROUP)).transpose(0, 1).flatten(0, 2)
