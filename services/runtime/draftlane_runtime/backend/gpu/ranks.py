"""Top-k and top-p with no sort. Likelier tokens have lower ranks, and so do lower ids among equals.

Masses are integers, so their sums do not depend on order.
"""

from typing import Any

import triton.language as tl

from draftlane_runtime.backend.gpu.launch import jit

IDS = tl.constexpr(2**30)  # the low part of a rank is the token
UNIT_MASS = tl.constexpr(2**40)  # the top token's
FIRST_RANK, LAST_RANK = tl.constexpr(-(2**61)), tl.constexpr(2**61)


@jit
def rank_of(logit: tl.tensor, token: tl.tensor) -> Any:
    bits = (logit + 0.0).to(tl.int32, bitcast=True)  # -0 ranks as 0
    return tl.where(bits < 0, bits & 0x7FFFFFFF, -1 - bits).to(tl.int64) * IDS + token


@jit
def survey(
    logits: tl.tensor, bound: tl.tensor, top: tl.tensor, scale: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """The mass of the ranks up to `bound`, the last of them, and the first after. At scale 0 all weigh the same."""
    mass = tl.full((BLOCK,), 0, tl.int64)
    below, above = tl.full((BLOCK,), FIRST_RANK, tl.int64), tl.full((BLOCK,), LAST_RANK, tl.int64)
    for start in range(0, SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < SIZE, 0.0)
        rank = rank_of(logit, token)
        inside = (token < SIZE) & (rank <= bound)
        weight = tl.exp(tl.maximum(logit - top, -3e38) * scale)
        mass += (tl.where(inside, weight, 0.0) * UNIT_MASS).to(tl.int64)
        below = tl.where(inside, tl.maximum(below, rank), below)
        above = tl.where((token < SIZE) & (rank > bound), tl.minimum(above, rank), above)
    return tl.sum(mass), tl.max(below), tl.min(above)


@jit
def rank_reaching(
    logits: tl.tensor,
    goal: tl.tensor,
    last: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    """The rank, `last` at most, at which the running mass first reaches `goal`. It bisects between real ranks."""
    low, high = rank_of(top, 0), last
    while low < high:
        mass, below, above = survey(logits, low + (high - low) // 2, top, scale, SIZE, BLOCK)
        low, high = tl.where(mass >= goal, low, above), tl.where(mass >= goal, below, high)
    return high
