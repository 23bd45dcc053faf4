"""What the sampling kernels share. A row is cut into blocks, whose programs leave notes for the next kernel's.

Likelier tokens have lower ranks, and so do lower ids among equals. Masses are integers, so no sum depends on its order.
"""

from typing import Any

from draftlane_runtime.backend.gpu import layout
from draftlane_runtime.backend.gpu.launch import jit, tl

IDS = tl.constexpr(2**30)  # the low part of a rank is the token
UNIT_MASS = tl.constexpr(2**40)  # the top token's
FIRST_RANK = tl.constexpr(-(2**61))
LAST_RANK = tl.constexpr(2**61)

# A block's notes, in 64-bit words. The first four are ranks, and so is LAST_KEPT, which only the first block has.
RAW_TOP, TOP, BEST, SECOND, KEPT, SHOWN_MASS, NUM_LISTED, LAST_KEPT, COARSE_BINS = map(tl.constexpr, range(9))
FINE_BINS = tl.constexpr(24)
TOP_RANKS = tl.constexpr(40)
NOTES = tl.constexpr(64)


@jit
def rank_of(logit: tl.tensor, token: tl.tensor) -> Any:
    bits = (logit + 0.0).to(tl.int32, bitcast=True)  # -0 ranks as 0
    return tl.where(bits < 0, bits & 0x7FFFFFFF, -1 - bits).to(tl.int64) * IDS + token


@jit
def token_of(rank: tl.tensor) -> Any:
    return (rank & (IDS - 1)).to(tl.int32)


@jit
def logit_of(rank: tl.tensor) -> Any:
    high = (rank >> 30).to(tl.int32)
    return tl.where(high < 0, -1 - high, high | -(2**31)).to(tl.float32, bitcast=True)


@jit
def mass_of(logit: tl.tensor, top: tl.tensor, scale: tl.tensor) -> Any:
    """A token's unnormalised probability, as an integer. At scale 0 all tokens weigh the same."""
    return (tl.exp(tl.maximum(logit - top, -3e38) * scale) * UNIT_MASS).to(tl.int64)


@jit
def read_notes(notes: tl.tensor, field: tl.constexpr, BLOCKS: tl.constexpr) -> Any:
    """Reads one note of every block in the row.

    BLOCKS is a power of two, and the blocks past the vocabulary have notes too.
    """
    return tl.load(notes + tl.arange(0, BLOCKS) * NOTES + field)


@jit
def open_row(
    count: tl.tensor, draw_lanes: tl.tensor, all_settings: tl.tensor, all_notes: tl.tensor, BLOCKS: tl.constexpr
) -> Any:
    """This program's row: its settings, its notes, and whether it is live."""
    row = tl.program_id(0)
    live = row < tl.load(count)
    return (
        all_settings + tl.load(draw_lanes + row, live, 0) * layout.SETTINGS_SIZE,
        all_notes + row * (BLOCKS * NOTES),
        live,
    )


@jit
def real(settings: tl.tensor, field: tl.constexpr) -> Any:
    return tl.load(settings + field).to(tl.float64, bitcast=True)


@jit
def scale_of(settings: tl.tensor) -> Any:
    temperature = real(settings, layout.TEMPERATURE)
    return tl.where(temperature > 0, tl.clamp((1 / temperature).to(tl.float32), 1e-30, 1e30), 1.0)


@jit
def tops_of(notes: tl.tensor, BLOCKS: tl.constexpr) -> Any:
    """The row's top logit as the model gave it, and as adjusted, and whether both are finite."""
    raw_top = logit_of(tl.min(read_notes(notes, RAW_TOP, BLOCKS)))
    top = logit_of(tl.min(read_notes(notes, TOP, BLOCKS)))
    return raw_top, top, (tl.abs(raw_top) < float("inf")) & (tl.abs(top) < float("inf"))
