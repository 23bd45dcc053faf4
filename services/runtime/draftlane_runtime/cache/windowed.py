"""The pool of a model with sliding or recurrent layers, which read only a lane's last few pages.

Those layers have fewer pages than the others. A page has a place among them from when it is taken, and a lane holds
that place until the page is behind its window. After that the place keeps its contents until it is needed, so a lane
can usually roll back, or start from a shared prefix. Where it cannot, it goes on from the last position that it can.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool, PageTable, pages_for
from draftlane_runtime.cache.spec import CacheSize, pages_in

NO_PLACE = -1


class WindowedPool(PagePool):
    def __init__(self, size: CacheSize, copy: Callable[[int, int], None]) -> None:
        super().__init__(size.pages, copy)
        self.size = size
        self.places = [NO_PLACE] * size.pages
        self.window_pages = size.window_pages - size.pass_pages
        self.lane_window_pages = pages_in(size.window)
        self._holders = [0] * size.pages
        self._empty_places = list(reversed(range(size.window_pages)))
        # The pages whose places no lane holds, least recently used first. Checkpoints are the last to lose theirs.
        self._passed: OrderedDict[int, None] = OrderedDict()
        self._checkpoints: OrderedDict[int, None] = OrderedDict()
        self._marked: set[int] = set()  # that are checkpoints, or will be once they are let go

    @property
    def free_places(self) -> int:
        return len(self._empty_places) + len(self._passed) + len(self._checkpoints)

    @property
    def free(self) -> int:
        return min(super().free, self.free_places)

    @property
    def spare(self) -> int:
        return min(super().free, max(0, self.free_places - self.size.pass_pages) * self.total // self.window_pages)

    def first_read(self, position: int) -> int:
        return max(0, position - self.size.window + 1) // PAGE_TOKENS

    def resumable(self, pages: Sequence[int], length: int) -> int:
        if isinstance(pages, PageTable) and self.first_read(length) >= pages.first_held:
            return length
        while lacking := [i for i in self._read_at(length) if self.places[pages[i]] == NO_PLACE]:
            length = lacking[0] * PAGE_TOKENS
        return length

    def resume(self, table: PageTable, position: int) -> None:
        self._hold_from(table, self.first_read(position))

    def slide(self, table: PageTable, position: int) -> None:
        if (first := self.first_read(position)) > table.first_held:
            self._hold_from(table, first)

    def checkpoint(self, table: PageTable, position: int) -> None:
        for page in (table[index] for index in self._read_at(position)):
            if self.places[page] != NO_PLACE:
                self._hold(page)
                self._marked.add(page)
                self._let_go(page)

    def adopt(self, table: PageTable, index: int, pages: Sequence[int]) -> None:
        self._hold_from(table, index + len(pages))
        super().adopt(table, index, pages)

    def share(self, table: PageTable, index: int, page: int) -> None:
        if index >= table.first_held:
            if self.places[page] == NO_PLACE:  # the table's own has the same contents
                self.places[page] = self.places[table[index]]
                self.places[table[index]] = NO_PLACE
            self._hold(page)
        super().share(table, index, page)

    def _read_at(self, position: int) -> range:
        return range(self.first_read(position), pages_for(position))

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
        self._passed.pop(page, None)
        self._checkpoints.pop(page, None)

    def _let_go(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] or self.places[page] == NO_PLACE:
            return
        (self._checkpoints if page in self._marked else self._passed)[page] = None
        if 2 * len(self._checkpoints) > self.size.window_pages:
            self._passed[oldest := self._checkpoints.popitem(last=False)[0]] = None
            self._marked.remove(oldest)

    def _free_place(self, page: int) -> None:
        if self.places[page] != NO_PLACE:
            self._empty_places.append(self.places[page])
        self.places[page] = NO_PLACE
        self._passed.pop(page, None)
        self._checkpoints.pop(page, None)
        self._marked.discard(page)

    def _take(self) -> int:
        self._free_place(page := super()._take())
        if not self._empty_places:
            self._free_place(next(iter(self._passed or self._checkpoints)))
        self.places[page] = self._empty_places.pop()
        self._holders[page] = 1
        return page

    def _leave(self, page: int, *, is_held: bool) -> None:
        if is_held:
            self._let_go(page)
        super()._leave(page, is_held=is_held)
        if not self._users[page] and page not in self._on_eviction:
            self._free_place(page)
