"""The forward pass: ragged rows over a paged KV cache."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend, CacheView, Launch, Program
from draftlane_runtime.cache.pages import pages_for
from draftlane_runtime.loading.reader import Layer, Weights
from draftlane_runtime.models.registry import ModelConfig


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


def page_bytes(config: ModelConfig, backend: Backend, dtype: torch.dtype) -> int:
    return len(config.windows) * math.prod(backend.page_shape(config.kv_heads, config.head_dim)) * dtype.itemsize


class ModelRunner:
    """A row's logits depend on its own lane's tokens alone, bit for bit, however a pass is made up."""

    def __init__(self, config: ModelConfig, weights: Weights, inputs: InputBatch, pages: int, cache_dtype: torch.dtype):
        self.config, self.max_rows, self.max_context = config, inputs.max_rows, inputs.max_context
        self.inputs, backend = inputs, inputs.backend
        page_shape = backend.page_shape(config.kv_heads, config.head_dim)
        self.cache = backend.zeros(len(weights.layers), pages, *page_shape, dtype=cache_dtype)
        self._normed = backend.activations(self.max_rows, config.hidden_size, feeding=weights.layers[0].qkv)
        self._gated = backend.activations(self.max_rows, config.mlp_size, feeding=weights.layers[0].down)
        self.logits = backend.activations(self.max_rows, config.vocabulary_size)  # on the device
        self._all_rows = backend.program(self.max_rows, inputs.row_count.device)
        self._logit_rows = backend.program(self.max_rows, inputs.logit_count.device)
        self._record(weights, backend)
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

    def copy_page(self, source: int, destination: int) -> None:
        self.inputs.backend.copy(self.cache[:, source], self.cache[:, destination])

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
                and all(0 <= page < self.cache.shape[1] for pages in span.extra_pages.values() for page in pages)
                and 0 <= span.position < end <= self.max_context
                and pages_for(end) <= len(span.pages) <= pages_for(self.max_context)
                and 0 <= min(span.pages) <= max(span.pages) < self.cache.shape[1]
                and 0 <= min(span.tokens) <= max(span.tokens) < self.config.vocabulary_size
            ):
                raise ValueError(f"the span at [{span.position}, {end}) is outside the runner's limits")
            room -= len(span.tokens)

    def _record(self, weights: Weights, backend: Backend) -> None:
        config, program, inputs, rows = self.config, self._all_rows, self.inputs, self.max_rows
        query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        hidden, kept_hidden = (backend.activations(rows, config.hidden_size) for _ in range(2))
        attended, kept_attended = (backend.activations(rows, query_size, weights.layers[0].output) for _ in range(2))
        qkv = backend.activations(rows, query_size + 2 * kv_size)
        places = inputs.heap.device, inputs.lanes.device, inputs.positions.device, inputs.extra_pages.device

        program.embed(weights.embedding, inputs.tokens.device, out=hidden)
        if weights.positions:
            program.embed(weights.positions, inputs.positions.device, out=hidden, add=True)
        frequencies = backend.vector(torch.tensor(config.rope.frequencies, dtype=torch.float32))
        angles = program.angles(inputs.positions.device, frequencies, config.rope.scale)
        for layer, pages, window in zip(weights.layers, self.cache, config.windows, strict=True):
            cache = CacheView(pages, config.head_dim, self.max_context, *places)
            program.norm(hidden, layer.attention_norm, config.norm_epsilon, out=self._normed)
            program.matmul(self._normed, layer.qkv, out=qkv)
            for heads, weight in zip(
                torch.split(qkv, [query_size, kv_size, kv_size], 1), layer.qk_norms or (), strict=False
            ):
                program.norm(heads, weight, config.norm_epsilon, out=heads)
            program.rotate_store(qkv, angles, config.heads, cache)
            program.attention(qkv, config.heads, cache, window, out=attended)
            if layer is not weights.layers[-1]:
                self._record_mlp(program, layer, attended, hidden)

        # Once the last layer's keys are cached, the other rows have nothing more to give.
        program = self._logit_rows
        program.gather(hidden, inputs.wanted.device, out=kept_hidden)
        program.gather(attended, inputs.wanted.device, out=kept_attended)
        self._record_mlp(program, weights.layers[-1], kept_attended, kept_hidden)
        program.norm(kept_hidden, weights.final_norm, config.norm_epsilon, out=self._normed)
        program.matmul(self._normed, weights.head, out=self.logits)

    def _record_mlp(self, program: Program, layer: Layer, attended: Tensor, hidden: Tensor) -> None:
        program.matmul(attended, layer.output, out=hidden, add=True)
        program.norm(hidden, layer.mlp_norm, self.config.norm_epsilon, out=self._normed)
        program.matmul(self._normed, layer.gate_up, out=self._gated, gelu=self.config.gpt2)
        program.matmul(self._gated, layer.down, out=hidden, add=True)
