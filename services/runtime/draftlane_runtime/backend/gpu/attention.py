"""Paged, ragged attention.

Absolute position decides everything about a row's sums: its place in its tile of queries, the blocks that its keys
fall in, and the split that takes each block (they are dealt round in turn). A block that a row cannot see leaves its
sums exactly as they were, so the rows that share its tile do not matter.
"""

from collections.abc import Callable

import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two, tiles
from draftlane_runtime.backend.gpu.rotary import cache_constants
from draftlane_runtime.backend.interface import CacheView

_QUERIES, _KEYS, _SPLITS = 64, 64, 8
_MOST_TILES_AT_ONCE = 16  # further tiles take turns on the same programs, so that a large bucket starts few idle ones
_JOINED_ELEMENTS = 1024
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that subtracting it from itself gives zero


@jit
def plan_kernel(
    count: tl.tensor,
    lanes: tl.tensor,
    positions: tl.tensor,
    plan: tl.tensor,  # the number of tiles, each one's first row, then the number of rows
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, rows = tl.arange(0, ROWS), tl.load(count)
    live = row < rows
    new_lane = tl.load(lanes + row, live, 0) != tl.load(lanes + row - 1, live & (row > 0), -1)
    starts = live & (new_lane | (tl.load(positions + row, live, 0) % TILE_ROWS == 0))
    tile_count = tl.sum(starts.to(tl.int32))
    tl.store(plan, tile_count)
    tl.store(plan + tl.cumsum(starts.to(tl.int32)), row, starts)
    tl.store(plan + tile_count + 1, rows)


@jit
def attend_kernel(
    plan: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    page_tables: tl.tensor,
    lanes: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,  # [rows, HEADS, SPLITS, PADDED]: weighted sums of values
    norms: tl.tensor,  # [rows, HEADS, SPLITS, 2]: the top score, and the sum of the weights
    QKV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    kv_head, split = tl.program_id(1), tl.program_id(2)
    for tile in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        first_row = tl.load(plan + tile + 1)
        first = tl.load(positions + first_row)
        last = first + tl.load(plan + tile + 2) - first_row - 1
        if split * KEYS <= last:
            table, dim = page_tables + tl.load(lanes + first_row), tl.arange(0, PADDED)[None, :]
            position = first - first % TILE_ROWS + tl.arange(0, QUERIES) // (HEADS // KV_HEADS)
            head = kv_head * (HEADS // KV_HEADS) + tl.arange(0, QUERIES) % (HEADS // KV_HEADS)
            row, live = first_row + position - first, (first <= position) & (position <= last)
            starts = qkv + row * QKV_STRIDE + head * HEAD_DIM
            queries = tl.load(starts[:, None] + dim, live[:, None] & (dim < HEAD_DIM), 0.0).to(pages.dtype.element_ty)

            top = tl.full((QUERIES,), _NO_SCORE, tl.float32)
            mass = tl.full((QUERIES,), 0.0, tl.float32)
            total = tl.full((QUERIES, PADDED), 0.0, tl.float32)
            unseen_rounds = tl.maximum(first - WINDOW + 1, 0) // (SPLITS * KEYS) if WINDOW else 0
            for block in range((unseen_rounds * SPLITS + split) * KEYS, last + 1, SPLITS * KEYS):
                key = block + tl.arange(0, KEYS)
                held = key <= last
                page = tl.load(table + key // PAGE_TOKENS, held, 0).to(tl.int64)
                slot = (page * KV_HEADS + kv_head) * (2 * PAGE_TOKENS) + key % PAGE_TOKENS
                places = pages + slot[:, None] * PADDED + dim
                keys = tl.load(places, held[:, None], 0.0)
                values = tl.load(places + PAGE_TOKENS * PADDED, held[:, None], 0.0)
                seen = key[None, :] <= position[:, None]
                if WINDOW:
                    seen &= key[None, :] > position[:, None] - WINDOW
                scores = tl.where(seen, tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE, -float("inf"))
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
                total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")
                top, mass = new_top, mass * shrink + tl.sum(weights, 1)

            part = (row * HEADS + head) * SPLITS + split
            tl.store(parts + part[:, None] * PADDED + dim, total, live[:, None])
            tl.store(norms + 2 * part, top, live)
            tl.store(norms + 2 * part + 1, mass, live)


@jit
def join_attention_kernel(
    count: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    norms: tl.tensor,
    out: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, split, dim = vector // HEADS, tl.arange(0, SPLITS)[None, :], tl.arange(0, PADDED)[None, :]
    live = row < tl.load(count)
    part, used = vector * SPLITS + split, split * KEYS <= tl.load(positions + row, live, -1)
    tops = tl.load(norms + 2 * part, used, _NO_SCORE)
    shares = tl.exp(tops - tl.max(tops, 1)[:, None])
    mass = tl.sum(shares * tl.load(norms + 2 * part + 1, used, 0.0), 1)
    totals = tl.load(parts + part[:, :, None] * PADDED + dim[:, None, :], used[:, :, None], 0.0)
    attended = tl.sum(totals * shares[:, :, None], 1) / mass[:, None]
    tl.store(out + row * OUT_STRIDE + vector % HEADS * HEAD_DIM + dim, attended, live & (dim < HEAD_DIM))


def padded_dim(head_dim: int) -> int:
    return max(16, power_of_two(head_dim))


def _tile(heads: int, cache: CacheView) -> tuple[int, int]:
    """The queries in a tile, and the rows that they are from: each brings all its heads that share a key."""
    group = heads // cache.pages.shape[1]
    queries = max(_QUERIES, power_of_two(group))
    return queries, queries // group


def plan(count: Tensor, heads: int, cache: CacheView, out: Tensor) -> Op:
    constants = {"TILE_ROWS": _tile(heads, cache)[1], "ROWS": power_of_two(max(32, len(out) - 2))}
    return Op(plan_kernel, lambda _: (1,), (count, cache.lanes, cache.positions, out), constants)


def attend(
    count: Tensor,
    qkv: Tensor,
    heads: int,
    cache: CacheView,
    window: int | None,
    plan: Tensor,
    out: Tensor,
    scratch: Callable[..., Tensor],
) -> list[Op]:
    padded, (queries, tile_rows) = padded_dim(cache.head_dim), _tile(heads, cache)
    partial_sums = scratch(len(qkv), heads, _SPLITS, padded), scratch(len(qkv), heads, _SPLITS, 2)
    blocks, vectors = {"KEYS": _KEYS, "SPLITS": _SPLITS}, max(1, _JOINED_ELEMENTS // padded)
    tile = {"WINDOW": window or 0, "SCALE": cache.head_dim**-0.5, "TILE_ROWS": tile_rows, "QUERIES": queries}
    shapes = {"OUT_STRIDE": out.stride(0), "HEADS": heads, "HEAD_DIM": cache.head_dim, "PADDED": padded}
    stages = 3 if cache.pages.itemsize * padded <= 256 else 1  # wider keys leave no shared memory for more
    splits_in_reach = min(_SPLITS, tiles(cache.max_context, _KEYS))
    return [
        Op(
            attend_kernel,
            lambda rows: (min(rows, _MOST_TILES_AT_ONCE), cache.pages.shape[1], splits_in_reach),
            (plan, qkv, cache.pages, cache.page_tables, cache.lanes, cache.positions, *partial_sums),
            {**cache_constants(qkv, heads, cache), **tile, **blocks, "num_warps": 4, "num_stages": stages},
        ),
        Op(
            join_attention_kernel,
            lambda rows: (tiles(rows * heads, vectors),),
            (count, cache.positions, *partial_sums, out),
            shapes | blocks | {"VECTORS": vectors},
        ),
    ]
