"""The pool of a model with sliding layers, which read only a lane's last few pages.

Those layers have fewer pages than the others. A page has a place among them from when it is taken, and a lane holds
that place until the page is behind its window. After that the place keeps its contents until it is needed, so a lane
can usually roll back, or start from a shared prefix. Where it cannot, it goes on from the last position that it can.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain

from draftlane_runtime.cache.pages import NO_PLACE, PAGE_TOKENS, Keep, PagePool, PageTable, pages_for
from draftlane_runtime.cache.spec import CacheSize


class WindowedPool(PagePool):
    kept_share = 0.5  # of the places, the most that checkpoints may have. The rest let lanes roll back.

    def __init__(self, size: CacheSize, copy: Callable[[int, int], None]) -> None:
        super().__init__(size.pages, copy)
        self.size = size
        self.places = [NO_PLACE] * size.pages
        self.window_pages = size.window_pages - size.pass_pages
        self.lane_window_pages = size.lane_window_pages
        self._holders = [0] * size.pages
        self._empty_places = list(reversed(range(size.window_pages)))
        # The pages whose places no lane holds, least recently used first. Shared ones queue with the prompts', or
        # those that are no longer used would stay for ever.
        self._unheld = {keep: OrderedDict[int, None]() for keep in (Keep.PASSED, Keep.SPARE, Keep.PROMPT)}
        self._keeps: dict[int, Keep] = {}  # for the pages that are checkpoints, or will be once they are let go
        self._resumed: set[int] = set()  # the pages that another lane has started from

    @property
    def free_places(self) -> int:
        return len(self._empty_places) + sum(map(len, self._unheld.values()))

    @property
    def free(self) -> int:
        return min(self.free_pages, self.free_places)

    @property
    def spare(self) -> int:
        return min(self.free_pages, max(0, self.free_places - self.size.pass_pages) * self.total // self.window_pages)

    def first_read(self, position: int) -> int:
        return max(0, position - self.size.window + 1) // PAGE_TOKENS

    def window_at(self, position: int) -> range:
        return range(self.first_read(position), pages_for(position))

    def place_of(self, page: int) -> int:
        return self.places[page]

    def append(self, table: PageTable, frozen: int | None) -> bool:
        is_held = len(table) >= table.first_held
        needs_place = is_held and (frozen is None or self.places[frozen] == NO_PLACE)
        if (frozen is None and not self.free_pages) or (needs_place and self.free_places <= self.size.pass_pages):
            return False
        if frozen is None:
            table.append(self._take_without_place())
            self._holders[table[-1]] = int(is_held)
        else:
            super().share(table, len(table), frozen)
            if is_held:
                self._hold(frozen)
        if needs_place:
            self._give_place(table[-1])
        return True

    def resumable(self, pages: Sequence[int], length: int) -> int:
        if isinstance(pages, PageTable) and self.first_read(length) >= pages.first_held:
            return length
        return self._last_with_places(pages, length)

    def resume(self, table: PageTable, position: int) -> None:
        self._hold_from(table, self.first_read(position))

    def slide(self, table: PageTable, position: int) -> None:
        if (first := self.first_read(position)) > table.first_held:
            self._hold_from(table, first)

    def checkpoint(self, table: PageTable, position: int, keep: Keep) -> None:
        for page in (table[index] for index in self.window_at(position)):
            if self.places[page] != NO_PLACE:
                self._hold(page)
                self._keeps[page] = max(keep, self._keeps.get(page, keep))
                self._let_go(page)

    def adopt(self, table: PageTable, index: int, pages: Sequence[int]) -> None:
        self._hold_from(table, index + len(pages))
        super().adopt(table, index, pages)
        # A conversation's next turn leaves a later checkpoint, so this one matters only once a second lane wants it.
        for page in table[self.first_read(len(table) * PAGE_TOKENS) :]:
            if self._keeps.get(page) is not Keep.SHARED:
                self._hold(page)
                self._keeps[page] = Keep.SHARED if page in self._resumed else Keep.SPARE
                self._resumed.add(page)
                self._let_go(page)

    def share(self, table: PageTable, index: int, page: int) -> None:
        if index >= table.first_held:
            if self.places[page] == NO_PLACE:  # the table's own has the same contents
                self.places[page] = self.places[table[index]]
                self.places[table[index]] = NO_PLACE
            self._hold(page)
        super().share(table, index, page)

    def _last_with_places(self, pages: Sequence[int], length: int) -> int:
        while lacking := [i for i in self.window_at(length) if self.places[pages[i]] == NO_PLACE]:
            length = lacking[0] * PAGE_TOKENS
        return length

    def _hold_from(self, table: PageTable, first: int) -> None:
        for page in table[first : table.first_held]:
            self._hold(page)
        for page in table[table.first_held : first]:
            self._let_go(page)
        if first < table.first_held:  # their places may not be those that the device was told of
            table.num_sent = min(table.num_sent, first)
        table.first_held = first

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        for queue in self._unheld.values():
            queue.pop(page, None)

    def _let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] or self.places[page] == NO_PLACE:
            return
        passed, spare, prompts = self._unheld.values()
        self._unheld[min(self._keeps.get(page, Keep.PASSED), Keep.PROMPT)][page] = None
        if len(spare) + len(prompts) > self.kept_share * self.size.window_pages:
            oldest, _ = (spare or prompts).popitem(last=False)
            passed[oldest] = None
            del self._keeps[oldest]

    def _free_place(self, page: int) -> None:
        if self.places[page] != NO_PLACE:
            self._empty_places.append(self.places[page])
        self.places[page] = NO_PLACE
        for queue in self._unheld.values():
            queue.pop(page, None)
        self._keeps.pop(page, None)
        self._resumed.discard(page)

    def _take(self) -> int:
        page = self._take_without_place()
        self._give_place(page)
        return page

    def _evict(self) -> int:
        page = super()._evict()
        self._free_place(page)
        return page

    def _take_without_place(self) -> int:
        page = super()._take()
        self._holders[page] = 1
        return page

    def _give_place(self, page: int) -> None:
        if not self._empty_places:
            self._free_place(next(chain.from_iterable(self._unheld.values())))
        self.places[page] = self._empty_places.pop()

    def _leave(self, page: int, *, is_held: bool) -> None:
        if is_held:
            self._let_go(page)
        super()._leave(page, is_held=is_held)
        if not self._users[page] and page not in self._on_eviction:
            self._free_place(page)
