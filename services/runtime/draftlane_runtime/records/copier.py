"""Copies pages between the cache and records in host memory.

The device makes each copy in order with its passes. So a page can be read after it has been given to another lane, and
written while an earlier pass that used it is still queued. Rank 0 holds every rank's share of a record.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from draftlane_runtime.backend.group import Ranks
from draftlane_runtime.backend.interface import Backend, Copy
from draftlane_runtime.backend.kv_cache import KVCache
from draftlane_runtime.backend.mirror import Notice, transfer
from draftlane_runtime.records.layout import Kind, Record, RecordLayout

Wait = Callable[[], object]


class Slot(NamedTuple):
    kind: Kind
    number: int  # a page, or for a window its place


class PageCopier:
    def __init__(self, backend: Backend, cache: KVCache, layouts: Mapping[Kind, RecordLayout]) -> None:
        self.layouts = layouts
        self._backend = backend
        self._ranks = backend.group if isinstance(backend.group, Ranks) else None
        self._tensors = {
            kind: [group.flatten(2).view(torch.uint8) for group in groups]
            for kind, groups in ((Kind.PAGE, cache.groups), (Kind.WINDOW, cache.window_groups))
        }

    def read(self, slots: Sequence[Slot]) -> tuple[list[Record], Wait]:
        """Returns the slots' records, and what waits until they are filled in. That must be called once."""
        records = [self._new_record(slot) for slot in slots]
        return records, self._begin(Notice.READ_PAGES, slots, records)

    def write(self, slots: Sequence[Slot], records: Sequence[Record]) -> Wait:
        """Returns what waits until the slots hold the records. That must be called once."""
        return self._begin(Notice.WRITE_PAGES, slots, records)

    def follow(self, notice: Sequence[int]) -> Wait:
        """Does this rank's part of a copy that rank 0 has begun.

        Returns what finishes it. Those functions must be called in the order of their notices.
        """
        assert self._ranks
        link = self._ranks.pages
        slots = [Slot(Kind(kind), number) for kind, number in zip(notice[1::2], notice[2::2], strict=True)]
        shares = self._shares_of(self._ranks.rank, slots, [self._new_record(slot) for slot in slots])
        copies = list(self._copies(slots, shares))
        if notice[0] == Notice.WRITE_PAGES:
            transfer(link.recv, shares, 0, Notice.WRITE_PAGES)()
            return self._backend.copy_in(copies)
        wait = self._backend.copy_out(copies)

        def send() -> None:
            wait()
            transfer(link.send, shares, 0, Notice.READ_PAGES)()

        return send

    def _begin(self, direction: int, slots: Sequence[Slot], records: Sequence[Record]) -> Wait:
        copy = self._backend.copy_out if direction == Notice.READ_PAGES else self._backend.copy_in
        waits = [copy(list(self._copies(slots, self._shares_of(0, slots, records))))]
        if ranks := self._ranks:
            self._backend.notify([direction, *(word for slot in slots for word in slot)])
            start = ranks.pages.recv if direction == Notice.READ_PAGES else ranks.pages.send
            waits += [transfer(start, self._shares_of(peer, slots, records), peer, direction) for peer in ranks.peers]
        return lambda: [wait() for wait in waits]

    def _new_record(self, slot: Slot) -> Record:
        return np.empty(self.layouts[slot.kind].nbytes, np.uint8)

    def _shares_of(self, rank: int, slots: Sequence[Slot], records: Sequence[Record]) -> list[Record]:
        return [self.layouts[slot.kind].shares(record)[rank] for slot, record in zip(slots, records, strict=True)]

    def _copies(self, slots: Sequence[Slot], shares: Sequence[Record]) -> Iterator[Copy]:
        for slot, share in zip(slots, shares, strict=True):
            start = 0
            for tensor in self._tensors[slot.kind]:
                page = tensor[:, slot.number]
                yield Copy(page, share[start : start + page.numel()].reshape(page.shape))
                start += page.numel()
