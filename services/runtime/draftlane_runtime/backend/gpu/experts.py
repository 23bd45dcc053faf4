"""The experts' matmuls. A pair is a row and one of its experts. Each expert's pairs are listed, and cut into tiles."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two
from draftlane_runtime.backend.gpu.matmul import finish, small_tiling
from draftlane_runtime.backend.gpu.weights import Tiled, load_weights
from draftlane_runtime.backend.interface import Choices
from draftlane_runtime.errors import ModelError

_LISTED_PAIRS = 1024


def stack(matrices: Sequence[Tiled]) -> list[Tiled]:
    """The same matrices, end to end, so that a kernel finds each from the first."""
    if len({(each.shape, each.kind, each.group, each.dtype, each.zeros is None) for each in matrices}) > 1:
        raise ModelError("a layer's experts are not all quantized alike")
    if orders := [each.order for each in matrices if each.order is not None]:
        in_order = orders[0].sort().values
        matrices = [replace(each, order=in_order if each.order is None else each.order) for each in matrices]
    names = [name for name in ("data", "scales", "zeros", "order") if getattr(matrices[0], name) is not None]
    stacks = {name: torch.stack([getattr(each, name) for each in matrices]) for name in names}
    return [replace(each, **{name: stacks[name][at] for name in names}) for at, each in enumerate(matrices)]  # type: ignore[arg-type]


@jit
def list_pairs_kernel(
    count: tl.tensor,
    chosen: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,  # [experts, MAX_ROWS]
    PER_ROW: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    end = tl.load(count) * PER_ROW
    found = 0
    for start in range(0, end, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        is_own = (tl.load(chosen + pair, pair < end, -1) == expert).to(tl.int32)
        tl.store(lists + expert * MAX_ROWS + found + tl.cumsum(is_own) - 1, pair, is_own > 0)
        found += tl.sum(is_own)
    tl.store(counts + expert, found)


@jit
def expert_matmul_kernel(
    counts: tl.tensor,
    lists: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,  # [EXPERTS, WIDTH, STEPS * DEPTH]
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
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
    X_STRIDE: tl.constexpr,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    each = tl.arange(0, PADDED)
    own_tiles = (tl.load(counts + each, each < EXPERTS, 0) + (ROWS - 1)) // ROWS
    is_before = tl.cumsum(own_tiles) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    place = (tl.program_id(0) - tl.sum(tl.where(is_before, own_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    live = place < tl.load(counts + expert)
    pair = tl.load(lists + expert * MAX_ROWS + place, live, 0)
    xs = x + (pair // PER_ROW * X_STRIDE + pair % PER_ROW * (INPUTS if BY_SLOT else 0))[:, None]
    output = (expert * WIDTH + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(STEPS):
        k = step * DEPTH + tl.arange(0, DEPTH)
        wanted = live[:, None] if INPUTS == STEPS * DEPTH else live[:, None] & (k < INPUTS)[None, :]
        source = k if order is None else tl.load(order + expert * INPUTS + k, k < INPUTS, 0)
        left = tl.load(xs + source[None, :], wanted, 0.0)
        if scales is None:
            right = tl.load(weight + output * STRIDE + k[None, :])
        else:
            right = load_weights(
                weight, scales, zeros, output, step * DEPTH, KIND, GROUP, GROUPS, STRIDE, COLUMNS, DEPTH
            )
            right = right.to(left.dtype)
        total = tl.dot(left.to(right.dtype), tl.trans(right), total, input_precision="ieee")
    starts = pair // PER_ROW * OUT_STRIDE + pair % PER_ROW * OUTPUTS
    finish(total, out, starts, live, OUTPUTS, GATED, GELU, False, ROWS, COLUMNS)


def list_pairs(count: Tensor, choices: Choices) -> Op:
    constants = {"PER_ROW": choices.experts.shape[1], "MAX_ROWS": len(choices.experts), "PAIRS": _LISTED_PAIRS}
    tensors = count, choices.experts, choices.counts, choices.lists
    return Op(list_pairs_kernel, lambda _: (len(choices.counts),), tensors, constants)


def multiply(x: Tensor, choices: Choices, first: Tiled, out: Tensor, *, by_slot: bool, gelu: bool) -> Op:
    """The launch that multiplies rows by their experts' matrices. `first` is the first matrix of their stack."""
    (max_rows, per_row) = choices.experts.shape
    experts = len(choices.counts)
    tiling = small_tiling(first, x)
    (width, padded_inputs) = first.shape
    pairs = {"EXPERTS": experts, "PADDED": power_of_two(experts), "MAX_ROWS": max_rows, "PER_ROW": per_row}
    walk = {"BY_SLOT": by_slot, "INPUTS": x.shape[1] // (per_row if by_slot else 1), "X_STRIDE": x.stride(0)}
    walk |= {"STEPS": padded_inputs // tiling.depth, "WIDTH": width}
    ending = {"OUTPUTS": out.shape[1] // per_row, "OUT_STRIDE": out.stride(0), "GATED": first.gated, "GELU": gelu}
    return Op(
        expert_matmul_kernel,
        # Each expert in use may end with a tile that is not full.
        lambda rows: (min(rows * per_row, experts) + rows * per_row // tiling.rows, width // tiling.columns),
        (choices.counts, choices.lists, x, first.data, first.scales, first.zeros, first.order, out),
        first.constants | pairs | walk | ending | tiling.constants,
    )
