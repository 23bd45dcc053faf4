"""Gives a branch a page of its own, where it leaves a lane."""

from collections.abc import Sequence
from typing import NamedTuple

from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool, PageTable


class Fork(NamedTuple):
    """A branch's page table, for one call: the first pages of a lane's, and then its own."""

    lane: PageTable
    num_shared: int
    own: Sequence[int]

    @classmethod
    def whole(cls, lane: PageTable) -> "Fork":
        return cls(lane, len(lane), ())

    def page(self, index: int) -> int:
        return self.lane[index] if index < self.num_shared else self.own[index - self.num_shared]

    def fork(self, index: int, own: Sequence[int]) -> "Fork":
        """A branch of this branch, whose own pages start at `index`."""
        return Fork(self.lane, min(index, self.num_shared), [*self.own[: max(0, index - self.num_shared)], *own])


def count_pages(table: PageTable | Fork) -> int:
    return table.num_shared + len(table.own) if isinstance(table, Fork) else len(table)


def lane_of(table: PageTable | Fork) -> PageTable:
    return table.lane if isinstance(table, Fork) else table


def fork_page(pool: PagePool, parent: Fork, own_page: int, *, position: int, num_cached: int) -> range:
    """The branch starts at `position`, and its page needs the lane's earlier rows of that page too.

    Those among the first `num_cached` are copied. Returns the positions of the others, which the coming pass computes,
    and must write to `own_page` as well.
    """
    page_start = position - position % PAGE_TOKENS
    if page_start < num_cached:
        pool.copy(parent.page(position // PAGE_TOKENS), own_page)
    return range(max(num_cached, page_start), position)
