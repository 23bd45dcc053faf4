"""Who uses each page of the KV cache. Bookkeeping only: the tensors belong to the runner."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from enum import IntEnum

PAGE_TOKENS = 16  # as in csrc/ops.h
NO_PLACE = -1  # among the window pages: see windowed.py


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Keep(IntEnum):
    """Why a position is worth keeping resumable once no lane needs it. The lesser reasons give way first."""

    PASSED = 0  # a lane went through it
    SPARE = 1  # a lane may start there, and loses little if it cannot
    PROMPT = 2  # a prompt ended there, so its conversation's next turn will start there
    SHARED = 3  # several prompts part there


class PageTable(list[int]):
    """A lane's pages. The device keeps a copy, so every change goes through the pool, which notes where it was."""

    slot = -1  # of that copy
    num_sent = 0  # how many of its first entries that copy has right
    first_held = 0  # the pages before this one are behind its window: see WindowedPool

    def put(self, index: int, page: int) -> None:
        """Puts a page in place of the one at `index`, or at the end."""
        self[index : index + 1] = [page]
        self.num_sent = min(self.num_sent, index)


class PagePool:
    """A page may be in several tables. A frozen one is never written, and keeps its contents until it is needed."""

    # These two are described in model.proto.
    window_pages = 0
    lane_window_pages = 0

    def __init__(self, total: int, copy: Callable[[int, int], None] = lambda source, destination: None) -> None:
        self.total = total
        self.copy = copy
        # A stack, so that used pages are used again and the rest never become resident.
        self._empty = list(reversed(range(total)))
        self._users = [0] * total
        self._on_eviction: dict[int, Callable[[], None]] = {}  # for each frozen page
        self._idle: OrderedDict[int, None] = OrderedDict()  # frozen and in no table, least recently used first

    @property
    def free_pages(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def free(self) -> int:
        """How many pages `resize` can add."""
        return self.free_pages

    @property
    def spare(self) -> int:
        """What Info calls free pages."""
        return self.free

    def resize(self, table: PageTable, tokens: int) -> bool:
        """Makes a page table hold exactly `tokens`. If there is no room, changes nothing and returns False."""
        if (wanted := -(-tokens // PAGE_TOKENS)) == len(table):
            return True
        if wanted - len(table) > self.free:
            return False
        while len(table) < wanted:
            table.append(self._take())
        while len(table) > wanted:
            page = table.pop()  # last first, so that no page is evicted before those that follow it
            self._leave(page, is_held=len(table) >= table.first_held)
        table.num_sent = min(table.num_sent, wanted)
        table.first_held = min(table.first_held, wanted)
        return True

    def extend(self, table: PageTable, start: int, end: int, checkpoints: Sequence[tuple[int, Keep]] = ()) -> bool:
        """Resizes a lane's table for a pass from `start` to `end`, in which no row is a draft.

        Afterwards the lane may be resumable only near `end`, and if there is room, at the checkpoints.
        """
        return self.resize(table, end)

    def freeze(self, page: int, on_eviction: Callable[[], None]) -> None:
        self._on_eviction[page] = on_eviction

    def share(self, table: PageTable, index: int, page: int) -> None:
        """Puts a frozen page in a table, in place of the one at `index` or at its end."""
        self._users[page] += 1
        self._idle.pop(page, None)
        for old in table[index : index + 1]:
            self._leave(old, is_held=index >= table.first_held)
        table.put(index, page)

    def adopt(self, table: PageTable, index: int, pages: Sequence[int]) -> None:
        """Shares these, from `index` on. The table must then `resume`."""
        for offset, page in enumerate(pages):
            self.share(table, index + offset, page)

    def append(self, table: PageTable, frozen: int | None) -> bool:
        """Adds a page that no pass will compute: a frozen one, or if None a new one for the caller to fill.

        From `first_held` on, the page also gets a place if it has none. Returns False if there is no room.
        """
        if frozen is not None:
            self.share(table, len(table), frozen)
            return True
        return self.resize(table, (len(table) + 1) * PAGE_TOKENS)

    def window_at(self, position: int) -> range:
        """The indices of the pages that need their places for a lane to go on from this position."""
        return range(0)

    def place_of(self, page: int) -> int:
        return NO_PLACE

    def resumable(self, pages: Sequence[int], length: int) -> int:
        """The greatest length, up to this one, that a lane with these pages can go on from."""
        return length

    def resume(self, table: PageTable, position: int) -> None:
        """Lets a lane go on from a position that is resumable."""

    def slide(self, table: PageTable, position: int) -> None:
        """Lets go of what no row from here on reads."""

    def checkpoint(self, table: PageTable, position: int, keep: Keep) -> None:
        """Tries to keep this position resumable, since other lanes are likely to start there."""

    def make_writable(self, table: PageTable, index: int) -> bool:
        """Replaces a frozen page with a copy. Returns False if there is no room for one."""
        if (page := table[index]) in self._on_eviction:
            if not self.free:
                return False
            table.put(index, self._take())
            self.copy(page, table[index])
            self._leave(page, is_held=True)
        return True

    def evict_idle(self) -> None:
        """Empties every frozen page that no table holds."""
        while self._idle:
            self._empty.append(self._evict())

    def _take(self) -> int:
        page = self._empty.pop() if self._empty else self._evict()
        self._users[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self._on_eviction.pop(page)()
        return page

    def _leave(self, page: int, *, is_held: bool) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._on_eviction:
            self._idle[page] = None
        else:
            self._empty.append(page)
