"""The experts' matmuls. A pair is a row and one of its experts. Each expert's pairs are listed, and cut into tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two, tiles, tl
from draftlane_runtime.backend.gpu.matmul import Operands, Tiling
from draftlane_runtime.backend.gpu.sums import add_apart, finish, sum_products
from draftlane_runtime.backend.gpu.weights import TENSOR_FIELDS, Tiled
from draftlane_runtime.backend.interface import Choices
from draftlane_runtime.errors import ModelError


def stack(matrices: Sequence[Tiled]) -> list[Tiled]:
    """The same matrices, end to end, so that a kernel finds each from the first."""
    if len({(each.shape, each.kind, each.group, each.dtype, each.zeros is None) for each in matrices}) > 1:
        raise ModelError("a layer's experts are not all quantized alike")
    if orders := [each.order for each in matrices if each.order is not None]:
        in_order = orders[0].sort().values
        matrices = [replace(each, order=in_order if each.order is None else each.order) for each in matrices]
    if rounding := matrices[0].rounding:  # a row is rounded once for all its experts, so their fixed scales go unused
        matrices = [replace(each, rounding=rounding._replace(scale=None)) for each in matrices]
    names = [name for name in TENSOR_FIELDS if getattr(matrices[0], name) is not None]
    stacks = {name: torch.stack([getattr(each, name) for each in matrices]) for name in names}
    return [replace(each, **{name: stacks[name][at] for name in names}) for at, each in enumerate(matrices)]  # type: ignore[arg-type]


@jit
def expert_matmul_kernel(
    counts: tl.tensor,
    lists: tl.tensor,
    x: tl.tensor,
    input_scales: tl.tensor,
    weight: tl.tensor,  # [EXPERTS, WIDTH, STEPS * DEPTH]
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    PER_ROW: tl.constexpr,
    BY_SLOT: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    CURVE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Columns vary fastest, so that the programs that read the same inputs run together.
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    pair_tile = tl.program_id(0) // COLUMN_TILES
    column_tile = tl.program_id(0) % COLUMN_TILES
    each = tl.arange(0, PADDED)
    own_tiles = (tl.load(counts + each, each < EXPERTS, 0) + (ROWS - 1)) // ROWS
    is_before = tl.cumsum(own_tiles) <= pair_tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = (pair_tile - tl.sum(tl.where(is_before, own_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(counts + expert)
    pair = tl.load(lists + expert * MAX_ROWS + place, live, 0)
    if input_scales is None:
        start = pair // PER_ROW * X_STRIDE + pair % PER_ROW * (INPUTS if BY_SLOT else 0)
        own_scales = None
    else:
        vector = pair if BY_SLOT else pair // PER_ROW
        start = vector * X_STRIDE
        own_scales = input_scales + vector[None, :]
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    read = column if WIDTH % COLUMNS == 0 else tl.minimum(column, WIDTH - 1)
    total = sum_products(
        x + start[None, :],
        own_scales,
        live[None, :],
        None if order is None else order + expert * INPUTS,
        weight,
        scales,
        zeros,
        (expert * WIDTH + read).to(tl.int64)[:, None],
        0,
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
    starts = pair // PER_ROW * OUT_STRIDE + pair % PER_ROW * OUTPUTS
    total = tl.trans(total)
    if bias is not None:
        total = add_apart(total, tl.load(bias + expert * WIDTH + read)[None, :])
    finish(total, out, starts, live, column_tile, OUTPUTS, GATED, CURVE, False, ROWS, COLUMNS)


@dataclass(frozen=True, kw_only=True)
class ExpertProduct(Operands):
    """Multiplies rows by their experts' matrices. `weight` is the first matrix of their stack."""

    choices: Choices
    by_slot: bool

    @property
    def per_row(self) -> int:
        return self.choices.experts.shape[1]

    @property
    def segments(self) -> int:
        return self.per_row if self.by_slot else 1

    def multiply(self, tiling: Tiling, buckets: set[int] | None = None) -> Op:
        choices = self.choices
        per_row = self.per_row
        experts = len(choices.counts)
        width, padded_inputs = self.weight.shape
        inputs = padded_inputs if self.rounded else self.x.shape[1] // self.segments
        pairs = {"EXPERTS": experts, "PADDED": power_of_two(experts), "MAX_ROWS": choices.lists.shape[1]}
        walk = {"PER_ROW": per_row, "BY_SLOT": self.by_slot, "INPUTS": inputs, "STEPS": padded_inputs // tiling.depth}
        ending = {"OUTPUTS": self.out.shape[1] // per_row, "OUT_STRIDE": self.out.stride(0)}
        ending |= {"GATED": self.weight.gated, "CURVE": int(self.curve)}

        def grid(rows: int) -> tuple[int, ...]:
            """Each expert in use may end with a tile that is not full."""
            pair_tiles = min(rows * per_row, experts) + rows * per_row // tiling.rows
            return (pair_tiles * tiles(width, tiling.columns),)

        return Op(
            expert_matmul_kernel,
            grid,
            (choices.counts, choices.lists, *self.tensors, self.weight.order, self.weight.bias, self.out),
            self.constants | pairs | walk | ending | tiling.constants,
            buckets,
        )
