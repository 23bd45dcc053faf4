"""Adds (x @ A * scale) @ B to a matmul's sums, with each row's own adapter. backend/adapters.py describes the layout.

A program has a tile of rows, and serves each adapter in it at the first row that has it. Products are in fp32 and in
one order, and a row's place in its tile changes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftlane_runtime.backend import adapters
from draftlane_runtime.backend.adapters import AdapterTensors, Source, Strip
from draftlane_runtime.backend.gpu.launch import Op, jit, tiles, tl
from draftlane_runtime.backend.gpu.sums import add_apart

_TILE_ROWS = 16
_SPLIT_INPUTS = 512  # each split is summed from zero, and then they are added in order
_MOST_SPREAD_ROWS = 256  # up to here, a tile's adapters have a program each. Larger passes are mostly prompts.

_ROWS = tl.constexpr(_TILE_ROWS)
_RANKS = tl.constexpr(16)  # in one step
_DEPTH = tl.constexpr(64)
_SPLIT = tl.constexpr(_SPLIT_INPUTS)
_LINE_WORDS = tl.constexpr(adapters.LINE_BYTES // 4)
_RANK_UNIT = tl.constexpr(adapters.RANK_UNIT)
_INPUT_UNIT = tl.constexpr(adapters.INPUT_UNIT)
_COLUMNS = tl.constexpr(adapters.STRIP_COLUMNS)
_FP16 = tl.constexpr(adapters.DTYPE_CODES[torch.float16])
_FP32 = tl.constexpr(adapters.DTYPE_CODES[torch.float32])
_A_LINE, _B_LINE, _RANK, _DTYPE, _SCALE = map(tl.constexpr, range(5))
_ENTRY_SIZE = tl.constexpr(adapters.ENTRY.size // 4)
_LAYER, _HALF, _FIRST, _WIDTH, _PLACE = map(tl.constexpr, range(5))
_STRIP_SIZE = tl.constexpr(len(Strip._fields))


@jit
def _first_at(tile_adapters: tl.tensor, place: tl.tensor) -> Any:
    """The adapter of the tile's row at this place, or -1 if it has none, or an earlier row has the same."""
    places = tl.arange(0, _ROWS)
    adapter = tl.sum(tl.where(places == place, tile_adapters, 0))
    return tl.where(tl.min(tl.where(tile_adapters == adapter, places, _ROWS)) == place, adapter, -1)


