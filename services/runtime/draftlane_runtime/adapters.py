"""The memory in which a target keeps LoRA adapters.

All is recorded at start. So a new adapter only fills some of that memory in, and a pass only says where each row's is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from draftlane_runtime.backend.adapters import (
    ENTRY,
    LINE_BYTES,
    RANK_UNIT,
    AdapterTensors,
    Site,
    Source,
    cut_into_strips,
)
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.group import Ranks
from draftlane_runtime.backend.interface import Copy, round_up
from draftlane_runtime.backend.mirror import Notice, transfer

Lines = NDArray[np.uint8]
"""Some of an adapter, as [lines, LINE_BYTES]."""


def adapter_tables(pool_bytes: int, max_rows: int, max_logit_rows: int) -> dict[str, int]:
    """The sizes of the tables that adapters need in the InputBatch."""
    return {"row_adapters": max_rows, "logit_adapters": max_logit_rows} if pool_bytes else {}


class AdapterPool:
    def __init__(self, inputs: InputBatch, pool_bytes: int, max_rank: int) -> None:
        self.max_rank = max_rank
        self.sources_by_rank: list[list[Source]] = []  # in the order of their entries, once they are shared
        self._inputs = inputs
        self._backend = inputs.backend
        self._sites: dict[Source, Site] = {}
        self._num_entries = 0
        self._lines = self._backend.zeros(pool_bytes // LINE_BYTES, LINE_BYTES, dtype=torch.uint8)
        tensors = partial(
            AdapterTensors,
            pool=self._lines.view(torch.int32),
            max_rank=round_up(max_rank, RANK_UNIT),
            site_of=self._site_of,
        )
        self.for_all_rows = tensors(row_adapters=inputs.table("row_adapters"))
        self.for_logit_rows = tensors(row_adapters=inputs.table("logit_adapters"))

    @property
    def entry_lines(self) -> int:
        """How many lines every adapter starts with."""
        return round_up(self._num_entries * ENTRY.size, LINE_BYTES) // LINE_BYTES

    @property
    def room(self) -> range:
        """The lines that adapters may take, which are those after the empty one."""
        return range(self.entry_lines, len(self._lines))

    def share_sources(self) -> None:
        """Learns which outputs each rank has. Every rank calls this, once its programs are recorded."""
        own = [[(each.start, each.stop) for each in source.rows] for source in self._sites]
        for theirs in self._backend.group.exchange(own):
            pairs = zip(self._sites, theirs, strict=True)
            self.sources_by_rank.append(
                [replace(source, rows=tuple(range(*ends) for ends in rows)) for source, rows in pairs]
            )

    def stage(self, row_adapters: list[int], wanted: Sequence[int]) -> None:
        self._inputs.fill("row_adapters", row_adapters)
        self._inputs.fill("logit_adapters", [row_adapters[row] for row in wanted])

    def write(self, first: int, by_rank: Sequence[Lines]) -> Callable[[], object]:
        """Writes as many lines on each rank, in order with the passes. Returns what waits for that."""
        own = by_rank[0]
        waits = [self._copy_in(first, own)]
        if isinstance(ranks := self._backend.group, Ranks):
            self._backend.notify([Notice.WRITE_ADAPTER, first, len(own)])
            waits += [transfer(ranks.pages.send, [by_rank[peer]], peer, Notice.WRITE_ADAPTER) for peer in ranks.peers]
        return lambda: [wait() for wait in waits]

    def follow(self, notice: Sequence[int]) -> Callable[[], object]:
        """Does this rank's part of a write that rank 0 has begun. Returns what waits for that."""
        ranks = self._backend.group
        assert isinstance(ranks, Ranks)
        _, first, count = notice
        lines = np.empty((count, LINE_BYTES), np.uint8)
        transfer(ranks.pages.recv, [lines], 0, Notice.WRITE_ADAPTER)()
        return self._copy_in(first, lines)

    def _copy_in(self, first: int, lines: Lines) -> Callable[[], object]:
        return self._backend.copy_in([Copy(self._lines[first : first + len(lines)], lines)])

    def _site_of(self, source: Source) -> Site:
        if source not in self._sites:
            first_entry = torch.tensor([self._num_entries], dtype=torch.int32)
            strips = torch.from_numpy(cut_into_strips(source)[0])
            self._sites[source] = Site(self._backend.vector(first_entry), self._backend.vector(strips))
            self._num_entries += len(source.names)
        return self._sites[source]
