"""Names a checkpoint's tensors by their bytes, alike for any number of ranks.

Where a rank has read only some rows of a tensor, one rank reads all of it afterwards. It also hashes each rank's rows
from its own copy, which shows whether the ranks have the same files.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

import torch
import xxhash
from torch import Tensor

from draftlane_runtime.backend.group import Group
from draftlane_runtime.errors import ModelError

_PIECE_VALUES = 2**23


def _hash(pieces: Iterable[Tensor]) -> str:
    hashed = xxhash.xxh3_128()
    for piece in pieces:
        hashed.update(piece.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _pieces(read: Callable[[], Tensor], rows: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    """Yields the rows from each start to each stop, in pieces.

    Each has its own mapping, so that little is resident at once.
    """
    *stack, _, width = read().shape
    step = max(1, _PIECE_VALUES // width)
    for (start, stop), matrix in product(rows, product(*map(range, stack))):
        for first in range(start, stop, step):
            yield read()[matrix][first : min(first + step, stop)]


def _describe(tensor: Tensor, hashed: str) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashed}"


class Digests:
    def __init__(self) -> None:
        self.whole: dict[str, str] = {}  # by name, each tensor's dtype, shape and a hash of its bytes
        self._partial: dict[str, tuple[list[tuple[int, int]], str]] = {}
        self._readers: dict[str, Callable[[], Tensor]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        self.whole[name] = _describe(tensor, _hash([tensor]))

    def add_rows(self, name: str, tensor: Tensor, rows: Sequence[range], read: Callable[[], Tensor]) -> None:
        ends = [(each.start, each.stop) for each in rows]
        self._partial[name] = ends, _hash(_pieces(lambda: tensor, ends))
        self._readers[name] = read

    def complete(self, group: Group) -> dict[str, str]:
        claims = group.exchange(self._partial)
        differing = []
        for name in sorted(self._readers)[group.rank :: group.size]:
            tensor = (read := self._readers[name])()
            self.whole[name] = _describe(tensor, _hash(_pieces(read, [(0, tensor.shape[-2])])))
            for rows, claimed in (each.get(name, ([], "")) for each in claims):
                differing += [name] * (_hash(_pieces(read, rows)) != claimed)
        digests: dict[str, str] = {}
        for theirs, their_differing in group.exchange([self.whole, differing]):
            if names := their_differing or [name for name in theirs if digests.get(name, theirs[name]) != theirs[name]]:
                raise ModelError(f"the ranks have different weights: {names[0]} is not the same on all")
            digests |= theirs
        return digests
