"""Lays weights out for the CPU kernels: see Matrix in csrc/ops.h."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from draftlane_runtime import _kernels
from draftlane_runtime.backend.cpu.arena import Arena
from draftlane_runtime.backend.interface import Matrix, quantize, round_up

BF16_SETS = "amx", "avx512bf16"  # the instruction sets that have bf16 arithmetic, and no other
DTYPES = {
    torch.bfloat16: _kernels.BF16,
    torch.float16: _kernels.F16,
    torch.float32: _kernels.F32,
    torch.int8: _kernels.I8,
}


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@dataclass(frozen=True, kw_only=True)
class Packed(Matrix):
    layout: int
    panels: int
    inputs: int
    dotted: bool
    starts: Tensor | None = None

    @property
    def fields(self) -> tuple[int, ...]:
        shape = self.layout, self.panels, self.inputs
        return self.data.data_ptr(), *shape, pointer(self.scales), pointer(self.starts), self.dotted


@dataclass(frozen=True)
class Packer:
    pool: "_kernels._Pool"
    arena: Arena
    kblocks: bool  # for bf16 arithmetic
    instruction_set: str

    def pack(self, weight: Tensor, bias: Tensor | None, *, gated: bool, int8: bool) -> Packed:
        if gated:
            weight, bias = _interleave(weight), None if bias is None else _interleave(bias[:, None])[:, 0]
        dtype, (weight, scales) = weight.dtype, quantize(weight) if int8 else (weight, None)
        (outputs, inputs), layout = weight.shape, DTYPES[weight.dtype]
        native = self.instruction_set in BF16_SETS
        if self.kblocks:
            layout = _kernels.KBLOCKS_I8 if int8 and native else _kernels.KBLOCKS
            weight = weight if layout == _kernels.KBLOCKS_I8 else weight.bfloat16()
        compressed, padded = native and not int8, round_up(outputs, _kernels.PANEL)
        shape = padded // _kernels.PANEL, round_up(inputs, _kernels.KBLOCK_DEPTH if self.kblocks else 1), _kernels.PANEL
        data = torch.empty(shape, dtype=weight.dtype) if compressed else self.arena.zeros(*shape, dtype=weight.dtype)
        bias, scales = (None if each is None else pad(each.float(), (0, padded - outputs)) for each in (bias, scales))
        dotted, weight = self.instruction_set == "avx512bf16", weight.contiguous()
        matrix = Packed(data, dtype, bias, scales, gated, layout=layout, panels=shape[0], inputs=inputs, dotted=dotted)
        _kernels.pack(self.pool, matrix.fields, weight.data_ptr(), outputs)
        return self._compress(matrix) if compressed else matrix

    def _compress(self, kblocks: Packed) -> Packed:
        starts = self.arena.zeros(kblocks.panels + 1, dtype=torch.int64)
        _kernels.compress(self.pool, kblocks.fields, starts.data_ptr(), 0)
        data = self.arena.zeros(int(np.cumsum(starts.numpy(), out=starts.numpy())[-1]), dtype=torch.uint8)
        _kernels.compress(self.pool, kblocks.fields, starts.data_ptr(), data.data_ptr())
        return replace(kblocks, data=data, layout=_kernels.COMPRESSED, starts=starts)


def blank_matrix(arena: Arena, outputs: int, inputs: int) -> Packed:
    """In fp32 arithmetic's layout whatever the model's is, since a compressed one has no fixed size."""
    panels = round_up(outputs, _kernels.PANEL) // _kernels.PANEL
    data = arena.zeros(panels, inputs, _kernels.PANEL, dtype=torch.bfloat16)
    return Packed(data, data.dtype, None, None, layout=_kernels.BF16, panels=panels, inputs=inputs, dotted=False)


def write_outputs(matrix: Matrix, first: int, weights: NDArray[Any]) -> None:
    """Not on the kernels' threads, which may be in a pass. See panel_slot in csrc/ops.h."""
    panels, columns = np.divmod(first + np.arange(len(weights)), _kernels.PANEL)
    slots = columns % _kernels.GROUP * 2 + columns // _kernels.GROUP
    matrix.data.view(torch.int16).numpy()[panels, :, slots] = weights


def _interleave(stacked: Tensor) -> Tensor:
    """Puts GROUP gate outputs, then the same GROUP up outputs, in each panel."""
    halves = torch.unflatten(stacked, 0, (2, -1))
    if padding := -halves.shape[1] % _kernels.GROUP:
        halves = pad(halves, (0, 0, 0, padding))
    return torch.unflatten(halves, 1, (-1, _kernels.GROUP)).transpose(0, 1).flatten(0, 2)
