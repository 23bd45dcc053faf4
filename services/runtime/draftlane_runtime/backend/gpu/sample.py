"""Keyed sampling, as csrc/sample.c specifies it. One program has each row, so no other row can matter."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu import layout
from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two
from draftlane_runtime.backend.gpu.noise import gumbel, position_key, token_bits
from draftlane_runtime.backend.gpu.penalties import add_biases, ban, penalise
from draftlane_runtime.backend.gpu.ranks import FIRST_RANK, IDS, LAST_RANK, UNIT_MASS, rank_of, rank_reaching, survey
from draftlane_runtime.backend.interface import BatchTensors

_WARPS, _LEAST_BLOCK, _MOST_BLOCK = 16, 512, 4096  # at least an element a thread, or threads would share one


@jit
def _copy_and_find_top(source: tl.tensor, copy: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Any:
    """A NaN counts as infinity. `copy` may be None."""
    top = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(source + token, token < SIZE, -float("inf"))
        top = tl.maximum(top, tl.where(logit == logit, logit, float("inf")))
        if copy is not None:
            tl.store(copy + token, logit, token < SIZE)
    tl.debug_barrier()
    return tl.max(top)


@jit
def _list_logprobs(
    raw: tl.tensor, top: tl.tensor, wanted: tl.tensor, result: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """Returns the logarithm of the row's sum, with the top logit at zero."""
    mass, _, _ = survey(raw, tl.full((), LAST_RANK, tl.int64), top, 1.0, SIZE, BLOCK)
    log_sum, rank = tl.log(mass.to(tl.float32) / UNIT_MASS), tl.full((), FIRST_RANK, tl.int64)
    for index in range(wanted):
        _, _, rank = survey(raw, rank, top, 1.0, SIZE, BLOCK)
        token = (rank & (IDS - 1)).to(tl.int32)
        tl.store(result + layout.TOP_TOKENS + index, token)
        tl.store(result + layout.TOP_VALUES + index, (tl.load(raw + token) - top - log_sum).to(tl.int32, bitcast=True))
    return log_sum


@jit
def _draw(
    logits: tl.tensor,
    top: tl.tensor,
    reals: tl.tensor,
    whole: tl.tensor,
    position: tl.tensor,
    trace: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    """Returns the token, how many were kept, the margin and the runner-up."""
    temperature, top_k = tl.load(reals + layout.TEMPERATURE), tl.load(whole + layout.TOP_K)
    top_p, min_p = tl.load(reals + layout.TOP_P), tl.load(reals + layout.MIN_P)
    scale, lowest, last = 1.0, -float("inf"), tl.full((), LAST_RANK, tl.int64)
    if temperature > 0:
        scale = tl.clamp((1 / temperature).to(tl.float32), 1e-30, 1e30)
        lowest = tl.log(min_p).to(tl.float32)
        if (top_k > 0) & (top_k < SIZE):
            last = rank_reaching(logits, top_k * UNIT_MASS, last, top, 0.0, SIZE, BLOCK)
        if top_p < 1:
            mass, last, _ = survey(logits, last, top, scale, SIZE, BLOCK)
            goal = tl.maximum(tl.ceil(top_p * mass.to(tl.float64)).to(tl.int64), 1)
            last = rank_reaching(logits, goal, last, top, scale, SIZE, BLOCK)

    key = position_key(tl.load(whole + layout.SEED), position)
    best, second = tl.full((BLOCK,), -float("inf"), tl.float32), tl.full((BLOCK,), -float("inf"), tl.float32)
    best_token, second_token, kept = tl.arange(0, BLOCK), tl.arange(0, BLOCK), tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < SIZE, -float("inf"))
        score = (logit - top) * scale
        if temperature > 0:
            passes = (logit > -float("inf")) & (score >= lowest) & (rank_of(logit, token) <= last)
            kept += passes.to(tl.int32)
            if trace is not None:
                tl.store(trace + tl.program_id(0) * SIZE + token, 1, passes)
            score = tl.where(passes, score + gumbel(token_bits(key, token)), -float("inf"))
        second_token = tl.where(score > best, best_token, tl.where(score > second, token, second_token))
        best_token = tl.where(score > best, token, best_token)
        best, second = tl.maximum(best, score), tl.maximum(second, tl.minimum(best, score))
    winning = tl.max(best)
    winner = tl.min(tl.where(best == winning, best_token, SIZE))
    rest, rest_token = (
        tl.where(best_token == winner, second, best),
        tl.where(best_token == winner, second_token, best_token),
    )
    next_best = tl.max(rest)
    runner_up = tl.where(next_best > -float("inf"), tl.min(tl.where(rest == next_best, rest_token, SIZE)), winner)
    return winner, tl.maximum(tl.sum(kept), 1), winning - next_best, runner_up