@jit
def _load_weights(words: tl.tensor, index: tl.tensor, mask: tl.tensor, dtype: tl.tensor) -> Any:
    """Loads fp32 values. An adapter's dtype is known only when the kernel runs, so they are widened from their bits."""
    word = tl.load(words + tl.where(dtype == _FP32, index, index // 2), mask, 0)
    high = tl.where(index % 2 == 0, word, word >> 16) << 16
    from_fp16 = (high >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where(dtype == _FP16, from_fp16, tl.where(dtype == _FP32, word, high).to(tl.float32, bitcast=True))


@jit
def shrink_kernel(
    count: tl.tensor,
    pool: tl.tensor,
    row_adapters: tl.tensor,
    first_entry: tl.tensor,
    lows: tl.tensor,  # [rows, LAYERS, SPLITS, MAX_RANK]
    x: tl.tensor,
    INPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr,
    LAYERS: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
) -> None:
    PADDED: tl.constexpr = (INPUTS + _INPUT_UNIT - 1) // _INPUT_UNIT * _INPUT_UNIT
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    tile_adapters = tl.load(row_adapters + row, row < tl.load(count), -1)
    first_input = tl.program_id(1) % SPLITS * _SPLIT
    for place in range(tl.program_id(2), _ROWS, tl.num_programs(2)):
        adapter = _first_at(tile_adapters, place)
        if adapter >= 0:
            is_own = (tile_adapters == adapter)[:, None]
            words = pool + adapter.to(tl.int64) * _LINE_WORDS
            entry = words + (tl.load(first_entry) + tl.program_id(1) // SPLITS) * _ENTRY_SIZE
            a = words + tl.load(entry + _A_LINE).to(tl.int64) * _LINE_WORDS
            rank = tl.load(entry + _RANK)
            dtype = tl.load(entry + _DTYPE)
            for first_rank in range(0, rank, _RANKS):
                r = first_rank + tl.arange(0, _RANKS)[None, :]
                starts = r // _RANK_UNIT * (_RANK_UNIT * PADDED) + r % _RANK_UNIT * _INPUT_UNIT
                total = tl.full((_ROWS, _RANKS), 0.0, tl.float32)
                for first in range(first_input, tl.minimum(first_input + _SPLIT, INPUTS), _DEPTH):
                    k = first + tl.arange(0, _DEPTH)
                    inputs = tl.load(x + row[:, None] * X_STRIDE + k[None, :], is_own & (k < INPUTS)[None, :], 0.0)
                    index = starts + (k // _INPUT_UNIT * (_RANK_UNIT * _INPUT_UNIT) + k % _INPUT_UNIT)[:, None]
                    weights = _load_weights(a, index, (r < rank) & (k < INPUTS)[:, None], dtype)
                    total = tl.dot(inputs.to(tl.float32), weights, total, input_precision="ieee")
                places = lows + (row[:, None] * (LAYERS * SPLITS) + tl.program_id(1)) * MAX_RANK + r
                tl.store(places, total, is_own & (r < rank))


@jit
def add_adapters_kernel(
    count: tl.tensor,
    pool: tl.tensor,
    row_adapters: tl.tensor,
    first_entry: tl.tensor,
    lows: tl.tensor,
    strips: tl.tensor,
    sums: tl.tensor,
    SUMS_STRIDE: tl.constexpr,
    HALVES: tl.constexpr,  # 2 if the matrix is gated
    LAYERS: tl.constexpr,
    SPLITS: tl.constexpr,
    MAX_RANK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    tile_adapters = tl.load(row_adapters + row, row < tl.load(count), -1)
    strip = strips + tl.program_id(1) * _STRIP_SIZE
    layer = tl.load(strip + _LAYER)
    column = tl.arange(0, _COLUMNS)[None, :]
    for place in range(tl.program_id(2), _ROWS, tl.num_programs(2)):
        adapter = _first_at(tile_adapters, place)
        if adapter >= 0:
            is_own = (tile_adapters == adapter)[:, None]
            words = pool + adapter.to(tl.int64) * _LINE_WORDS
            entry = words + (tl.load(first_entry) + layer) * _ENTRY_SIZE
            b = words + tl.load(entry + _B_LINE).to(tl.int64) * _LINE_WORDS
            rank = tl.load(entry + _RANK)
            dtype = tl.load(entry + _DTYPE)
            scale = tl.load(entry + _SCALE).to(tl.float32, bitcast=True)
            total = tl.full((_ROWS, _COLUMNS), 0.0, tl.float32)
            for first_rank in range(0, rank, _RANKS):
                r = first_rank + tl.arange(0, _RANKS)
                own_lows = lows + (row[:, None] * LAYERS + layer) * (SPLITS * MAX_RANK) + r[None, :]
                low = tl.full((_ROWS, _RANKS), 0.0, tl.float32)
                for split in range(SPLITS):
                    low += tl.load(own_lows + split * MAX_RANK, is_own & (r < rank)[None, :], 0.0)
                index = (tl.load(strip + _PLACE) * rank + r[:, None]) * _COLUMNS + column
                weights = _load_weights(b, index, (r < rank)[:, None], dtype)
                total = tl.dot(low * scale, weights, total, input_precision="ieee")
            output = (tl.load(strip + _FIRST) + column) * HALVES + tl.load(strip + _HALF)
            places = sums + row[:, None] * SUMS_STRIDE + output
            mask = is_own & (column < tl.load(strip + _WIDTH))
            tl.store(places, add_apart(total, tl.load(places, mask, 0.0)), mask)


def add_products(
    count: Tensor, tensors: AdapterTensors, source: Source, x: Tensor, sums: Tensor, scratch: Callable[..., Tensor]
) -> list[Op]:
    """`sums` are the matrix's own, before its curve."""
    site = tensors.site_of(source)
    layers = len(source.names)
    splits = tiles(source.inputs, _SPLIT_INPUTS)
    lows = scratch(len(sums), layers * splits * tensors.max_rank, name="lows")
    shared = count, tensors.pool, tensors.row_adapters, site.first_entry, lows
    shape = {"LAYERS": layers, "SPLITS": splits, "MAX_RANK": tensors.max_rank}

    def grid(width: int) -> Callable[[int], tuple[int, ...]]:
        return lambda rows: (tiles(rows, _TILE_ROWS), width, min(rows, _TILE_ROWS) if rows <= _MOST_SPREAD_ROWS else 1)

    reading = {"INPUTS": source.inputs, "X_STRIDE": x.stride(0)}
    writing = {"SUMS_STRIDE": sums.stride(0), "HALVES": 1 + source.gated}
    return [
        Op(shrink_kernel, grid(layers * splits), (*shared, x), shape | reading),
        Op(add_adapters_kernel, grid(len(site.strips)), (*shared, site.strips, sums), shape | writing),
    ]
