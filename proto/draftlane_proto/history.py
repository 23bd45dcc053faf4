"""A token sequence with the running hash of each of its prefixes, as `model.proto` defines it."""

from array import array
from collections.abc import Iterable

_MULTIPLIER = 0x9E3779B97F4A7C15
_MASK = 2**64 - 1


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    length = 0
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        length += 1
    return length


class History:
    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.tokens: list[int] = []
        self._hashes = array("Q", [0])
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def copy(self) -> "History":
        twin = History()
        twin.tokens = self.tokens[:]
        twin._hashes = self._hashes[:]
        return twin

    def extend(self, tokens: Iterable[int]) -> None:
        state = self._hashes[-1]
        for token in tokens:
            state = (state + token + 1) * _MULTIPLIER & _MASK
            state ^= state >> 32
            self.tokens.append(token)
            self._hashes.append(state)

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        del self._hashes[length + 1 :]

    def hash_before(self, position: int) -> int:
        return self._hashes[position]
