"""The forward pass: ragged rows over a paged KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import CacheView, Launch
from draftlane_runtime.backend.kv_cache import KVCache
from draftlane_runtime.backend.page_tables import DevicePageTables
from draftlane_runtime.cache.fork import Fork, count_pages
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable
from draftlane_runtime.models.interface import ModelConfig, Network, Recording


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


class ModelRunner:
    """A row's logits depend on its own lane's tokens alone, bit for bit, however a pass is made up."""

    def __init__(
        self, config: ModelConfig, network: Network, inputs: InputBatch, num_pages: int, cache_dtype: torch.dtype
    ) -> None:
        self.config, self.max_rows, self.max_context = config, inputs.max_rows, inputs.max_context
        self.inputs, backend, tensors = inputs, inputs.backend, inputs.on_device
        self.cache = KVCache(config.cache_specs, backend, num_pages, cache_dtype)
        self.logits = backend.activations(self.max_rows, config.vocabulary_size)  # on the device
        self._tables = DevicePageTables(inputs, num_pages)
        self._page_copies: list[int] = []  # sources and destinations, for the next call
        self._copy_pages = backend.program(self.max_rows, inputs.table("copy_count"))
        for group in self.cache.groups:
            self._copy_pages.copy_pages(group, inputs.table("page_copies"))
        self._all_rows = backend.program(self.max_rows, tensors.row_count)
        self._all_rows.store_tokens(tensors, self.cache.tokens)
        self._logit_rows = backend.program(self.max_rows, tensors.logit_count)
        places = tensors.words, tensors.lanes, tensors.positions, tensors.extra_pages
        layers = zip(self.cache.layers, config.cache_specs, strict=True)
        recording = Recording(
            backend=backend,
            max_rows=self.max_rows,
            all_rows=self._all_rows,
            logit_rows=self._logit_rows,
            tokens=tensors.tokens,
            positions=tensors.positions,
            wanted=tensors.wanted,
            caches=[CacheView(pages, spec.head_dim, self.max_context, *places) for pages, spec in layers],
            logits=self.logits,
        )
        network.record(config, recording)
        for program in (self._copy_pages, self._all_rows, self._logit_rows):
            program.seal()

    def copy_page(self, source: int, destination: int) -> None:
        """It is done at the start of the next pass. Not to be called between `stage` and the call."""
        self._tables.check((source, destination))
        if len(self._page_copies) == 2 * self.max_rows:
            self.forward([])
        self._page_copies += source, destination

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Writes the spans to the cache. Returns a view of their logit rows, in order, good until the next pass."""
        self.inputs.backend.run(self.inputs.finish(self.stage(spans)))
        return self.logits[: sum(len(span.wanted) + span.logit_rows for span in spans)]

    def stage(self, spans: Sequence[Span]) -> list[Launch]:
        """Begins a call with these spans, and returns what it must run for their pass."""
        inputs, place = self.inputs, self._tables.place
        if (
            not inputs.is_empty
        ):  # the last call failed before it was made, so the device lacks what that would have sent
            inputs.clear()
            self._tables.forget()
        self._tables.begin_call()
        inputs.fill("copy_count", [num_copies := len(self._page_copies) // 2])
        tokens: list[int] = []
        lanes: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        extra_pages: dict[int, int] = {}
        most_tokens = inputs.table_size * PAGE_TOKENS
        for span in spans:
            first_row, count, position = len(tokens), len(span.tokens), span.position
            end, room = position + count, count_pages(span.pages) * PAGE_TOKENS
            if not (
                0 <= position < end <= room <= most_tokens and end <= self.max_context and span.logit_rows <= count
            ):
                raise ValueError(f"the span at [{position}, {end}) is outside the runner's limits")
            if span.wanted or span.extra_pages:
                self._check_tree(span)
                wanted += [first_row + at - position for at in span.wanted]
                for at, pages in (span.extra_pages or {}).items():
                    extra_pages[first_row + at - position] = inputs.append([len(pages), *pages])
            tokens += span.tokens
            lanes += [place(span.pages)] * count
            positions += range(position, end)
            wanted += range(first_row + count - span.logit_rows, first_row + count)
        if tokens and not (-self.max_rows <= min(tokens) <= max(tokens) < self.config.vocabulary_size):
            raise ValueError("a token is outside the runner's limits")
        if len(tokens) > self.max_rows:
            raise ValueError(f"a pass of {len(tokens)} rows is outside the runner's limits")
        inputs.fill("tokens", tokens)
        inputs.fill("lanes", lanes)
        inputs.fill("positions", positions)
        inputs.fill("extra_pages", [extra_pages.get(row, -1) for row in range(len(tokens))])
        inputs.fill("wanted", wanted)
        inputs.fill("row_count", [len(tokens)])
        inputs.fill("logit_count", [len(wanted)])
        inputs.fill("page_copies", self._page_copies)
        self._page_copies = []
        return [(self._copy_pages, num_copies), *self.launches(len(tokens), len(wanted))]

    def launches(self, rows: int, logit_rows: int) -> list[Launch]:
        return [(self._all_rows, rows), (self._logit_rows, logit_rows)]

    def _check_tree(self, span: Span) -> None:
        rows, extra_pages = range(span.position, span.position + len(span.tokens)), span.extra_pages or {}
        if len(span.wanted) + span.logit_rows > len(rows) or not all(at in rows for at in (*span.wanted, *extra_pages)):
            raise ValueError(f"the tree at [{rows.start}, {rows.stop}) is outside the runner's limits")
        for pages in extra_pages.values():
            self._tables.check(pages)