@jit
def sample_kernel(
    count: tl.tensor,
    draw_lanes: tl.tensor,
    draw_positions: tl.tensor,
    heap: tl.tensor,
    all_reals: tl.tensor,  # the settings, as doubles
    all_whole: tl.tensor,  # and as integers
    all_raw: tl.tensor,
    all_logits: tl.tensor,  # scratch
    all_tallies: tl.tensor,  # scratch
    bans: tl.tensor,
    results: tl.tensor,
    trace: tl.tensor,
    BANS: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(count):
        return
    settings, position = tl.load(draw_lanes + row) * layout.SETTINGS_SIZE, tl.load(draw_positions + row)
    reals, whole, result = all_reals + settings, all_whole + settings, results + row * layout.RESULT_SIZE
    raw, logits, tally = all_raw + row * STRIDE, all_logits + row * STRIDE, all_tallies + row * STRIDE
    tl.store(result + layout.TOKEN, -1)
    raw_top = _copy_and_find_top(raw, logits, SIZE, BLOCK)
    if tl.abs(raw_top) == float("inf"):
        return

    log_sum, wanted = 0.0, tl.load(whole + layout.TOP_LOGPROBS).to(tl.int32)
    if wanted >= 0:
        log_sum = _list_logprobs(raw, raw_top, wanted, result, SIZE, BLOCK)

    top, biases = raw_top, tl.load(whole + layout.BIAS_COUNT).to(tl.int32)
    banning, history = position < tl.load(whole + layout.BAN_UNTIL), tl.load(whole + layout.HISTORY_START)
    if (biases > 0) | banning | (history >= 0):
        add_biases(logits, heap + tl.load(whole + layout.BIAS_START), biases)
        if banning:
            ban(logits, bans, BANS)
        if history >= 0:
            penalise(logits, tally, heap + history, position, tl.load(whole + layout.PROMPT_LENGTH), reals, SIZE, BLOCK)
        top = _copy_and_find_top(logits, None, SIZE, BLOCK)
    if tl.abs(top) == float("inf"):
        return

    token, kept, margin, runner_up = _draw(logits, top, reals, whole, position, trace, SIZE, BLOCK)
    tl.store(result + layout.TOKEN, token)
    tl.store(result + layout.RUNNER_UP, runner_up)
    tl.store(result + layout.KEPT, kept)
    tl.store(result + layout.MARGIN, margin.to(tl.int32, bitcast=True))
    tl.store(result + layout.LOGPROB, (tl.load(raw + token) - raw_top - log_sum).to(tl.int32, bitcast=True))


def sample(
    logits: Tensor, inputs: BatchTensors, bans: Tensor, results: Tensor, trace: Tensor | None, scratch: Tensor
) -> Op:
    tables = (inputs.logit_count, inputs.draw_lanes, inputs.draw_positions, inputs.heap)
    settings = inputs.settings.view(torch.float64), inputs.settings.view(torch.int64)
    block = min(max(power_of_two(logits.shape[1]), _LEAST_BLOCK), _MOST_BLOCK)
    return Op(
        sample_kernel,
        lambda rows: (rows,),
        (*tables, *settings, logits, scratch[0], scratch[1].view(torch.int32), bans, results, trace),
        {"BANS": len(bans), "STRIDE": logits.stride(0), "SIZE": logits.shape[1], "BLOCK": block, "num_warps": _WARPS},
    )
