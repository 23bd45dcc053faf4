"""Decides which frozen pages are copied to which tier.

Host memory gets a page as it is evicted, so that it adds to the device's cache. The folder gets it as it is frozen, so
that it outlives a crash. Window pages and recurrent states are large and few are of use, so both tiers get only those
of checkpoints.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from draftlane_host.service import Measure
from draftlane_runtime.cache.pages import NO_PLACE, PageTable, pages_for
from draftlane_runtime.cache.prefix_cache import CacheListener
from draftlane_runtime.model import Model
from draftlane_runtime.records.copier import Slot
from draftlane_runtime.records.layout import Kind
from draftlane_target.tiers.disk import DiskTier
from draftlane_target.tiers.files import PageFiles
from draftlane_target.tiers.host import HostTier
from draftlane_target.tiers.keys import Key, Namer, Saved

_LEAST_BACKLOG_BYTES = 2**28


class _Wanted(NamedTuple):
    slot: Slot
    is_for_host: bool


class _Copying(NamedTuple):
    filled: Future[object]
    nbytes: int


class Keeper(CacheListener):
    """A listener's methods must be called in the model's turn, and any thread may call the others."""

    def __init__(self, model: Model, host_bytes: int) -> None:
        options = model.options
        self._pool = model.pages
        self._copier = model.copier
        self._sizes = {kind: layout.nbytes for kind, layout in model.copier.layouts.items()}
        # What may be on its way to a tier. Beyond that, pages are not kept, and so memory stays bounded.
        pass_bytes = pages_for(model.runner.max_rows) * self._sizes[Kind.PAGE]
        checkpoint_bytes = self._pool.lane_window_pages * self._sizes[Kind.WINDOW]
        self._room_bytes = max(_LEAST_BACKLOG_BYTES, 2 * (pass_bytes + checkpoint_bytes))
        self.namer = Namer(model)
        self.host = HostTier(host_bytes)
        self.disk = None
        if options.disk_cache:
            files = PageFiles(options.disk_cache, options.disk_cache_seconds)
            self.disk = DiskTier(
                files, model.copier.layouts, limit_bytes=options.disk_cache_bytes, backlog_bytes=self._room_bytes
            )
        self._digests: dict[int, bytes] = {}  # of each frozen page
        self._pages: dict[bytes, int] = {}
        self._wanted: dict[Key, _Wanted] = {}
        self._copying: deque[_Copying] = deque()
        self._waiter = ThreadPoolExecutor(1, "page copies")

    @property
    def capacity(self) -> int:
        """The most pages that the tiers can hold."""
        size = self.host.limit_bytes + (self.disk.limit_bytes if self.disk else 0)
        return size // self._sizes[Kind.PAGE]

    def measures(self) -> Iterator[Measure]:
        for name, tier in (("host", self.host), ("disk", self.disk)):
            if tier and tier.limit_bytes:
                yield Measure(f"{name}_cache_bytes", f"The size of the {name} cache's contents.", tier.used_bytes)
                yield Measure(
                    f"{name}_cache_reads", f"Records read from the {name} cache.", tier.num_read, is_counter=True
                )
                yield Measure(
                    f"{name}_cache_writes", f"Records put in the {name} cache.", tier.num_written, is_counter=True
                )
        if self.disk:
            yield Measure(
                "disk_cache_damaged_files", "Files that failed their check.", self.disk.num_bad, is_counter=True
            )

    def page_of(self, digest: bytes) -> int | None:
        """The frozen page with this digest. Outside the model's turn, the answer may be out of date at once."""
        return self._pages.get(digest)

    def note_frozen(self, page: int, before: int | bytes, tokens: Sequence[int]) -> None:
        earlier = self.namer.root(before) if isinstance(before, bytes) else self._digests[before]
        digest = self.namer.after(earlier, tokens)
        self._digests[page] = digest
        self._pages[digest] = page
        key = Key(Kind.PAGE, digest)
        self.host.demote(key)  # it is on the device now
        self._want(key, page, for_host=False)

    def note_evicted(self, page: int) -> None:
        digest = self._digests.pop(page)
        del self._pages[digest]
        self.host.refresh(Key(Kind.WINDOW, digest))
        self._want(Key(Kind.PAGE, digest), page, for_host=True)

    def note_checkpoint(self, table: PageTable, position: int) -> None:
        pages = [table[index] for index in self._pool.window_at(position)]
        places = [self._pool.place_of(page) for page in pages]
        if places and NO_PLACE not in places:
            keys = [Key(Kind.WINDOW, self._digests[page]) for page in pages]
            for key, place in zip(keys, places, strict=True):
                self._want(key, place, for_host=True)
            if self.disk:
                self.disk.refresh(keys)

    def note_released(self, pages: Sequence[int]) -> None:
        """Marks the lane's files as used, last page first, since a page is of no use without those before it."""
        if self.disk:
            keys = [Key(Kind.PAGE, self._digests[page]) for page in pages]
            for key, page in zip(keys, pages, strict=True):
                self._want(key, page, for_host=False)
            self.disk.refresh(keys[::-1])

    def flush(self) -> None:
        if not self._wanted:
            return
        wanted = self._those_that_fit()
        self._wanted = {}
        if not wanted:
            return
        records, wait = self._copier.read([each.slot for each in wanted.values()])
        copying = _Copying(self._waiter.submit(wait), sum(record.nbytes for record in records))
        self._copying.append(copying)
        self._room_bytes -= copying.nbytes
        for (key, each), record in zip(wanted.items(), records, strict=True):
            saved = Saved(record, copying.filled)
            if each.is_for_host:
                self.host.put(key, saved)
            if self.disk and not self.disk.is_known(key) and record.nbytes <= self.disk.room_bytes:
                self.disk.put(key, saved)

    def clear(self) -> None:
        """Drops all that is in host memory, and all that was to be copied. Files stay, since replicas share them."""
        self._wanted = {}
        self.host.clear()

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def _want(self, key: Key, number: int, *, for_host: bool) -> None:
        if for_host:
            self.host.refresh(key)
        host_lacks_it = for_host and key not in self.host and self._sizes[key.kind] <= self.host.limit_bytes
        if host_lacks_it or (self.disk and not self.disk.is_known(key) and key not in self._wanted):
            self._wanted[key] = _Wanted(Slot(key.kind, number), host_lacks_it)

    def _those_that_fit(self) -> dict[Key, _Wanted]:
        while self._copying and self._copying[0].filled.done():
            self._room_bytes += self._copying.popleft().nbytes
        room = self._room_bytes
        disk_room = self.disk.room_bytes if self.disk else 0
        fitting = {}
        for key, each in self._wanted.items():
            size = self._sizes[key.kind]
            if size <= room and (each.is_for_host or size <= disk_room):
                fitting[key] = each
                room -= size
                disk_room -= size
        return fitting
