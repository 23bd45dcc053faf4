"""How LoRA adapters lie in a device's memory, which is the same on every back end.

An adapter is one run of lines in the pool. It starts with an ENTRY for each of the model's linear layers, and the
layers' matrices follow, in the dtypes of its file. A is [rank / RANK_UNIT][inputs / INPUT_UNIT][RANK_UNIT][INPUT_UNIT],
and B is [strips][rank][STRIP_COLUMNS], both padded with zeros. So a row reads each as one stream.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from struct import Struct
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# These are mirrored in csrc/ops.h.
LINE_BYTES = 64
RANK_UNIT = 4
INPUT_UNIT = 16
STRIP_COLUMNS = 64
DTYPE_CODES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}
ENTRY = Struct("4if")
"""The lines at which A and B start, counted from the adapter's own start; the rank, or 0; the dtype; and the scale."""

NO_ADAPTER = -1
EMPTY_ADAPTER = 0  # the pool starts with one that changes no layer


class Strip(NamedTuple):
    """Up to STRIP_COLUMNS neighbouring outputs of a matrix, all from one layer."""

    layer: int  # among the matrix's own
    half: int  # 1 for the up outputs of a gated matrix
    first: int  # its first column within that half
    width: int
    place: int  # among its layer's strips


@dataclass(frozen=True)
class Source:
    """The linear layers that a matrix was made of, by the names that adapters know them by."""

    names: tuple[str, ...]
    widths: tuple[int, ...]
    inputs: int
    rows: tuple[range, ...]  # of all the layers' outputs, those that this rank has, in its order
    gated: bool = False


class Site(NamedTuple):
    """What the kernels need to adapt one matrix."""

    first_entry: Tensor  # int32 [1]: the place of its first layer's ENTRY
    strips: Tensor  # int32, with a row for each Strip


@dataclass(frozen=True, kw_only=True)
class AdapterTensors:
    pool: Tensor  # int32
    row_adapters: Tensor  # for each row, the line at which its adapter starts, or NO_ADAPTER
    max_rank: int  # a multiple of RANK_UNIT
    site_of: Callable[[Source], Site]


def cut_into_strips(source: Source) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns a row for each Strip, and another with the outputs of its layer that it has, padded with -1."""
    return _cut(source.widths, source.rows, source.gated)


@lru_cache(maxsize=64)
def _cut(widths: tuple[int, ...], rows: tuple[range, ...], gated: bool) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    own = np.concatenate([np.arange(each.start, each.stop) for each in rows])
    starts = np.array([0, *accumulate(widths)])
    layers = np.searchsorted(starts, own, side="right") - 1
    halves, columns = np.divmod(np.arange(len(own)), len(own) // (1 + gated))
    edges = 1 + np.flatnonzero(np.diff(layers) | np.diff(halves))
    counts = [0] * len(widths)
    strips = []
    outputs = []
    for start, end in pairwise([0, *edges.tolist(), len(own)]):
        layer = layers[start]
        for first in range(start, end, STRIP_COLUMNS):
            width = min(STRIP_COLUMNS, end - first)
            strips.append(Strip(layer, halves[first], columns[first], width, counts[layer]))
            outputs.append([*(own[first : first + width] - starts[layer]).tolist(), *[-1] * (STRIP_COLUMNS - width)])
            counts[layer] += 1
    return np.array(strips, np.int32), np.array(outputs, np.int32)
