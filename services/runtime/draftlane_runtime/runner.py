"""The forward pass: ragged rows over a paged KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftlane_runtime.adapters import AdapterPool
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Launch, Program
from draftlane_runtime.cache.fork import Fork, count_pages, lane_of
from draftlane_runtime.cache.pages import NO_PLACE, PAGE_TOKENS, PageTable, pages_for
from draftlane_runtime.cache.spec import CacheSize
from draftlane_runtime.models.interface import ModelConfig, Network, Recording, TapRecording
from draftlane_runtime.paged_runner import PagedRunner
from draftlane_runtime.taps import PlacedFusion, Taps


def sampled_in(row: int) -> int:
    """Stands in a span for the token that the call before samples in this row, which the host need not wait for."""
    return -1 - row


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one lane. Its pages hold every position before them, and have room for them."""

    tokens: Sequence[int]
    position: int
    pages: PageTable | Fork
    logit_rows: int  # how many of the last rows need logits
    # For trees, both by position:
    wanted: Sequence[int] = ()  # earlier rows that need logits too, in order
    extra_pages: Mapping[int, Sequence[int]] | None = None  # more pages to write a row to
    fusion: PlacedFusion | None = None  # that its rows want features from
    adapter: int = NO_ADAPTER  # the line of the AdapterPool at which its adapter starts


