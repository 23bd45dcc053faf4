"""Binds the C kernels to tensors."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial

import torch
from torch import Tensor

from draftlane_runtime import _kernels
from draftlane_runtime.backend.cpu.packing import DTYPES, Packed, pointer
from draftlane_runtime.backend.group import Gather, Group, Ranks, talking
from draftlane_runtime.backend.interface import (
    FP8_CODES,
    Activation,
    BatchTensors,
    CacheView,
    Choices,
    Curve,
    HeadNorms,
    Matrix,
    Norm,
    Program,
    QueryScales,
    Routing,
    TapTensors,
    round_up,
    share_widths,
)
from draftlane_runtime.cache.pages import pages_for
from draftlane_runtime.cache.spec import DeltaSpec

_EPILOGUES = {Curve.PLAIN: _kernels.STORE, Curve.GELU: _kernels.GELU, Curve.SQUARED_RELU: _kernels.SQUARED_RELU}
_GATED_EPILOGUES = {Curve.PLAIN: _kernels.SWIGLU, Curve.GELU: _kernels.GEGLU, Curve.CLAMPED: _kernels.CLAMPED_SWIGLU}


def row_stride(width: int) -> int:
    """Room for a matmul's last panel, and a line more, or a power-of-two width puts all rows in one cache set."""
    return round_up(width, _kernels.PANEL) + _kernels.GROUP


def _cache_fields(cache: CacheView) -> tuple[int, ...]:
    dtype = _kernels.FP8 if cache.pages.dtype == FP8_CODES else DTYPES[cache.pages.dtype]
    layer = cache.pages.data_ptr(), dtype, cache.pages.shape[1], cache.head_dim
    tables = cache.page_tables.data_ptr(), pages_for(cache.max_context)
    return *layer, *tables, *map(pointer, (cache.lanes, cache.positions, cache.extra_pages, cache.page_lists))


