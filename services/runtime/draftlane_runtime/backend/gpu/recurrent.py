"""Layers that carry a state from token to token: see convolve and delta_rule in interface.py."""

from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu.attention_kernels import plan_kernel
from draftlane_runtime.backend.gpu.elementwise import elements, over_elements, sigmoid
from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two, tiles
from draftlane_runtime.backend.gpu.layout import PAGE_TOKENS
from draftlane_runtime.backend.interface import CacheView
from draftlane_runtime.cache.spec import DeltaSpec

_STRIP = 16  # the columns of a state that one program has
_MOST_LANES = 64  # at a time. Further ones take turns on the same programs.


@jit
def _in_page(page: tl.tensor, position: tl.tensor, STRIDE: tl.constexpr) -> Any:
    return (page.to(tl.int64) * PAGE_TOKENS + position % PAGE_TOKENS) * STRIDE


@jit
def store_rows_kernel(
    count: tl.tensor,
    x: tl.tensor,
    pages: tl.tensor,
    page_tables: tl.tensor,
    lanes: tl.tensor,
    positions: tl.tensor,
    extra_pages: tl.tensor,
    page_lists: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    row, column, live, mask = elements(count, WIDTH)
    values = tl.load(x + row * X_STRIDE + column, mask, 0.0)
    position = tl.load(positions + row, live, 0)
    page = tl.load(page_tables + tl.load(lanes + row, live, 0) + position // PAGE_TOKENS, live, 0)
    tl.store(pages + _in_page(page, position, STRIDE) + column, values, mask)
    listed = tl.load(extra_pages + row, live, -1)
    more = tl.load(page_lists + listed, listed >= 0, 0)
    for echo in range(tl.max(more)):
        other = tl.load(page_lists + listed + 1 + echo, echo < more, 0)
        tl.store(pages + _in_page(other, position, STRIDE) + column, values, mask & (echo < more))


def store_rows(count: Tensor, x: Tensor, cache: CacheView) -> Op:
    paging = cache.pages, cache.page_tables, cache.lanes, cache.positions, cache.extra_pages, cache.page_lists
    strides: dict[str, object] = {"X_STRIDE": x.stride(0), "STRIDE": cache.pages.stride(1)}
    return over_elements(store_rows_kernel, x.shape[1], (count, x, *paging), strides)


@jit
def convolve_kernel(
    count: tl.tensor,
    pages: tl.tensor,
    page_tables: tl.tensor,
    lanes: tl.tensor,
    positions: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    row, column, live, mask = elements(count, WIDTH)
    table = page_tables + tl.load(lanes + row, live, 0)
    first = tl.load(positions + row, live, 0) - (TAPS - 1)
    total = tl.full(mask.shape, 0.0, tl.float32)
    for tap in tl.static_range(TAPS):
        position = first + tap
        page = tl.load(table + position // PAGE_TOKENS, live & (position >= 0), 0)
        values = tl.load(pages + _in_page(page, position, STRIDE) + column, mask & (position >= 0), 0.0)
        total += values * tl.load(taps + tap * WIDTH + column, column < WIDTH, 0.0)
    if bias is not None:
        total += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + row * OUT_STRIDE + column, total * sigmoid(total) if SILU else total, mask)


def convolve(count: Tensor, cache: CacheView, taps: Tensor, bias: Tensor | None, out: Tensor, *, silu: bool) -> Op:
    tensors = count, cache.pages, cache.page_tables, cache.lanes, cache.positions, taps, bias, out
    strides = {"STRIDE": cache.pages.stride(1), "OUT_STRIDE": out.stride(0)}
    return over_elements(convolve_kernel, taps.shape[1], tensors, {**strides, "TAPS": len(taps), "SILU": silu})


@jit
def delta_gates_kernel(
    count: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    row, head, _, mask = elements(count, WIDTH)
    inputs = x + row * X_STRIDE + head
    outputs = out + row * OUT_STRIDE + head
    tl.store(outputs, sigmoid(tl.load(inputs, mask, 0.0)), mask)
    step = tl.load(inputs + WIDTH, mask, 0.0) + tl.load(biases + head, head < WIDTH, 0.0)
    step = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
    tl.store(outputs + WIDTH, tl.exp(-step * tl.load(rates + head, head < WIDTH, 0.0)), mask)


def delta_gates(count: Tensor, x: Tensor, rates: Tensor, biases: Tensor, out: Tensor) -> Op:
    strides: dict[str, object] = {"X_STRIDE": x.stride(0), "OUT_STRIDE": out.stride(0)}
    return over_elements(delta_gates_kernel, len(rates), (count, x, rates, biases, out), strides)


@jit
def delta_rule_kernel(
    spans: tl.tensor,  # how many there are, each one's first row, then the number of rows
    queries: tl.tensor,
    updates: tl.tensor,
    states: tl.tensor,  # [pages, VALUE_HEADS, KEY_DIM, STATE_STRIDE]
    page_tables: tl.tensor,
    lanes: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    FIRST_LANE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """The program that has a lane goes on through the branches that follow it, which may start from its states."""
    head = tl.program_id(1)
    column = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :]
    dim = tl.arange(0, KEYS)[:, None]
    num_spans = tl.load(spans)
    key_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + dim
    value_at = head * VALUE_DIM + column
    own_states = states + (head * KEY_DIM + dim) * STATE_STRIDE + column
    PAGE_SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * STATE_STRIDE
    GATES: tl.constexpr = KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    for root in range(tl.program_id(2), num_spans, tl.num_programs(2)):
        span = root
        goes_on = (root == 0) | (tl.load(lanes + tl.load(spans + 1 + root)) >= FIRST_LANE)
        while goes_on:
            first_row = tl.load(spans + 1 + span)
            end_row = tl.load(spans + 2 + span)
            table = page_tables + tl.load(lanes + first_row)
            first = tl.load(positions + first_row)
            before = tl.load(table + first // PAGE_TOKENS - 1, first >= PAGE_TOKENS, 0).to(tl.int64)
            state = tl.load(own_states + before * PAGE_SIZE, (dim < KEY_DIM) & (first >= PAGE_TOKENS), 0.0)
            for offset in tl.range(-(first % PAGE_TOKENS), end_row - first_row, num_stages=5):
                position = first + offset
                row = first_row + offset
                page = tl.load(table + position // PAGE_TOKENS)
                update = updates + _in_page(page, position, STRIDE)
                is_new = position >= first
                key = tl.load(update + key_at, dim < KEY_DIM, 0.0)
                value = tl.load(update + KEY_HEADS * KEY_DIM + value_at, column < VALUE_DIM, 0.0)
                query = tl.load(queries + row * QUERY_STRIDE + key_at, (dim < KEY_DIM) & is_new, 0.0)
                state *= tl.load(update + GATES + VALUE_HEADS + head)
                state += key * ((value - tl.sum(state * key, 0)[None, :]) * tl.load(update + GATES + head))
                if is_new:
                    tl.store(out + row * OUT_STRIDE + value_at, tl.sum(state * query, 0)[None, :], column < VALUE_DIM)
                if position % PAGE_TOKENS == PAGE_TOKENS - 1:
                    tl.store(own_states + page.to(tl.int64) * PAGE_SIZE, state, dim < KEY_DIM)
            tl.debug_barrier()
            span += 1
            goes_on = tl.load(lanes + end_row, span < num_spans, FIRST_LANE) < FIRST_LANE


def plan_spans(count: Tensor, cache: CacheView, scratch: Callable[..., Tensor]) -> tuple[Op, Tensor]:
    """Plans the lanes' spans as attention plans its tiles, with tiles so large that no lane fills one."""
    rows = power_of_two(max(128, len(cache.lanes)))
    spans = scratch(len(cache.lanes) + 3, dtype=torch.int32)
    constants = {"TILE_ROWS": 2**30, "SPREAD_ROWS": 0, "ROWS": rows, "num_warps": min(32, max(4, rows // 128))}
    tensors = count, cache.lanes, cache.positions, None, spans, spans[-1:]
    return Op(plan_kernel, lambda _: (1,), tensors, constants), spans


def delta_rule(spans: Tensor, queries: Tensor, cache: CacheView, spec: DeltaSpec, out: Tensor) -> Op:
    (updates, states) = cache.recurrence
    keys = power_of_two(spec.key_dim)
    sizes = {"KEY_HEADS": spec.key_heads, "VALUE_HEADS": spec.value_heads, "KEY_DIM": spec.key_dim}
    sizes |= {"VALUE_DIM": spec.value_dim, "KEYS": keys, "STRIP": _STRIP, "num_warps": max(1, keys // 128)}
    strides = {"QUERY_STRIDE": queries.stride(0), "STRIDE": updates.stride(1), "STATE_STRIDE": states.stride(2)}
    return Op(
        delta_rule_kernel,
        lambda rows: (tiles(spec.value_dim, _STRIP), spec.value_heads, min(rows, _MOST_LANES)),
        (spans, queries, updates, states, cache.page_tables, cache.lanes, cache.positions, out),
        sizes | strides | {"OUT_STRIDE": out.stride(0), "FIRST_LANE": cache.first_lane},
    )
