"""Matrix products. The weight's shape alone fixes the split of k. Each split is summed along k from zero, and
the splits are added in order, so the order of an output's sums is the same in every tiling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu.launch import Op, jit, tiles
from draftlane_runtime.backend.gpu.parts import Parts, add_parts, arguments
from draftlane_runtime.backend.gpu.weights import COLUMNS as _COLUMNS
from draftlane_runtime.backend.gpu.weights import DEPTH_BY_ITEM_SIZE, Tiled, load_weights

_WANTED_PROGRAMS = 264  # two for each of an H100's processors. A constant, since it decides bits.
_MOST_SPLITS = 8
_LEAST_STEPS = 4
_JOINED_ROWS = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    in_turn: bool = False  # one program takes all of a tile's splits

    @property
    def constants(self) -> dict[str, object]:
        tile = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return {**tile, "num_warps": self.warps, "num_stages": self.stages}

    def __str__(self) -> str:
        tile = f"{self.rows}x{self.columns}x{self.depth}"
        return f"{tile}, {self.warps} warps, {self.stages} stages{', in turn' * self.in_turn}"


def multiplied_bytes(weight: Tiled, x: Tensor) -> int:
    """The size of an element as it is multiplied. Quantized weights are widened first."""
    return (weight.data if weight.scales is None else x).itemsize


def small_tiling(weight: Tiled, x: Tensor) -> Tiling:
    """The tiling for up to 64 rows.

    Reading the weights takes longer than multiplying a whole tile, so one tile serves them all.
    """
    itemsize = multiplied_bytes(weight, x)
    return Tiling(64, _COLUMNS, DEPTH_BY_ITEM_SIZE[itemsize], warps=4 if itemsize == 2 else 8, stages=3)


@jit
def _activate(x: tl.tensor, GELU: tl.constexpr) -> Any:
    """GELU as in csrc/vector.h, or SiLU."""
    exponent = (x + x * x * x * 0.044715) * -1.5957691216 if GELU else -x
    return x / (1 + tl.exp(exponent))


@jit
def finish(
    total: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,  # of the rows
    live: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        values = _activate(gate, GELU) * up
        column = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    else:
        values = _activate(total, GELU) if GELU else total
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = out + starts[:, None] + column[None, :]
    mask = live[:, None] & (column < OUTPUTS)[None, :]
    if ADD:
        values += tl.load(places, mask, 0.0)
    tl.store(places, values, mask)


@jit
def matmul_kernel(
    count: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,  # [WIDTH, SPLITS * STEPS * DEPTH]
    scales: tl.tensor,  # None unless it is quantized
    zeros: tl.tensor,
    parts: tl.tensor,  # None with one split
    num_parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    TURNS: tl.constexpr,  # 1, or SPLITS
    PART_ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.load(count)
    if tl.program_id(0) * ROWS >= rows:
        return
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = row < rows
    read = column if WIDTH % COLUMNS == 0 else tl.minimum(column, WIDTH - 1)
    xs = x + row[:, None] * X_STRIDE
    output = read.to(tl.int64)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for turn in range(TURNS):
        part = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for step in range(STEPS):
            first = ((tl.program_id(2) + turn) * STEPS + step) * DEPTH
            k = first + tl.arange(0, DEPTH)
            wanted = live[:, None] if INPUTS == SPLITS * STEPS * DEPTH else live[:, None] & (k < INPUTS)[None, :]
            left = tl.load(xs + k[None, :], wanted, 0.0)
            if scales is None:
                right = tl.load(weight + output[None, :] * STRIDE + k[:, None])
            else:
                right = load_weights(
                    weight, scales, zeros, output[:, None], first, KIND, GROUP, GROUPS, STRIDE, COLUMNS, DEPTH
                )
                right = tl.trans(right.to(left.dtype))
            part = tl.dot(left.to(right.dtype), right, part, input_precision="ieee")
        total = part if TURNS == 1 else total + part
    if SPLITS == 1:
        if bias is not None:
            total += tl.load(bias + read)[None, :]
        finish(total, out, row * OUT_STRIDE, live, OUTPUTS, GATED, GELU, ADD, ROWS, COLUMNS)
    else:
        places = parts + (tl.program_id(2) * PART_ROWS + row[:, None]) * WIDTH + column[None, :]
        tl.store(places, total, live[:, None] & (column < WIDTH)[None, :])
        tl.store(num_parts, SPLITS // TURNS)


@jit
def join_splits_kernel(
    count: tl.tensor,
    parts: tl.tensor,
    num_parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    PART_ROWS: tl.constexpr,
    PART_WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < tl.load(count)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = tl.broadcast_to(live[:, None], ROWS, COLUMNS)
    total = add_parts(parts, num_parts, bias, row[:, None], column, mask, SPLITS, PART_ROWS, PART_WIDTH)
    finish(total, out, row * OUT_STRIDE, live, OUTPUTS, GATED, GELU, ADD, ROWS, COLUMNS)


@dataclass(frozen=True, kw_only=True)
class Product:
    count: Tensor
    x: Tensor
    weight: Tiled
    out: Tensor
    add: bool = False
    gelu: bool = False
    scratch: Callable[..., Tensor]

    @property
    def itemsize(self) -> int:
        return multiplied_bytes(self.weight, self.x)

    @property
    def small_tiling(self) -> Tiling:
        return small_tiling(self.weight, self.x)

    @property
    def splits(self) -> int:
        """A narrow matrix has too few tiles to keep the memory busy. A rank's part is split as the whole is."""
        width, inputs = self.weight.shape
        steps = inputs // self.small_tiling.depth
        most = min(
            _MOST_SPLITS, _WANTED_PROGRAMS // tiles(self.weight.whole_outputs or width, _COLUMNS), steps // _LEAST_STEPS
        )
        return max((splits for splits in range(2, most + 1) if steps % splits == 0), default=1)

    @property
    def parts(self) -> Parts | None:
        """The splits' partial sums, if there are several. `out` is then written only by whatever adds them."""
        if self.splits == 1:
            return None
        sums = self.scratch(self.splits, len(self.x), len(self.weight.data))
        return Parts(sums, self.scratch(1, dtype=torch.int32), self.weight.bias)

    def multiply(self, tiling: Tiling, buckets: set[int] | None = None) -> Op:
        (width, inputs) = (weight := self.weight).shape
        splits = self.splits
        parts = arguments(self.parts)[0][:2]
        turns = splits if tiling.in_turn else 1
        walk = {"INPUTS": self.x.shape[1], "X_STRIDE": self.x.stride(0), "STEPS": inputs // tiling.depth // splits}
        walk |= {"WIDTH": width, "SPLITS": splits, "TURNS": turns, "PART_ROWS": len(self.x)}
        return Op(
            matmul_kernel,
            # Rows vary fastest, so that the programs that share a tile of weights run together.
            lambda rows: (tiles(rows, tiling.rows), tiles(width, tiling.columns), splits // turns),
            (self.count, self.x, weight.data, weight.scales, weight.zeros, *parts, weight.bias, self.out),
            self._ending | weight.constants | walk | tiling.constants,
            buckets,
        )

    def join(self) -> list[Op]:
        (tensors, shape) = arguments(self.parts)
        column_tiles = len(self.weight.data) // _COLUMNS
        constants = self._ending | shape | {"ROWS": _JOINED_ROWS, "COLUMNS": _COLUMNS}
        op = Op(
            join_splits_kernel,
            lambda rows: (tiles(rows, _JOINED_ROWS), column_tiles),
            (self.count, *tensors, self.out),
            constants,
        )
        return [op] if self.splits > 1 else []

    @property
    def _ending(self) -> dict[str, object]:
        shape = {"OUTPUTS": self.out.shape[1], "OUT_STRIDE": self.out.stride(0)}
        return {**shape, "GATED": self.weight.gated, "GELU": self.gelu, "ADD": self.add}