class CpuProgram(Program):
    def __init__(
        self,
        pool: "_kernels._Pool",
        instruction_set: str,
        scratch: Callable[..., Tensor],
        *,
        group: Group,
        max_rows: int,
        count: Tensor,
    ) -> None:
        self._max_rows = max_rows
        self._scratch = scratch
        self._group = group
        self.collectives: list[tuple[int, Tensor, Tensor]] = []  # the step before which each comes, and its buffers
        self._gathers: dict[int, dict[int, Gather]] = {}  # by rows, and by the buffer that receives
        self._kept: list[object] = [pool]  # the native side holds only addresses
        index = _kernels.instruction_sets().index(instruction_set)
        self.native = _kernels.create_program(pool, index, max_rows, self._address(count))

    def seal(self) -> None:
        """Recording has allocated all."""

    def with_taps(self) -> Program:
        """A tap with a count of 0 returns at once."""
        return self

    def _address(self, tensor: Tensor | None) -> int:
        self._kept.append(tensor)
        return pointer(tensor)

    def _rows(self, x: Tensor, width: int = 0) -> tuple[int, int]:
        if x.dtype != torch.float32 or x.shape[0] < self._max_rows or x.stride(1) != 1 or x.stride(0) < width:
            raise ValueError(f"{x.dtype} {tuple(x.shape)} cannot hold {self._max_rows} fp32 rows of {width}")
        return self._address(x), x.stride(0)

    def _batch(self, inputs: BatchTensors) -> tuple[int, ...]:
        return tuple(self._address(getattr(inputs, field.name)) for field in fields(inputs) if field.type is Tensor)

    def _taps(self, taps: TapTensors) -> tuple[int, ...]:
        tensors = [self._address(getattr(taps, field.name)) for field in fields(taps)]
        (rows, width) = taps.sums.shape
        strides = (taps.sums.stride(0), taps.mean_squares.stride(0))
        return *tensors, len(taps.inputs) // rows, rows, width, *strides

    def copy_words(self, words: Tensor) -> None:
        _kernels.copy_words(self.native, self._address(words))

    def copy_pages(self, pages: Tensor, pairs: Tensor) -> None:
        _kernels.copy_pages(self.native, *map(self._address, (pages, pairs)), *pages.shape[:2], pages[0, 0].nbytes)

    def store_tokens(self, inputs: BatchTensors, token_pages: Tensor) -> None:
        _kernels.store_tokens(self.native, self._batch(inputs), self._address(token_pages))

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(table, Packed)
        self._kept.append(table)
        tensors = self._address(tokens), *self._rows(out, table.inputs)
        _kernels.embed(self.native, table.fields, *tensors, add)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        width = x.shape[1]
        _kernels.gather(self.native, *self._rows(x), self._address(indices), *self._rows(out, width), width)

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor, *, add: bool = False, curve: Curve = Curve.PLAIN) -> None:
        assert isinstance(weight, Packed)
        self._kept.append(weight)
        width = weight.panels * (_kernels.GROUP if weight.gated else _kernels.PANEL)
        epilogue = _kernels.ADD if add else (_GATED_EPILOGUES if weight.gated else _EPILOGUES)[curve]
        tensors = self._address(weight.bias), *self._rows(x, weight.inputs), *self._rows(out, width)
        _kernels.matmul(self.native, weight.fields, *tensors, epilogue, *self._adapt(x, weight))

    def _adapt(self, x: Tensor, weight: Packed) -> tuple[int, ...]:
        """Records the adapters' products, if there are any. Returns where the matmul finds them."""
        adapters = self.adapters
        source = weight.source
        if not (adapters and source):
            return 0, 0, 0
        site = adapters.site_of(source)
        # Only matrices with the same columns share this, so its padding stays zero.
        name = f"changes to {sum(map(len, source.rows))} outputs, {source.gated}"
        changes = self._rows(self._scratch(self._max_rows, row_stride(weight.panels * _kernels.PANEL), name=name))
        tables = map(self._address, (adapters.pool, adapters.row_adapters, *site))
        sizes = source.inputs, len(source.names), len(site.strips), adapters.max_rank, source.gated
        _kernels.adapt(self.native, *tables, *self._rows(x, source.inputs), *changes, *sizes)
        return pointer(adapters.row_adapters), *changes

    def scale(self, x: Tensor, factor: float) -> None:
        _kernels.scale(self.native, *self._rows(x), x.shape[1], factor)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        _kernels.soft_cap(self.native, *self._rows(x), x.shape[1], cap)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation, out: Tensor) -> None:
        tensors = *self._rows(x), *self._rows(gates), *self._rows(out)
        _kernels.gate(self.native, *tensors, x.shape[1], activation, gates.shape[1] == 1)

    def norm(self, x: Tensor, norm: Norm, epsilon: float, out: Tensor, *, add: bool = False) -> None:
        tensors = *self._rows(x), self._address(norm.weight), self._address(norm.bias), *self._rows(out, x.shape[1])
        width = norm.weight.shape[-1]
        weight_stride = width if norm.weight.dim() == 2 else 0
        _kernels.norm(self.native, *tensors, width, x.shape[1] // width, epsilon, add, weight_stride)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = torch.empty(self._max_rows, 2 * len(frequencies), dtype=torch.float32)
        _kernels.angles(self.native, *map(self._address, (positions, frequencies, out)), len(frequencies), scale)
        return out

    def rotate_store(
        self,
        qkv: Tensor,
        angles: Tensor,
        heads: int,
        cache: CacheView,
        query_scales: QueryScales | None = None,
        *,
        norms: HeadNorms | None = None,
        stores: bool = True,
    ) -> None:
        self._kept.append(cache)
        if norms:
            queries = qkv[:, : heads * cache.head_dim]
            self.norm(queries, norms.query, norms.epsilon, out=queries)
        if norms and norms.key:
            keys = qkv[:, heads * cache.head_dim :][:, : cache.pages.shape[1] * cache.head_dim]
            self.norm(keys, norms.key, norms.epsilon, out=keys)
        scales = (self._address(query_scales.values), query_scales.period) if query_scales else (0, 0)
        rotation = self._address(angles), heads, angles.shape[1] // 2, *scales
        _kernels.rotate_store(self.native, _cache_fields(cache), *self._rows(qkv), *rotation, stores)

    def attention(
        self,
        qkv: Tensor,
        heads: int,
        cache: CacheView,
        window: int | None,
        out: Tensor,
        last_keys: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> None:
        self._kept.append(cache := cache if last_keys is None else replace(cache, positions=last_keys))
        tensors = *self._rows(qkv), *self._rows(out, heads * cache.head_dim)
        scores = window or 0, cache.head_dim**-0.5, self._address(sinks)
        _kernels.attention(self.native, _cache_fields(cache), *tensors, heads, *scores)

    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, interleaved: bool) -> None:
        tensors = *self._rows(x), self._address(angles), *self._rows(out)
        _kernels.rotate(self.native, *tensors, x.shape[1], angles.shape[1] // 2, interleaved)

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, heads: int, cache: CacheView, scale: float, out: Tensor
    ) -> None:
        self._kept.append(cache)
        tensors = *self._rows(queries), *self._rows(rotary_queries), *self._rows(out)
        sizes = heads, queries.shape[1] // heads, rotary_queries.shape[1] // heads
        _kernels.latent_attention(self.native, _cache_fields(cache), cache.pages.stride(1), *tensors, *sizes, scale)

    def store_rows(self, x: Tensor, cache: CacheView) -> None:
        self._kept.append(cache)
        _kernels.store_rows(self.native, _cache_fields(cache), cache.pages.stride(1), *self._rows(x), x.shape[1])

    def convolve(
        self, x: Tensor, cache: CacheView, taps: Tensor, bias: Tensor | None, out: Tensor, *, silu: bool = False
    ) -> None:
        self._kept.append(cache)
        tensors = *self._rows(x), self._address(taps), self._address(bias), *self._rows(out)
        _kernels.convolve(self.native, _cache_fields(cache), cache.pages.stride(1), *tensors, *taps.shape, silu)

    def delta_gates(self, x: Tensor, rates: Tensor, biases: Tensor, out: Tensor) -> None:
        tensors = *self._rows(x), self._address(rates), self._address(biases), *self._rows(out)
        _kernels.delta_gates(self.native, *tensors, len(rates), x.shape[1] > len(rates))

    def delta_rule(
        self, x: Tensor, cache: CacheView, spec: DeltaSpec, out: Tensor, skips: Tensor | None = None
    ) -> None:
        self._kept.append(cache)
        updates = cache.of("keys and values")
        gates = cache.parts["gates"]
        states = cache.parts["state"]
        cached = updates.pages.stride(1), gates.data_ptr(), gates.stride(1), states.data_ptr()
        sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, states.shape[-1]
        tensors = *self._rows(x), *self._rows(out)
        rule = spec.erases, self._address(skips)
        _kernels.delta_rule(self.native, _cache_fields(updates), *cached, *tensors, *sizes, *rule)

    def route(self, logits: Tensor, rule: Routing) -> Choices:
        experts = len(rule.scales)
        rows = self._max_rows
        chosen = self._scratch(rows, rule.per_row, dtype=torch.int32, name="chosen")
        weights = self._scratch(rows, rule.per_row, name="weights")
        tensors = map(self._address, (rule.biases, rule.scales, chosen, weights))
        numbers = experts, rule.per_row, rule.sigmoid, rule.normalise, rule.epsilon, rule.groups, rule.kept_groups
        _kernels.route(self.native, *self._rows(logits), *tensors, *numbers)
        return self._group_rows(chosen, weights, experts, "routed")

    def choose_all(self, experts: int) -> Choices:
        chosen = torch.arange(experts, dtype=torch.int32).repeat(self._max_rows, 1)
        return self._group_rows(chosen, torch.ones(chosen.shape), experts, "all")

    def _group_rows(self, chosen: Tensor, weights: Tensor, experts: int, name: str) -> Choices:
        rows, per_row = chosen.shape
        counts = self._scratch(experts, dtype=torch.int32, name=f"{name} counts")
        lists = self._scratch(2, experts, rows, dtype=torch.int32, name=f"{name} rows and slots")
        _kernels.group_rows(self.native, *map(self._address, (chosen, counts, *lists)), experts, per_row, rows)
        return Choices(chosen, weights, counts, lists)

    def expert_matmul(
        self,
        x: Tensor,
        choices: Choices,
        stack: Sequence[Matrix],
        out: Tensor,
        *,
        by_slot: bool,
        curve: Curve = Curve.PLAIN,
    ) -> None:
        """Records a section of the program for each expert, whose rows are those that chose it."""
        per_row = choices.experts.shape[1]
        inputs = x.shape[1] // (per_row if by_slot else 1)
        outputs = out.shape[1] // per_row
        own_x, own_out = self._scratch(2, self._max_rows, row_stride(max(inputs, outputs)), name="expert")
        for index, matrix in enumerate(stack):
            pairs = [each[index].data_ptr() for each in choices.lists]
            _kernels.section(self.native, choices.counts[index].data_ptr(), 3)
            _kernels.move_pairs(
                self.native, *self._rows(own_x), *self._rows(x), *pairs, inputs, inputs * by_slot, False
            )
            self.matmul(own_x, matrix, own_out, curve=curve)
            _kernels.move_pairs(self.native, *self._rows(own_out), *self._rows(out), *pairs, outputs, outputs, True)

    def mix(self, x: Tensor, choices: Choices, out: Tensor, *, add: bool) -> None:
        weights = choices.weights
        tensors = *self._rows(x), self._address(weights), *self._rows(out)
        _kernels.mix(self.native, *tensors, out.shape[1], weights.shape[1], add)

    def own_columns(self, out: Tensor, bounds: tuple[int, ...]) -> Tensor:
        own, most = share_widths(out.shape[1], bounds, self._group.rank)
        return self._sent(most)[:, :own]

    def all_gather(self, out: Tensor, bounds: tuple[int, ...], *, add: bool = False) -> None:
        self._assemble(self._sent(share_widths(out.shape[1], bounds, self._group.rank)[1]), out, bounds, None, add=add)

    def embed_shared(self, table: Matrix, tokens: Tensor, out: Tensor) -> None:
        own = self._scratch(self._max_rows, dtype=torch.int32, name="own tokens")
        rank = self._group.rank
        _kernels.own_tokens(self.native, self._address(tokens), self._address(own), *table.bounds[rank : rank + 2])
        self.embed(table, own, sent := self._sent(out.shape[1]))
        self._assemble(sent, out, table.bounds, tokens, add=False)

    def _sent(self, width: int) -> Tensor:
        return self._scratch(self._max_rows, row_stride(width), name="sent")

    def _assemble(
        self, sent: Tensor, out: Tensor, bounds: tuple[int, ...], tokens: Tensor | None, *, add: bool
    ) -> None:
        # One may begin to arrive before the one before it has been used.
        received = self._scratch(self._group.size * sent.numel(), name=f"received {len(self.collectives) % 2}")
        self.collectives.append((_kernels.count_steps(self.native), received, sent))
        tensors = self._address(torch.tensor(bounds, dtype=torch.int32)), self._address(tokens), *self._rows(out)
        _kernels.assemble(
            self.native, received.data_ptr(), sent.shape[1], *tensors, out.shape[1], self._group.size, add
        )

    def run_with_ranks(self) -> None:
        if not (rows := _kernels.run_steps(self.native, 0, 0)):
            return
        first = 0
        gathers = self._gathers.setdefault(rows, {})
        group = self._group
        assert isinstance(group, Ranks)
        with talking():
            for end, received, sent in self.collectives:
                if not (gather := gathers.get(id(received))):
                    out = received.view(-1, sent.shape[1])[: group.size * rows].view(group.size, rows, -1)
                    gather = gathers[id(received)] = group.gathering(out, sent[:rows])
                gather(partial(_kernels.run_steps, self.native, first, end))
                first = end
        _kernels.run_steps(self.native, first, _kernels.count_steps(self.native))

    def tap(self, x: Tensor, layer: int, taps: TapTensors) -> None:
        _kernels.tap(self.native, self._taps(taps), *self._rows(x), layer)

    def narrow(self, taps: TapTensors, out: Tensor) -> None:
        _kernels.narrow(self.native, self._taps(taps), self._address(out))

    def widen(self, words: Tensor, start: Tensor, out: Tensor) -> None:
        _kernels.widen(self.native, self._address(words), self._address(start), *self._rows(out), out.shape[1])

    def expand(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        _kernels.expand(self.native, *self._rows(x), self._address(columns), *self._rows(out), len(columns))

    def convolve_blocks(
        self, x: Tensor, bases: Tensor, changes: Tensor, block_size: int, out: Tensor, *, add: bool = False
    ) -> None:
        taps, width = bases.shape
        rows = *self._rows(x, width), *self._rows(changes), *self._rows(out, width)
        group = taps * width // changes.shape[1]
        _kernels.convolve_blocks(self.native, *rows, self._address(bases), width, taps, group, block_size, add)

    def keep_best(self, x: Tensor, count: int) -> None:
        _kernels.keep_best(self.native, *self._rows(x), x.shape[1], count)

    def sample(
        self, logits: Tensor, inputs: BatchTensors, token_pages: Tensor, bans: Tensor, trace: Tensor | None
    ) -> None:
        others = self._address(token_pages), self._address(bans), len(bans), self._address(trace)
        _kernels.sample(self.native, self._batch(inputs), *self._rows(logits), logits.shape[1], *others)

    def advance(
        self,
        inputs: BatchTensors,
        drafts: Tensor,
        doubt: float,
        decay: float,
        *,
        confidences: Tensor | None = None,
        carried: Tensor | None = None,
    ) -> None:
        others = (
            *((0, 0) if confidences is None else self._rows(confidences)),
            self._address(carried),
            inputs.max_logit_rows,
        )
        _kernels.advance(self.native, self._batch(inputs), self._address(drafts), doubt, decay, *others)
