"""Keyed sampling, as csrc/sample.c specifies it. No program has more than one row, so no other row can matter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from draftlane_runtime.backend.gpu import layout, sample_rows
from draftlane_runtime.backend.gpu.filters import cut_kernel, is_filtered, list_kernel, weigh_kernel
from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two, tiles, tl
from draftlane_runtime.backend.gpu.noise import gumbel, position_key, token_bits
from draftlane_runtime.backend.gpu.penalties import adjust_kernel
from draftlane_runtime.backend.gpu.sample_rows import (
    FIRST_RANK,
    LAST_RANK,
    NOTES,
    UNIT_MASS,
    logit_of,
    mass_of,
    open_row,
    rank_of,
    read_notes,
    real,
    scale_of,
    token_of,
    tops_of,
)
from draftlane_runtime.backend.interface import BatchTensors

_WARPS = 16
_LEAST_BLOCK = 512  # at least an element a thread, or threads would share one
_MOST_BLOCK = 4096
_TOP_RANKS = tl.constexpr(32)  # room for the most log-probabilities


@jit
def _shown_terms(settings: tl.tensor, raw_top: tl.tensor, top: tl.tensor) -> Any:
    """Whether the log-probabilities are processed, and the top logit and the scale of their softmax."""
    is_processed = tl.load(settings + layout.PROCESSED_LOGPROBS) != 0
    return is_processed, tl.where(is_processed, top, raw_top), tl.where(is_processed, scale_of(settings), 1.0)


@jit
def draw_kernel(
    count: tl.tensor,
    draw_lanes: tl.tensor,
    all_settings: tl.tensor,
    all_notes: tl.tensor,
    all_logits: tl.tensor,
    all_raw: tl.tensor,
    draw_positions: tl.tensor,
    trace: tl.tensor,
    RAW_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Finds each block's two best scores, and its part in the log-probabilities."""
    settings, notes, live = open_row(count, draw_lanes, all_settings, all_notes, BLOCKS)
    if not live:
        return
    raw_top, top, is_finite = tops_of(notes, BLOCKS)
    if not is_finite:
        return
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(all_logits + row * (BLOCKS * BLOCK) + token)
    out = notes + tl.program_id(1) * NOTES
    score = (logit - top) * scale_of(settings)
    kept = tl.full((), 0, tl.int64)
    if real(settings, layout.TEMPERATURE) > 0:
        last = tl.load(notes + sample_rows.LAST_KEPT, is_filtered(settings, SIZE), LAST_RANK)
        lowest = tl.log(real(settings, layout.MIN_P)).to(tl.float32)
        passes = (logit > -float("inf")) & (score >= lowest) & (rank_of(logit, token) <= last)
        kept = tl.sum(passes.to(tl.int64))
        if trace is not None:
            tl.store(trace + row * SIZE + token, 1, passes)
        key = position_key(tl.load(settings + layout.SEED), tl.load(draw_positions + row))
        score = tl.where(passes, score + gumbel(token_bits(key, token)), -float("inf"))
        logit = tl.where(passes, logit, -float("inf"))
    ranks = rank_of(score, token)
    best = tl.min(ranks)
    tl.store(out + sample_rows.BEST, best)
    tl.store(out + sample_rows.SECOND, tl.min(tl.where(ranks > best, ranks, LAST_RANK)))
    tl.store(out + sample_rows.KEPT, kept)

    wanted = tl.load(settings + layout.TOP_LOGPROBS).to(tl.int32)
    if wanted >= 0:
        is_processed, shown_top, shown_scale = _shown_terms(settings, raw_top, top)
        raw = tl.load(all_raw + row * RAW_STRIDE + token, token < SIZE, -float("inf"))
        shown = tl.where(is_processed, logit, raw)
        tl.store(out + sample_rows.SHOWN_MASS, tl.sum(mass_of(shown, shown_top, shown_scale)))
        shown_ranks = rank_of(shown, token)
        rank = tl.full((), FIRST_RANK, tl.int64)
        for index in range(wanted):
            rank = tl.min(tl.where(shown_ranks > rank, shown_ranks, LAST_RANK))
            tl.store(out + sample_rows.TOP_RANKS + index, rank)


