"""Which of a lane's positions a head has features for. It drafts from the pages that have all of theirs."""

from collections.abc import Iterator, Sequence

import numpy as np

from draftlane_host.lane_table import CachedLane
from draftlane_proto.fusion import Features
from draftlane_runtime.cache.fork import Fork
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable

# Features that start within a page would be lost with it, so the first of them stands in for those before it.
_MISSING = b"\0"
_STAND_IN = b"\1"
_KNOWN = b"\2"


class HeadContext:
    def __init__(self, lane: CachedLane, last: int) -> None:
        """The lane must have just been opened.

        The context covers the positions before `last`, which is its last token's.
        """
        self._lane = lane
        self._states = lane.features
        self._last = last
        del self._states[min(lane.committed, last) :]
        self._states += bytes(last - len(self._states))
        shared = lane.published * PAGE_TOKENS  # only pages that have all their features are ever shared
        self._states[:shared] = _KNOWN * shared

    def add(self, features: Sequence[Features], vector_bytes: int) -> Iterator[tuple[int, memoryview]]:
        """Yields what is to be cached: positions, with the vectors from each on."""
        starts = []
        for position, vectors in features:
            start = max(position, self._lane.published * PAGE_TOKENS)
            own = memoryview(vectors)[(start - position) * vector_bytes :]
            if count := len(own) // vector_bytes:
                self._states[start : start + count] = _KNOWN * count
                starts.append((start, own[:vector_bytes]))
                yield start, own
        for start, vector in starts:
            for position in range(start - start % PAGE_TOKENS, start):
                if self._states[position] == _MISSING[0]:
                    self._states[position] = _STAND_IN[0]
                    yield position, vector

    @property
    def num_whole(self) -> int:
        """How many positions from the first on have their own features."""
        found = (self._states.find(state) for state in (_MISSING, _STAND_IN))
        return min((position for position in found if position >= 0), default=self._last)

    def visible(self) -> PageTable | Fork:
        pages = self._lane.pages
        if (position := self._states.find(_MISSING)) < 0:
            return pages
        first = position // PAGE_TOKENS
        end = self._last // PAGE_TOKENS
        by_page = np.frombuffer(self._states[first * PAGE_TOKENS : end * PAGE_TOKENS], np.uint8).reshape(
            -1, PAGE_TOKENS
        )
        return Fork(pages, first, [*(pages[first + index] for index in np.flatnonzero(by_page.all(1))), *pages[end:]])

    def missing(self, reach: int) -> tuple[range, int]:
        """Returns the latest stretch of the last `reach` positions that lacks features, and how many of them lack
        features.
        """
        first = max(0, self._last - reach)
        if not (count := self._last - first - self._states.count(_KNOWN, first)):
            return range(0), 0
        end = 1 + max(self._states.rfind(state) for state in (_MISSING, _STAND_IN))
        return range(max(first, 1 + self._states.rfind(_KNOWN, 0, end)), end), count
