"""Biases, bans and penalties, on one row's copy of its logits. Barriers order the threads' scattered writes."""

import triton.language as tl

from draftlane_runtime.backend.gpu import layout
from draftlane_runtime.backend.gpu.launch import jit

_SCATTERED = tl.constexpr(128)
_LARGEST = tl.constexpr(3.4028234663852886e38)


@jit
def add_biases(logits: tl.tensor, tokens: tl.tensor, count: tl.tensor) -> None:
    """The biases follow the tokens, which are distinct."""
    for start in range(0, count, _SCATTERED):
        index = start + tl.arange(0, _SCATTERED)
        places = logits + tl.load(tokens + index, index < count, 0)
        bias = tl.load(tokens + count + index, index < count, 0).to(tl.float32, bitcast=True)
        biased = tl.load(places, index < count, 0.0) + bias
        tl.debug_barrier()
        tl.store(places, biased, index < count)
    tl.debug_barrier()


@jit
def ban(logits: tl.tensor, tokens: tl.tensor, COUNT: tl.constexpr) -> None:
    for index in range(COUNT):
        tl.store(logits + tl.load(tokens + index), -float("inf"))
    tl.debug_barrier()


@jit
def penalise(
    logits: tl.tensor,
    tally: tl.tensor,  # scratch. Bit 0: seen. The rest: occurrences in the output.
    history: tl.tensor,
    position: tl.tensor,
    prompt_length: tl.tensor,
    reals: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for start in range(0, SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        tl.store(tally + token, 0, token < SIZE)
    tl.debug_barrier()
    # No atomics: equal tokens in a block count each other, so they all write the same number.
    for start in range(0, position, _SCATTERED):
        index = start + tl.arange(0, _SCATTERED)
        seen = tl.load(history + index, index < position, -1)
        repeats = tl.sum(((seen[:, None] == seen[None, :]) & (index >= prompt_length)[None, :]).to(tl.int32), 1)
        counted = (tl.load(tally + seen, seen >= 0, 0) | 1) + 2 * repeats
        tl.debug_barrier()
        tl.store(tally + seen, counted, seen >= 0)
        tl.debug_barrier()

    repetition = tl.load(reals + layout.REPETITION)
    presence, frequency = tl.load(reals + layout.PRESENCE), tl.load(reals + layout.FREQUENCY)
    for start in range(0, SIZE, BLOCK):
        token = start + tl.arange(0, BLOCK)
        marks, logit = tl.load(tally + token, token < SIZE, 0), tl.load(logits + token, token < SIZE, 0.0)
        wide = tl.where(logit > 0, logit.to(tl.float64) / repetition, logit.to(tl.float64) * repetition)
        wide -= frequency * (marks >> 1).to(tl.float64) + tl.where(marks > 1, presence, 0.0)
        penalised = tl.clamp(wide.to(tl.float32), -_LARGEST, _LARGEST)
        tl.store(logits + token, penalised, (marks > 0) & (logit > -float("inf")))
    tl.debug_barrier()
