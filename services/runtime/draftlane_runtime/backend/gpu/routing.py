"""What comes before and after the experts' own matmuls: see route and mix in interface.py."""

import triton.language as tl
from torch import Tensor

from draftlane_runtime.backend.gpu.elementwise import elements, over_elements, sigmoid
from draftlane_runtime.backend.gpu.launch import Op, jit, power_of_two, tiles
from draftlane_runtime.backend.interface import Routing

_ROWS = 4


@jit
def route_kernel(
    count: tl.tensor,
    logits: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    EPSILON: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    live = row < tl.load(count)
    ranks = tl.load(logits + row * STRIDE + expert, live & (expert < EXPERTS), -float("inf"))
    if SIGMOID:
        shares = sigmoid(ranks)
        ranks = shares if biases is None else shares + tl.load(biases + expert, expert < EXPERTS, 0.0)
    else:
        shares = tl.exp(ranks - tl.max(ranks, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    ranks = tl.where(ranks == ranks, ranks, -float("inf"))  # a NaN lives on in the shares
    slots = tl.full((ROWS, PADDED), -1, tl.int32)
    for slot in range(PER_ROW):
        is_left = (slots < 0) & (expert < EXPERTS)
        top = tl.max(tl.where(is_left, ranks, -float("inf")), 1)[:, None]
        slots = tl.where(expert == tl.min(tl.where(is_left & (ranks == top), expert, PADDED), 1)[:, None], slot, slots)
    if NORMALISE:
        shares /= tl.sum(tl.where(slots >= 0, shares, 0.0), 1)[:, None] + EPSILON
    shares *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    tl.store(chosen + row * PER_ROW + slots, expert, live & (slots >= 0))
    tl.store(weights + row * PER_ROW + slots, shares, live & (slots >= 0))


def route(count: Tensor, logits: Tensor, routing: Routing, chosen: Tensor, weights: Tensor) -> Op:
    experts = len(routing.scales)
    sizes = {"EXPERTS": experts, "PER_ROW": routing.per_row, "ROWS": _ROWS, "PADDED": power_of_two(experts)}
    rule = {"SIGMOID": routing.sigmoid, "NORMALISE": routing.normalise, "EPSILON": routing.epsilon}
    tensors = count, logits, routing.biases, routing.scales, chosen, weights
    return Op(route_kernel, lambda rows: (tiles(rows, _ROWS),), tensors, {**sizes, **rule, "STRIDE": logits.stride(0)})


@jit
def mix_kernel(
    count: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    PER_ROW: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    row, column, live, mask = elements(count, WIDTH)
    total = tl.full(mask.shape, 0.0, tl.float32)
    for slot in tl.static_range(PER_ROW):
        weight = tl.load(weights + row * PER_ROW + slot, live, 0.0)
        total += tl.load(x + row * X_STRIDE + slot * WIDTH + column, mask, 0.0) * weight
    if ADD:
        total += tl.load(out + row * OUT_STRIDE + column, mask, 0.0)
    tl.store(out + row * OUT_STRIDE + column, total, mask)


def mix(count: Tensor, x: Tensor, weights: Tensor, out: Tensor, *, add: bool) -> Op:
    constants = {"PER_ROW": weights.shape[1], "X_STRIDE": x.stride(0), "OUT_STRIDE": out.stride(0), "num_warps": 8}
    return over_elements(mix_kernel, out.shape[1], (count, x, weights, out), {**constants, "ADD": add})
