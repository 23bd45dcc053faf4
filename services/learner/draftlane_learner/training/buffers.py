"""The buffers that a network records with, as names for torch's values. Nothing is overwritten, so autograd works."""

from typing import Any

import torch
from torch import Tensor


class Buffers:
    """A buffer is a tensor of one row, whose contents are never used. A view of it stands for those columns."""

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._buffers: list[Tensor] = []  # so that no id is used twice

    def new(self, width: int = 1, value: Any = None) -> Tensor:
        """A buffer that is never sliced may hold any value, such as indices."""
        self._buffers.append(buffer := torch.empty(1, width))
        self._values[id(buffer)] = value
        return buffer

    def __getitem__(self, buffer: Tensor) -> Any:
        whole, start, end = _place_of(buffer)
        value = self._values[id(whole)]
        return value if end - start == whole.shape[1] else value[:, start:end]

    def __setitem__(self, buffer: Tensor, value: Any) -> None:
        whole, start, end = _place_of(buffer)
        if end - start < whole.shape[1]:
            before = self._values[id(whole)]
            if before is None or len(before) != len(value):
                before = value.new_zeros(len(value), whole.shape[1])
            value = torch.cat([before[:, :start], value, before[:, end:]], 1)
        self._values[id(whole)] = value

    def write(self, buffer: Tensor, value: Tensor, *, add: bool) -> None:
        self[buffer] = self[buffer] + value if add else value


def _place_of(buffer: Tensor) -> tuple[Tensor, int, int]:
    start = int(buffer.storage_offset())
    return buffer if buffer._base is None else buffer._base, start, start + buffer.shape[1]
