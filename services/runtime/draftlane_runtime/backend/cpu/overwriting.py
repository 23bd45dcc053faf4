"""Writes new weights into matrices whose addresses the programs already hold."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftlane_runtime.backend.cpu.arena import Arena
from draftlane_runtime.backend.cpu.packing import Packed

_SPARE_SHARE = 64  # a matrix that has outgrown its memory gets one part in so many more than it needs


class Overwriter:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._moved: dict[int, Tensor] = {}  # by the address of a compressed matrix, where its bytes are now

    def overwrite(self, matrix: Packed, pack: Callable[[Callable[..., Tensor]], Packed]) -> None:
        """`pack` packs the new weight into the tensors that its argument gives."""
        if matrix.starts is None:
            tensors = matrix.data, matrix.scales, matrix.zeros, matrix.factors
            own = iter([each for each in tensors if each is not None])
            packed = pack(lambda *shape, dtype: next(own).view(shape))
        else:
            packed = pack(torch.zeros)
            self._take_compressed(matrix, packed)
        for old, new in ((matrix.bias, packed.bias), (matrix.order, packed.order)):
            if old is not None and new is not None:
                old.copy_(new)

    def _take_compressed(self, matrix: Packed, packed: Packed) -> None:
        """A compressed matrix's size depends on its values. Its panels are found by offsets, so they can be moved."""
        assert matrix.starts is not None
        assert packed.starts is not None
        address = matrix.data.data_ptr()
        room = self._moved.get(address, matrix.data)
        size = len(packed.data)
        if size > len(room):
            self._arena.release(room)
            room = self._arena.zeros(size + size // _SPARE_SHARE, dtype=torch.uint8)
            self._moved[address] = room
        room[:size].copy_(packed.data)
        matrix.starts.copy_(packed.starts + (room.data_ptr() - address))
