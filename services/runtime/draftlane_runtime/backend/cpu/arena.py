"""Long-lived tensors on huge pages. A pass streams every weight, and small pages would cost a TLB miss each 4 KiB."""

import contextlib
import math
import mmap

import torch

from draftlane_runtime.errors import ModelError

_BLOCK_BYTES = 256 * 2**20
_ALIGNMENT = 64


class Arena:
    """Hands out zeroed tensors. Memory is taken from the system only as it is first written."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)
        self._blocks: dict[int, mmap.mmap] = {}  # by address

    def zeros(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= _BLOCK_BYTES:
            return self._map(size).view(dtype).view(shape)
        if size >= len(self._free):
            self._free = self._map(_BLOCK_BYTES)
        tensor = self._free[:size].view(dtype).view(shape)
        self._free = self._free[size + -size % _ALIGNMENT :]
        return tensor

    def release(self, tensor: torch.Tensor) -> None:
        """Gives the system back the whole pages of a tensor that will not be used again."""
        address = max(each for each in self._blocks if each <= tensor.data_ptr())
        offset = tensor.data_ptr() - address
        start = offset + -offset % mmap.PAGESIZE
        if (length := (offset + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            self._blocks[address].madvise(mmap.MADV_DONTNEED, start, length)

    def _map(self, size: int) -> torch.Tensor:
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise ModelError(f"cannot reserve {size / 2**30:.1f} GiB of memory: {error}") from error
        with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        block = torch.frombuffer(memory, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = memory
        return block
