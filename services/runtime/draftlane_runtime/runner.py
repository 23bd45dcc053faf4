"""The forward pass: ragged rows over a paged KV cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import CacheView, Launch
from draftlane_runtime.backend.kv_cache import KVCache
from draftlane_runtime.cache.pages import pages_for
from draftlane_runtime.models.interface import ModelConfig, Network, Recording


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one lane. Its pages hold every position before them, and have room for them."""

    tokens: Sequence[int]
    position: int
    pages: Sequence[int]
    logit_rows: int  # how many of the last rows need logits
    # For trees, both by position:
    wanted: Sequence[int] = ()  # earlier rows that need logits too, in order
    extra_pages: Mapping[int, Sequence[int]] = field(default_factory=dict)  # more pages to write a row to


class ModelRunner:
    """A row's logits depend on its own lane's tokens alone, bit for bit, however a pass is made up."""

    def __init__(
        self, config: ModelConfig, network: Network, inputs: InputBatch, num_pages: int, cache_dtype: torch.dtype
    ) -> None:
        self.config, self.max_rows, self.max_context = config, inputs.max_rows, inputs.max_context
        self.inputs, backend = inputs, inputs.backend
        self.cache = KVCache(config.cache_specs, backend, num_pages, cache_dtype)
        self.logits = backend.activations(self.max_rows, config.vocabulary_size)  # on the device
        self._all_rows = backend.program(self.max_rows, inputs.row_count.device)
        self._logit_rows = backend.program(self.max_rows, inputs.logit_count.device)
        places = inputs.heap.device, inputs.lanes.device, inputs.positions.device, inputs.extra_pages.device
        layers = zip(self.cache.layers, config.cache_specs, strict=True)
        recording = Recording(
            backend=backend,
            max_rows=self.max_rows,
            all_rows=self._all_rows,
            logit_rows=self._logit_rows,
            tokens=inputs.tokens.device,
            positions=inputs.positions.device,
            wanted=inputs.wanted.device,
            caches=[CacheView(pages, spec.head_dim, self.max_context, *places) for pages, spec in layers],
            logits=self.logits,
        )
        network.record(config, recording)
        self._all_rows.seal()
        self._logit_rows.seal()

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Writes the spans to the cache. Returns a view of their logit rows, in order, good until the next pass."""
        self.inputs.run(self.stage(spans))
        return self.logits[: sum(len(span.wanted) + span.logit_rows for span in spans)]

    def stage(self, spans: Sequence[Span]) -> list[Launch]:
        """Puts the spans in the inputs, and returns what to run for their pass."""
        inputs = self.inputs
        self._check(spans)
        tokens: list[int] = []
        lanes: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        extra_pages: list[int] = []
        for span in spans:
            row_of_position_0 = len(tokens) - span.position
            wanted += [row_of_position_0 + position for position in span.wanted]
            extra_pages += [-1] * len(span.tokens)
            for position, pages in span.extra_pages.items():
                extra_pages[row_of_position_0 + position] = inputs.append([len(pages), *pages])
            tokens += span.tokens
            lanes += [inputs.append(span.pages)] * len(span.tokens)
            positions += range(span.position, span.position + len(span.tokens))
            wanted += range(len(tokens) - span.logit_rows, len(tokens))
        tables = inputs.tokens, inputs.lanes, inputs.positions, inputs.wanted, inputs.row_count, inputs.logit_count
        for table, values in zip(tables, (tokens, lanes, positions, wanted, [len(tokens)], [len(wanted)]), strict=True):
            inputs.fill(table, values)
        inputs.fill(inputs.extra_pages, extra_pages)
        return self.launches(len(tokens), len(wanted))

    def launches(self, rows: int, logit_rows: int) -> list[Launch]:
        return [(self._all_rows, rows), (self._logit_rows, logit_rows)]

    def _check(self, spans: Sequence[Span]) -> None:
        """The kernels trust their indices, so a caller's mistake must stop here."""
        room = self.max_rows
        for span in spans:
            end = span.position + len(span.tokens)
            if not (
                0 <= span.logit_rows <= len(span.tokens) - len(span.wanted) <= len(span.tokens) <= room
                and all(span.position <= position < end for position in (*span.wanted, *span.extra_pages))
                and all(0 <= page < self.cache.num_pages for pages in span.extra_pages.values() for page in pages)
                and 0 <= span.position < end <= self.max_context
                and pages_for(end) <= len(span.pages) <= pages_for(self.max_context)
                and 0 <= min(span.pages) <= max(span.pages) < self.cache.num_pages
                and 0 <= min(span.tokens) <= max(span.tokens) < self.config.vocabulary_size
            ):
                raise ValueError(f"the span at [{span.position}, {end}) is outside the runner's limits")
            room -= len(span.tokens)
