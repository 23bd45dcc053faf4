"""Earlier text, in a fixed amount of memory, found by how it ends. The oldest is overwritten first."""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from draftlane_proto.history import common_length

_LEVELS = 7  # the last 1, 2, 4 and so on tokens before each place are indexed
LONGEST_MATCH = 2 ** (_LEVELS - 1)
_END = -1
_SLOTS_A_TOKEN = 2 * _LEVELS
BYTES_A_TOKEN = 4 + 8 + 4 * _SLOTS_A_TOKEN
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class SuffixIndex:
    """An index of earlier text.

    It may be stale or collide, so every place that it gives is checked against the text and its owner.
    """

    def __init__(self, capacity: int) -> None:
        # Written now, or the first texts would take page faults all over the index, and make holds late.
        self._text = np.full(capacity, _END, np.int32)  # a ring
        self._owners = np.full(capacity, 0, np.uint64)
        self._places = np.full(capacity * _SLOTS_A_TOKEN, 0, np.int32)  # of the token that followed, by hash
        self._next = 0

    def learn(self, salt: bytes, tokens: Sequence[int]) -> None:
        tokens = tokens[1 - len(self._text) :]
        owner = _owner(salt)
        places = (self._next + np.arange(len(tokens) + 1)) % len(self._text)
        self._text[places] = [*tokens, _END]
        self._owners[places] = owner
        self._next = int(places[-1]) + 1
        for slots in self._slots(owner, tokens[:-1]):
            self._places[slots] = places[1:-1]

    def follow(self, salt: bytes, tokens: Sequence[int], depth: int) -> tuple[list[int], int]:
        """Returns what followed the latest of the longest matches with the end of `tokens`, and that match's length."""
        tail = tokens[-LONGEST_MATCH:]
        owner = _owner(salt)
        best = 0
        best_place = 0
        for level, slots in reversed(list(enumerate(self._slots(owner, tail)))):
            place = int(self._places[slots[-1]])
            if (match := common_length(self._read(owner, place - 1, len(tail), -1), reversed(tail))) > best:
                best = match
                best_place = place
            if best >= min(2**level, len(tail)):
                break
        return self._read(owner, best_place, depth, 1) if best else [], best

    def _read(self, owner: np.uint64, start: int, count: int, step: int) -> list[int]:
        places = (start + step * np.arange(count)) % len(self._text)
        tokens: list[int] = np.where(self._owners[places] == owner, self._text[places], _END).tolist()
        return tokens[: [*tokens, _END].index(_END)]

    def _slots(self, owner: np.uint64, tokens: Sequence[int]) -> list[NDArray[np.uint64]]:
        """For each level, the slot of the run that ends at each token. Near the start, the run is shorter."""
        hashes = (np.array(tokens, np.uint64) + owner) * _MULTIPLIER
        found = []
        for level in range(_LEVELS):
            hashes ^= hashes >> np.uint64(32)
            found.append(hashes % np.uint64(len(self._places)))
            doubled = hashes * _MULTIPLIER
            doubled[2**level :] += hashes[: -(2**level)]
            hashes = doubled
        return found


def _owner(salt: bytes) -> np.uint64:
    return np.uint64(xxhash.xxh3_64_intdigest(salt) | 1)  # never the 0 of an unwritten place
