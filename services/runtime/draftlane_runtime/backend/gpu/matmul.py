"""Matrix products. The weight's shape alone fixes the split of k. Each split is summed along k from zero, and
the splits are added in order, so the order of an output's sums is the same in every tiling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftlane_runtime.backend.gpu.launch import Op, jit, tiles, tl
from draftlane_runtime.backend.gpu.parts import Parts, add_parts, arguments
from draftlane_runtime.backend.gpu.rounding import Rounded, codes_of
from draftlane_runtime.backend.gpu.sums import add_apart, finish, sum_products
from draftlane_runtime.backend.gpu.weights import COLUMNS as _COLUMNS
from draftlane_runtime.backend.gpu.weights import DEPTH_BY_ITEM_SIZE, Tiled
from draftlane_runtime.backend.interface import Curve

MOST_SPREAD_ROWS = 512  # with more, splits side by side would take too much memory, so they are taken in turn
_WANTED_PROGRAMS = 264  # two for each of an H100's processors. A constant, since it decides bits.
_MOST_SPLITS = 8
_LEAST_STEPS = 4
_JOINED_ROWS = 16
_BAND_TILES = 16  # the most tiles of rows that go through the weights together, so that their inputs stay cached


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


@dataclass(frozen=True, kw_only=True)
class Operands:
    x: Tensor
    weight: Tiled
    rounded: Rounded | None = None  # which is multiplied in place of x
    out: Tensor
    curve: Curve = Curve.PLAIN

    @property
    def segments(self) -> int:
        """How many inputs a row of x has, side by side."""
        return 1

    @property
    def itemsize(self) -> int:
        """The size of an element as it is multiplied. Quantized weights are widened, unless the inputs are rounded."""
        if self.rounded:
            return 1
        return (self.weight.data if self.weight.scales is None else self.x).itemsize

    @property
    def small_tiling(self) -> Tiling:
        """The tiling to which every other is compared.

        Reading the weights takes longer than multiplying a whole tile, so one tile serves up to 64 rows.
        """
        return Tiling(64, _COLUMNS, DEPTH_BY_ITEM_SIZE[self.itemsize], warps=8 if self.itemsize == 4 else 4, stages=3)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The inputs and their scales, and the weights with their scales and zeros."""
        weight = self.weight
        if self.rounded:
            return *self.rounded, codes_of(weight), weight.scales, None
        return self.x, None, weight.data, weight.scales, weight.zeros_or_factors

    @property
    def constants(self) -> dict[str, object]:
        x = self.rounded.codes if self.rounded else self.x
        inputs = {"X_STRIDE": x.stride(0), "SCALES_STRIDE": 0}
        if self.rounded and len(self.rounded.scales) > 1:
            inputs["SCALES_STRIDE"] = self.rounded.scales.stride(0)
        return {**self.weight.constants, **inputs, "WIDTH": len(self.weight.data)}


@jit
def matmul_kernel(
    count: tl.tensor,
    x: tl.tensor,
    input_scales: tl.tensor,  # None unless x is rounded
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
    SCALES_STRIDE: tl.constexpr,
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
    CURVE: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band = tl.program_id(2) // (SPLITS // TURNS)
    first_split = tl.program_id(2) % (SPLITS // TURNS)
    first_row = (band * tl.num_programs(0) + tl.program_id(0)) * ROWS
    rows = tl.load(count)
    if first_row >= rows:
        return
    row = first_row + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = row < rows
    read = column if WIDTH % COLUMNS == 0 else tl.minimum(column, WIDTH - 1)
    total = tl.full((COLUMNS, ROWS), 0.0, tl.float32)
    # As one loop, 8-bit products were 7 to 19% quicker on an H100, and 16-bit ones up to 10% slower.
    for turn in tl.range(TURNS, flatten=input_scales is not None):
        part = sum_products(
            x + row[None, :] * X_STRIDE,
            None if input_scales is None else input_scales + row[None, :],
            live[None, :],
            None,
            weight,
            scales,
            zeros,
            read.to(tl.int64)[:, None],
            (first_split + turn) * STEPS,
            KIND,
            GROUP,
            GROUPS,
            STRIDE,
            INPUTS,
            SCALES_STRIDE,
            STEPS,
            DEPTH,
            ROWS,
            COLUMNS,
        )
        total = part if TURNS == 1 else add_apart(part, total)
    total = tl.trans(total)
    if SPLITS == 1:
        if bias is not None:
            total = add_apart(total, tl.load(bias + read)[None, :])
        finish(total, out, row * OUT_STRIDE, live, tl.program_id(1), OUTPUTS, GATED, CURVE, ADD, ROWS, COLUMNS)
    else:
        places = parts + (first_split * PART_ROWS + row[:, None]) * WIDTH + column[None, :]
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
    CURVE: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = row < tl.load(count)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = tl.broadcast_to(live[:, None], ROWS, COLUMNS)
    total = add_parts(parts, num_parts, bias, row[:, None], column, mask, SPLITS, PART_ROWS, PART_WIDTH)
    finish(total, out, row * OUT_STRIDE, live, tl.program_id(1), OUTPUTS, GATED, CURVE, ADD, ROWS, COLUMNS)


@dataclass(frozen=True, kw_only=True)
class Product(Operands):
    count: Tensor
    add: bool = False
    scratch: Callable[..., Tensor]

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
        if (splits := self.splits) == 1:
            return None
        rows = min(len(self.x), MOST_SPREAD_ROWS)
        sums = self.scratch(max(splits * rows, len(self.x)), len(self.weight.data), name="parts")
        return Parts(sums, splits, rows, self.scratch(1, dtype=torch.int32), self.weight.bias)

    def multiply(self, tiling: Tiling, buckets: set[int] | None = None) -> Op:
        width, inputs = self.weight.shape
        splits = self.splits
        (sums, num_parts, _), of_parts = arguments(self.parts)
        turns = splits if tiling.in_turn else 1
        walk = {"INPUTS": inputs if self.rounded else self.x.shape[1], "STEPS": inputs // tiling.depth // splits}
        walk |= {"SPLITS": splits, "TURNS": turns}

        def grid(rows: int) -> tuple[int, ...]:
            """The rows of one band vary fastest, so the programs that run together share weights and inputs."""
            row_tiles = tiles(rows, tiling.rows)
            bands = tiles(row_tiles, _BAND_TILES)
            return tiles(row_tiles, bands), tiles(width, tiling.columns), bands * (splits // turns)

        return Op(
            matmul_kernel,
            grid,
            (self.count, *self.tensors, sums, num_parts, self.weight.bias, self.out),
            self._ending | self.constants | walk | tiling.constants | {"PART_ROWS": of_parts["PART_ROWS"]},
            buckets,
        )

    def join(self) -> list[Op]:
        return [self.finish(parts)] if (parts := self.parts) else []

    def finish(self, parts: Parts) -> Op:
        """Adds up these sums, and ends the product with them."""
        (tensors, shape) = arguments(parts)
        column_tiles = len(self.weight.data) // _COLUMNS
        constants = self._ending | shape | {"ROWS": _JOINED_ROWS, "COLUMNS": _COLUMNS}
        return Op(
            join_splits_kernel,
            lambda rows: (tiles(rows, _JOINED_ROWS), column_tiles),
            (self.count, *tensors, self.out),
            constants,
        )

    @property
    def _ending(self) -> dict[str, object]:
        shape = {"OUTPUTS": self.out.shape[1], "OUT_STRIDE": self.out.stride(0)}
        return {**shape, "GATED": self.weight.gated, "CURVE": int(self.curve), "ADD": self.add}
