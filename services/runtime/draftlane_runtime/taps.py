"""A target's side of a head: it takes the residual stream at some layers, and fuses that into a feature for each row.

All is recorded at start, over blank matrices. So a new fusion only fills some in, and a pass only says which to use.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_proto.fusion import Fusion
from draftlane_runtime.backend.batch import TAP_SLOT, InputBatch
from draftlane_runtime.backend.interface import Call, TapTensors

_UNUSED = TAP_SLOT.pack(-1, -1, 0, 0.0, 0)


@dataclass(frozen=True, eq=False)
class PlacedFusion:
    fusion: Fusion
    slots: Sequence[int]  # one for each tap


def slot_bytes(width: int, max_rows: int) -> int:
    """The most memory that a slot takes, for its matrix and its inputs."""
    return width * (2 * width + 4 * max_rows)


def tap_tables(num_slots: int, max_rows: int) -> dict[str, int]:
    """The sizes of the tables that taps need in the InputBatch."""
    return {"tap_count": 1, "row_fusions": max_rows, "tap_slots": num_slots * TAP_SLOT.size // 4} if num_slots else {}


class Taps:
    def __init__(self, inputs: InputBatch, width: int, num_slots: int) -> None:
        self._inputs = inputs
        backend = inputs.backend
        rows = inputs.max_rows
        self.matrices = [backend.blank_matrix(width, width) for _ in range(num_slots)]
        self.tensors = TapTensors(
            count=inputs.table("tap_count"),
            row_fusions=inputs.table("row_fusions"),
            slots=inputs.table("tap_slots"),
            inputs=backend.activations(num_slots * rows, width, feeding=self.matrices[0]),
            sums=backend.activations(rows, width),
            mean_squares=backend.activations(rows, 1),
        )
        self._features = backend.zeros(rows, width, dtype=torch.int16)
        *self._products, self._narrow = (backend.program(rows, self.tensors.count) for _ in range(num_slots + 1))
        for program, matrix, x in zip(
            self._products, self.matrices, torch.split(self.tensors.inputs, rows), strict=True
        ):
            program.matmul(x, matrix, out=self.tensors.sums, add=True)
        self._narrow.narrow(self.tensors, self._features)
        for program in (*self._products, self._narrow):
            program.seal()
        self._used_slots: list[int] = []
        self._raw_slots: list[int] = []
        self._rows = 0

    def stage(self, spans: Sequence[tuple[PlacedFusion | None, int]]) -> None:
        """The fusion and the rows of each of a pass's spans, or none at all if no span has a fusion."""
        self._rows = sum([rows for _, rows in spans])
        self._inputs.fill("tap_count", [self._rows])
        if not spans:
            return
        slots = [_UNUSED] * len(self.matrices)
        self._used_slots = []
        fusions = dict.fromkeys(placed for placed, _ in spans if placed)
        self._raw_slots = _raw_slots(fusions)
        for placed in fusions:
            fusion = placed.fusion
            if not fusion.is_raw:
                self._used_slots += placed.slots
            for slot, layer in zip(placed.slots, fusion.taps, strict=True):
                slots[slot] = TAP_SLOT.pack(layer, placed.slots[0], fusion.norm, fusion.epsilon, len(fusion.taps))
        row_fusions: list[int] = []
        for each, rows in spans:
            row_fusions += [each.slots[0] if each else -1] * rows
        self._inputs.fill("tap_slots", b"".join(slots))
        self._inputs.fill("row_fusions", row_fusions)

    def fusing(self) -> Call:
        """The call that makes a feature for each row of the pass that was staged last, if that has a fusion.

        It is a call of its own so that it is timed apart, since that time belongs in a hold's price.
        """
        rows = self._rows
        programs = [*(self._products[slot] for slot in self._used_slots), self._narrow]
        fetch = [self._features[:rows], *map(self._raw_rows, self._raw_slots)]
        return self._inputs.finish([(program, rows) for program in programs], fetch)

    def _raw_rows(self, slot: int) -> Tensor:
        """The pass's rows in a slot, with their padding, so that they are contiguous."""
        rows = self.tensors.inputs[slot * self._inputs.max_rows :]
        padded = rows.as_strided((self._rows, rows.stride(0)), rows.stride())
        return padded.view(torch.int16) if padded.dtype == torch.bfloat16 else padded


def vectors_by_fusion(
    fetched: Sequence[NDArray[Any]], fusions: Collection[PlacedFusion]
) -> dict[PlacedFusion, NDArray[Any]]:
    """Sorts what the call of `Taps.fusing` has fetched. Each of the pass's fusions gets bf16 bits for all its rows."""
    features, *raw = fetched
    width = features.shape[1]
    by_slot = {slot: _as_bf16(rows[:, :width]) for slot, rows in zip(_raw_slots(fusions), raw, strict=True)}
    return {
        placed: np.concatenate([by_slot[slot] for slot in placed.slots], 1) if placed.fusion.is_raw else features
        for placed in fusions
    }


def _raw_slots(fusions: Iterable[PlacedFusion]) -> list[int]:
    return sorted(slot for placed in fusions if placed.fusion.is_raw for slot in placed.slots)


def _as_bf16(rows: NDArray[Any]) -> NDArray[Any]:
    """Rounds to even, with NumPy. torch would wake its threads, which then spin on our cores."""
    if rows.dtype == np.int16:
        return rows
    bits = rows.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.int16)