class ModelRunner(PagedRunner):
    """A row's logits depend on its own lane's tokens alone, bit for bit, however a pass is made up."""

    def __init__(
        self,
        config: ModelConfig,
        network: Network,
        inputs: InputBatch,
        size: CacheSize,
        cache_dtype: torch.dtype,
        taps: Taps | None = None,
        adapters: AdapterPool | None = None,
    ) -> None:
        super().__init__(config, inputs, size, cache_dtype)
        self.taps = taps
        self.adapters = adapters
        self.logits = inputs.backend.activations(self.max_logit_rows, config.vocabulary_size)  # on the device
        self._first_late_tap = network.first_late_tap
        buffers: dict[object, Tensor] = {}
        self._plain = self._record(network, buffers, None)
        # A pass with no adapter runs none of these programs, so it pays nothing for them.
        self._adapted = self._record(network, buffers, adapters) if adapters else None

    def _record(self, network: Network, buffers: dict[object, Tensor], adapters: AdapterPool | None) -> Recording:
        backend = self.inputs.backend
        tensors = self.inputs.on_device
        programs = list[Program]()

        def new_programs() -> tuple[Program, Program]:
            all_rows = backend.program(self.max_rows, tensors.row_count)
            logit_rows = backend.program(self.max_logit_rows, tensors.logit_count)
            if adapters:
                all_rows.adapters = adapters.for_all_rows
                logit_rows.adapters = adapters.for_logit_rows
            programs.extend((all_rows, logit_rows))
            return all_rows, logit_rows

        all_rows, logit_rows = new_programs()
        all_rows.store_tokens(tensors, self.cache.tokens)
        tapping = None
        if self.taps:
            late_rows, late_logit_rows = new_programs()
            tapping = TapRecording(tensors=self.taps.tensors, late_rows=late_rows, late_logit_rows=late_logit_rows)
        recording = Recording(
            backend=backend,
            max_rows=self.max_rows,
            all_rows=all_rows,
            logit_rows=logit_rows,
            tokens=tensors.tokens,
            positions=tensors.positions,
            wanted=tensors.wanted,
            caches=self._views(tensors.lanes, tensors.positions, tensors.extra_pages),
            logits=self.logits,
            taps=tapping,
            buffers=buffers,
        )
        network.record(self.config, recording)
        for program in programs:
            program.seal()
        return recording

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Writes the spans to the cache. Returns a view of their logit rows, in order, good until the next pass."""
        self.inputs.backend.run(self.inputs.finish(self.stage(spans)))
        return self.logits[: sum(len(span.wanted) + span.logit_rows for span in spans)]

    def stage(self, spans: Sequence[Span]) -> list[Launch]:
        """Begins a call with these spans, and returns what it must run for their pass."""
        inputs = self.inputs
        place = self._tables.place
        self._begin_call()
        tokens: list[int] = []
        lanes: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        extra_pages: dict[int, Sequence[int]] = {}
        most_tokens = inputs.table_size * PAGE_TOKENS
        if len(spans) > self.max_logit_rows:
            branches = sum(isinstance(span.pages, Fork) for span in spans)
            if max(branches, len(spans) - branches) > self.max_logit_rows:
                raise ValueError(f"a pass of {len(spans)} spans is outside the runner's limits")
        for span in spans:
            first_row = len(tokens)
            count = len(span.tokens)
            position = span.position
            end = position + count
            room = count_pages(span.pages) * PAGE_TOKENS
            if not (
                0 <= position < end <= room <= most_tokens and end <= self.max_context and span.logit_rows <= count
            ):
                raise ValueError(f"the span at [{position}, {end}) is outside the runner's limits")
            if self._windows and not self._can_start(span.pages, position):
                raise ValueError(f"the span at [{position}, {end}) reads pages that its lane has let go")
            if span.wanted or span.extra_pages:
                self._check_tree(span)
                wanted += [first_row + at - position for at in span.wanted]
                for at, pages in (span.extra_pages or {}).items():
                    extra_pages[first_row + at - position] = pages
            tokens += span.tokens
            lanes += [place(span.pages)] * count
            positions += range(position, end)
            wanted += range(first_row + count - span.logit_rows, first_row + count)
        if tokens and not (-self.max_logit_rows <= min(tokens) <= max(tokens) < self.config.vocabulary_size):
            raise ValueError("a token is outside the runner's limits")
        if len(tokens) > self.max_rows:
            raise ValueError(f"a pass of {len(tokens)} rows is outside the runner's limits")
        if len(wanted) > self.max_logit_rows:
            raise ValueError(f"a pass with {len(wanted)} rows of logits is outside the runner's limits")
        inputs.fill("tokens", tokens)
        inputs.fill("lanes", lanes)
        inputs.fill("positions", positions)
        self._fill_lists("extra_pages", extra_pages, len(tokens))
        if self._windows:
            places = {row: self._tables.places(pages) for row, pages in extra_pages.items()}
            self._fill_lists("window_extra_pages", places, len(tokens))
        inputs.fill("wanted", wanted)
        inputs.fill("row_count", [len(tokens)])
        inputs.fill("logit_count", [len(wanted)])
        last_tap = max([max(span.fusion.fusion.taps) for span in spans if span.fusion], default=None)
        if self.taps:
            self.taps.stage(() if last_tap is None else [(span.fusion, len(span.tokens)) for span in spans])
        recording = self._plain
        if any(span.adapter != NO_ADAPTER for span in spans):
            recording = self._stage_adapters(spans, wanted)
        return [self._stage_copies(), *self._launches(recording, len(tokens), len(wanted), last_tap)]

    def launches(self, rows: int, logit_rows: int) -> list[Launch]:
        """The launches of a pass with no adapter and no fusion."""
        return self._launches(self._plain, rows, logit_rows, None)

    def _stage_adapters(self, spans: Sequence[Span], wanted: Sequence[int]) -> Recording:
        if not (self.adapters and self._adapted):
            raise ValueError("an adapter is outside the runner's limits")
        self.adapters.stage([span.adapter for span in spans for _ in span.tokens], wanted)
        return self._adapted

    def _launches(self, recording: Recording, rows: int, logit_rows: int, last_tap: int | None) -> list[Launch]:
        if last_tap is None or not (tapping := recording.taps):
            return [(recording.all_rows, rows), (recording.logit_rows, logit_rows)]
        first = recording.all_rows.with_taps(), rows
        if last_tap < self._first_late_tap:
            return [first, (recording.logit_rows, logit_rows)]
        return [first, (tapping.late_rows.with_taps(), rows), (tapping.late_logit_rows, logit_rows)]

    def _can_start(self, pages: PageTable | Fork, position: int) -> bool:
        """Whether the window pages that a span's first row reads are held, and have their places."""
        assert self._windows
        first = self._windows.first_read(position)
        if first < lane_of(pages).first_held:
            return False
        if not self.cache_size.has_states:
            return True
        table = pages if isinstance(pages, Fork) else Fork.whole(pages)
        read = [table.page(index) for index in range(first, pages_for(position))]
        self._tables.check(read)
        return all(self._windows.places[page] != NO_PLACE for page in read)

    def _fill_lists(self, table: str, by_row: Mapping[int, Sequence[int]], rows: int) -> None:
        starts = [-1] * rows
        for row, pages in by_row.items():
            starts[row] = self.inputs.append([len(pages), *pages])
        self.inputs.fill(table, starts)

    def _check_tree(self, span: Span) -> None:
        rows = range(span.position, span.position + len(span.tokens))
        extra_pages = span.extra_pages or {}
        if len(span.wanted) + span.logit_rows > len(rows) or not all(at in rows for at in (*span.wanted, *extra_pages)):
            raise ValueError(f"the tree at [{rows.start}, {rows.stop}) is outside the runner's limits")
        for pages in extra_pages.values():
            self._tables.check(pages)
