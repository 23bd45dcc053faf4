"""Gives a branch a page of its own, where it leaves a lane."""

from collections.abc import Sequence

from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool


def fork_page(pool: PagePool, pages: Sequence[int], own_page: int, *, position: int, num_cached: int) -> range:
    """The branch starts at `position`, and its page needs the lane's earlier rows of that page too.

    Those among the first `num_cached` are copied. Returns the positions of the others, which the coming pass computes,
    and must write to `own_page` as well.
    """
    page_start = position - position % PAGE_TOKENS
    if page_start < num_cached:
        pool.copy(pages[position // PAGE_TOKENS], own_page)
    return range(max(num_cached, page_start), position)
