"""Matrix products. The weight's shape alone fixes the tile and the split of k, and splits are added in order."""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu.launch import Op, jit, tiles
from draftlane_runtime.backend.interface import Matrix, round_up

# Up to 64 rows, reading the weights takes longer than multiplying a whole tile, so one tile serves them all.
_ROWS, _COLUMNS = 64, 64
_DEPTH_BY_ITEM_SIZE = {1: 128, 2: 128, 4: 32}
_WANTED_PROGRAMS = 264  # two for each of an H100's processors. A constant, since it decides bits.
_MOST_SPLITS, _LEAST_STEPS = 8, 4
_JOINED_ROWS = 16


@jit
def _finish(
    total: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if scales is not None:
        total *= tl.load(scales + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    if bias is not None:
        total += tl.load(bias + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS, COLUMNS // 2, 2)))
        values = gate / (1 + tl.exp(-gate)) * up
        column = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    else:
        values = total
        if GELU:  # as in csrc/vector.h
            values /= 1 + tl.exp((total + total * total * total * 0.044715) * -1.5957691216)
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = out + row[:, None] * OUT_STRIDE + column[None, :]
    mask = live[:, None] & (column < OUTPUTS)[None, :]
    if ADD:
        values += tl.load(places, mask, 0.0)
    tl.store(places, values, mask)


@jit
def matmul_kernel(
    count: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,  # [WIDTH, SPLITS * STEPS * DEPTH]
    parts: tl.tensor,  # [rows, SPLITS, WIDTH]
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    STEPS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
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
    k = tl.program_id(2) * (STEPS * DEPTH) + tl.arange(0, DEPTH)
    live = row < rows
    xs = x + row[:, None] * X_STRIDE + k[None, :]
    weights = weight + column.to(tl.int64)[None, :] * (SPLITS * STEPS * DEPTH) + k[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(STEPS):
        left = tl.load(xs + step * DEPTH, live[:, None] & (k + step * DEPTH < INPUTS)[None, :], 0.0)
        right = tl.load(weights + step * DEPTH)
        if scales is not None:  # int8 in memory, widened in registers
            right = right.to(left.dtype)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    if SPLITS == 1:
        _finish(total, scales, bias, out, row, live, OUTPUTS, OUT_STRIDE, GATED, GELU, ADD, ROWS, COLUMNS)
    else:
        tl.store(parts + (row[:, None] * SPLITS + tl.program_id(2)) * WIDTH + column[None, :], total, live[:, None])


@jit
def join_splits_kernel(
    count: tl.tensor,
    parts: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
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
    places = parts + row[:, None] * (SPLITS * WIDTH) + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.load(places, live[:, None], 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(places + split * WIDTH, live[:, None], 0.0)
    _finish(total, scales, bias, out, row, live, OUTPUTS, OUT_STRIDE, GATED, GELU, ADD, ROWS, COLUMNS)


def padded_shape(weight: Tensor) -> tuple[int, int]:
    return round_up(weight.shape[0], _COLUMNS), round_up(weight.shape[1], _DEPTH_BY_ITEM_SIZE[weight.itemsize])


def count_splits(column_tiles: int, steps: int) -> int:
    """A narrow matrix has too few tiles to keep the memory busy."""
    most = min(_MOST_SPLITS, _WANTED_PROGRAMS // column_tiles, steps // _LEAST_STEPS)
    return max((splits for splits in range(2, most + 1) if steps % splits == 0), default=1)


def multiply(
    count: Tensor, x: Tensor, weight: Matrix, out: Tensor, add: bool, gelu: bool, scratch: Callable[..., Tensor]
) -> list[Op]:
    multiplied = weight.data if weight.scales is None else x  # int8 is widened, and its tile must still fit
    (width, inputs), depth = weight.data.shape, _DEPTH_BY_ITEM_SIZE[multiplied.itemsize]
    splits = count_splits(column_tiles := width // _COLUMNS, inputs // depth)
    outputs = scratch(len(x), splits, width) if splits > 1 else None, weight.scales, weight.bias, out
    finish = {"OUTPUTS": out.shape[1], "OUT_STRIDE": out.stride(0), "GATED": weight.gated, "ADD": add}
    finish |= {"GELU": gelu, "WIDTH": width, "SPLITS": splits, "COLUMNS": _COLUMNS}
    walk = {"INPUTS": x.shape[1], "X_STRIDE": x.stride(0), "STEPS": inputs // depth // splits, "DEPTH": depth}
    # Rows vary fastest in the grid, so that the programs that share a tile of weights run together.
    product = Op(
        matmul_kernel,
        lambda rows: (tiles(rows, _ROWS), column_tiles, splits),
        (count, x, weight.data, *outputs),
        finish | walk | {"ROWS": _ROWS, "num_warps": 4, "num_stages": 3},
    )
    join = Op(
        join_splits_kernel,
        lambda rows: (tiles(rows, _JOINED_ROWS), column_tiles),
        (count, *outputs),
        finish | {"ROWS": _JOINED_ROWS},
    )
    return [product, join] if splits > 1 else [product]
