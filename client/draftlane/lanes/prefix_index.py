"""Guesses which prefixes one service has cached for this coordinator. A wrong guess costs its lane one round."""

from bisect import bisect_left
from collections import OrderedDict

from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.protocol import ServiceInfo

_MOST_PAGES = 2**17

Key = tuple[bytes, int]


class PrefixIndex:
    def __init__(self, info: ServiceInfo) -> None:
        self._page_tokens = max(1, info.page_tokens)
        self._capacity = min(info.total_pages + info.tier_pages, _MOST_PAGES) if info.shares_prefixes else 0
        self._known: OrderedDict[Key, None] = OrderedDict()  # least recently used first

    def _key(self, lane: Lane, page: int) -> Key:
        return lane.cache_identity, lane.history.hash_before((page + 1) * self._page_tokens)

    def _pages(self, lane: Lane) -> int:
        """The most pages that the lane could share with others. Its last token always needs a row of its own."""
        return (len(lane.history) - 1) // self._page_tokens if self._capacity else 0

    def held_for(self, lane: Lane) -> int:
        """How many of the lane's first tokens the service is believed to have."""
        pages = range(self._pages(lane))
        return self._page_tokens * bisect_left(pages, True, key=lambda page: self._key(lane, page) not in self._known)

    def next_page(self, lane: Lane, cursor: CacheCursor) -> Key | None:
        """The key of the next shareable page that the lane will compute, if there is one."""
        page = cursor.num_cached // self._page_tokens
        return self._key(lane, page) if page < self._pages(lane) else None

    def last_page(self, lane: Lane) -> Key | None:
        """The key of the last page that the lane could share, if there is one."""
        return self._key(lane, pages - 1) if (pages := self._pages(lane)) else None

    def correct(self, lane: Lane, *, guessed: int, held: int) -> None:
        """Replaces a guess at how many of the lane's first tokens the service has with what the service says."""
        pages = held // self._page_tokens
        for page in range(pages, guessed // self._page_tokens):
            self._known.pop(self._key(lane, page), None)
        self._add(lane, range(pages)[::-1])

    def note(self, lane: Lane, cursor: CacheCursor) -> None:
        """Adds the lane's full pages, once the service has acknowledged them."""
        pages = cursor.num_cached // self._page_tokens
        if self._capacity and pages > cursor.num_indexed_pages:
            self._add(lane, range(cursor.num_indexed_pages, pages))
            cursor.num_indexed_pages = pages

    def note_release(self, lane: Lane, cursor: CacheCursor) -> None:
        """Orders a released lane's pages as the service evicts them, which is last page first."""
        self._add(lane, range(cursor.num_indexed_pages)[::-1])

    def _add(self, lane: Lane, pages: range) -> None:
        for page in pages:
            key = self._key(lane, page)
            self._known[key] = None
            self._known.move_to_end(key)
        while len(self._known) > self._capacity:
            self._known.popitem(last=False)
