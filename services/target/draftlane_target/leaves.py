"""Second guesses beside a window's drafts. Each has a row and a page of its own, and sees only the drafts before it."""

from collections import defaultdict
from collections.abc import Sequence

from draftlane_proto.messages import Leaf
from draftlane_runtime.cache.fork import Fork, fork_page
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool, PageTable
from draftlane_runtime.runner import Span


class Leaves:
    """One window's leaves. The window's rows start at `first_row` in the lane, and its drafts at `first_draft`."""

    def __init__(self, pool: PagePool, pages: PageTable, first_row: int, first_draft: int, leaves: Sequence[Leaf]):
        self._pool = pool
        self._pages = pages
        self._own = PageTable()
        self.leaves = leaves[: pool.free]
        self.spans: list[Span] = []
        self.extra_pages: defaultdict[int, list[int]] = defaultdict(list)  # for the window's own span
        pool.resize(self._own, len(self.leaves) * PAGE_TOKENS)
        for leaf, page in zip(self.leaves, self._own, strict=True):
            position = first_draft + leaf.accepted
            index = position // PAGE_TOKENS
            for earlier in fork_page(pool, Fork.whole(pages), page, position=position, num_cached=first_row):
                self.extra_pages[earlier].append(page)
            self.spans.append(Span([leaf.token], position, Fork(pages, index, [page]), 1))

    def graft(self, leaf: Leaf) -> int:
        """Gives the lane the leaf's page in exchange for its own, and returns the leaf's place among them."""
        place = self.leaves.index(leaf)
        index = self.spans[place].position // PAGE_TOKENS
        page = self._own[place]
        self._own[place] = self._pages[index]
        self._pages.put(index, page)
        return place

    def release(self) -> None:
        self._pool.resize(self._own, 0)