@jit
def choose_kernel(
    count: tl.tensor,
    draw_lanes: tl.tensor,
    all_settings: tl.tensor,
    all_notes: tl.tensor,
    all_logits: tl.tensor,
    all_raw: tl.tensor,
    results: tl.tensor,
    RAW_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    settings, notes, live = open_row(count, draw_lanes, all_settings, all_notes, BLOCKS)
    if not live:
        return
    result = results + tl.program_id(0) * layout.RESULT_SIZE
    raw = all_raw + tl.program_id(0).to(tl.int64) * RAW_STRIDE
    logits = all_logits + tl.program_id(0).to(tl.int64) * (BLOCKS * BLOCK)
    raw_top, top, is_finite = tops_of(notes, BLOCKS)
    if not is_finite:
        tl.store(result + layout.TOKEN, -1)
        return

    is_processed, shown_top, shown_scale = _shown_terms(settings, raw_top, top)
    log_sum = 0.0
    wanted = tl.load(settings + layout.TOP_LOGPROBS).to(tl.int32)
    if wanted >= 0:
        log_sum = tl.log(tl.sum(read_notes(notes, sample_rows.SHOWN_MASS, BLOCKS)).to(tl.float32) / UNIT_MASS)
        place = tl.arange(0, _TOP_RANKS)[None, :]
        rank = tl.full((), FIRST_RANK, tl.int64)
        ranks = tl.load(
            notes + tl.arange(0, BLOCKS)[:, None] * NOTES + sample_rows.TOP_RANKS + place, place < wanted, LAST_RANK
        )
        for index in range(wanted):
            rank = tl.min(tl.where(ranks > rank, ranks, LAST_RANK))
            tl.store(result + layout.TOP_TOKENS + index, token_of(rank))
            value = (logit_of(rank) - shown_top) * shown_scale - log_sum
            tl.store(result + layout.TOP_VALUES + index, value.to(tl.int32, bitcast=True))

    bests = read_notes(notes, sample_rows.BEST, BLOCKS)
    best = tl.min(bests)
    second = tl.min(tl.where(bests == best, read_notes(notes, sample_rows.SECOND, BLOCKS), bests))
    token = token_of(best)
    tl.store(result + layout.TOKEN, token)
    tl.store(result + layout.RUNNER_UP, tl.where(logit_of(second) > -float("inf"), token_of(second), token))
    tl.store(result + layout.KEPT, tl.maximum(tl.sum(read_notes(notes, sample_rows.KEPT, BLOCKS)), 1))
    tl.store(result + layout.MARGIN, (logit_of(best) - logit_of(second)).to(tl.int32, bitcast=True))
    shown = tl.where(is_processed, tl.load(logits + token), tl.load(raw + token))
    tl.store(result + layout.LOGPROB, ((shown - shown_top) * shown_scale - log_sum).to(tl.int32, bitcast=True))


def sample(
    raw: Tensor,
    inputs: BatchTensors,
    *,
    token_pages: Tensor,
    bans: Tensor,
    trace: Tensor | None,
    scratch: Callable[..., Tensor],
) -> list[Op]:
    rows, size = raw.shape
    block = min(max(power_of_two(size), _LEAST_BLOCK), _MOST_BLOCK)
    blocks = power_of_two(tiles(size, block))
    logits = scratch(rows, blocks * block)
    listed = scratch(rows, blocks * block, dtype=torch.int32)
    notes = scratch(rows, blocks, NOTES.value, dtype=torch.int64)
    row = inputs.draw_count, inputs.draw_lanes, inputs.settings.view(torch.int64), notes
    sizes = {"BLOCK": block, "BLOCKS": blocks}
    shape = sizes | {"SIZE": size, "num_warps": _WARPS}
    stride = {"RAW_STRIDE": raw.stride(0)}
    history = inputs.draw_positions, inputs.wanted, inputs.lanes, inputs.words, token_pages

    def each_block(rows: int) -> tuple[int, ...]:
        return rows, blocks

    return [
        Op(
            adjust_kernel, each_block, (*row, logits, listed, raw, *history, bans), shape | stride | {"BANS": len(bans)}
        ),
        *(Op(weigh_kernel, each_block, (*row, logits), shape | {"FINE": fine}) for fine in (False, True)),
        Op(list_kernel, each_block, (*row, logits, listed), shape),
        Op(cut_kernel, lambda rows: (rows,), (*row, logits, listed), shape),
        Op(draw_kernel, each_block, (*row, logits, raw, inputs.draw_positions, trace), shape | stride),
        Op(choose_kernel, lambda rows: (rows,), (*row, logits, raw, inputs.results), stride | sizes),
    ]
