"""Programs that are replayed as one graph for each bucket of rows."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from draftlane_runtime.backend.gpu import (
    adapters,
    advance,
    blocks,
    collectives,
    delta_rule,
    elementwise,
    features,
    recurrent,
    rotary,
    routing,
    rowwise,
    sample,
)
from draftlane_runtime.backend.gpu import inputs as input_kernels
from draftlane_runtime.backend.gpu.attention import Attention
from draftlane_runtime.backend.gpu.attention_kernels import plan_kernel
from draftlane_runtime.backend.gpu.device import Device, Work
from draftlane_runtime.backend.gpu.experts import ExpertProduct
from draftlane_runtime.backend.gpu.launch import Op, bucket_for, buckets, launch_all
from draftlane_runtime.backend.gpu.matmul import Operands, Product
from draftlane_runtime.backend.gpu.parts import Parts
from draftlane_runtime.backend.gpu.rounding import Rounded, round_inputs
from draftlane_runtime.backend.gpu.tilings import Tilings
from draftlane_runtime.backend.gpu.weights import Tiled
from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import (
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
    share_widths,
)
from draftlane_runtime.cache.spec import DeltaSpec


class GpuProgram(Program):
    def __init__(
        self,
        device: Device,
        tilings: Tilings,
        scratch: Callable[..., Tensor],
        *,
        group: Group,
        max_rows: int,
        count: Tensor,
    ) -> None:
        self.ops: list[Op] = []
        self._device = device
        self._tilings = tilings
        self._scratch = scratch
        self._count = count
        self._buckets = buckets(max_rows)
        self._group = group
        self._graphs: dict[int, Work] = {}
        self._tapped: GpuProgram | None = None  # never itself, or its graphs would wait for the garbage collector
        self._unjoined: Product | None = None  # the next operation may add up its splits itself
        self._planned: object = None  # what attention's last plan was for
        self._spans: Tensor | None = None  # once they are planned

    def seal(self) -> None:
        """The count is still zero on the device, so whatever capturing runs computes nothing."""
        self._add()
        if len(untapped := [op for op in self.ops if op.kernel is not features.tap_kernel]) < len(self.ops):
            self._tapped = copy(self)
            self._tapped._capture()
            self.ops = untapped
        self._capture()

    def with_taps(self) -> Program:
        return self._tapped or self

    @property
    def num_launches(self) -> int:
        """The launches in all its graphs."""
        own = sum(op.is_in(bucket) for op in self.ops for bucket in self._buckets)
        return own + (self._tapped.num_launches if self._tapped else 0)

    def _capture(self) -> None:
        self._graphs = {size: self._device.capture(partial(launch_all, self.ops, size)) for size in self._buckets}

    def replay(self, most_rows: int) -> None:
        self._graphs[bucket_for(most_rows, self._buckets)]()

    def copy_words(self, words: Tensor) -> None:
        self._add(input_kernels.copy_words(self._count, words))

    def copy_pages(self, pages: Tensor, pairs: Tensor) -> None:
        self._add(input_kernels.copy_pages(self._count, pages, pairs))

    def store_tokens(self, inputs: BatchTensors, token_pages: Tensor) -> None:
        self._add(input_kernels.store_tokens(self._count, inputs, token_pages))

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(table, Tiled)
        self._add(rowwise.embed(self._count, table, tokens, out, add))

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        self._add(rowwise.gather(self._count, x, indices, out))

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor, *, add: bool = False, curve: Curve = Curve.PLAIN) -> None:
        assert isinstance(weight, Tiled)
        if self.adapters and weight.source:
            # The matrix's own sums are the same in every tiling, so rows with no adapter keep their bits.
            sums = self._scratch(self._buckets[-1], len(weight.data), name="adapted")
            self.matmul(x, replace(weight, gated=False, source=None), sums)
            self._add(*adapters.add_products(self._count, self.adapters, weight.source, x, sums, self._scratch))
            one = self._scratch(1, dtype=torch.int32, name="one part").fill_(1)
            whole = Product(count=self._count, x=x, weight=weight, out=out, add=add, curve=curve, scratch=self._scratch)
            self._add(whole.finish(Parts(sums, 1, len(sums), one, None)))
            return
        if weight.order is not None:
            ordered = self._scratch(len(x), x.stride(0), dtype=x.dtype)[:, : x.shape[1]]
            self.expand(x, weight.order, ordered)
            x = ordered
        product = Product(count=self._count, x=x, weight=weight, out=out, add=add, curve=curve, scratch=self._scratch)
        product = replace(product, rounded=self._round_inputs(product))
        self._add(*self._tilings.multiply(product, self._buckets))
        self._unjoined = product

    def scale(self, x: Tensor, factor: float) -> None:
        self._add(elementwise.scale(self._count, x, factor))

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._add(elementwise.scale(self._count, x, cap, caps=True))

    def gate(self, x: Tensor, gates: Tensor, activation: Activation, out: Tensor) -> None:
        self._add(elementwise.gate(self._count, x, gates, activation, out))

    def norm(self, x: Tensor, norm: Norm, epsilon: float, out: Tensor, *, add: bool = False) -> None:
        self._add(rowwise.normalise(self._count, x, norm, epsilon, out, self._take_parts(x, added=True), add=add))

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._scratch(self._buckets[-1], 2 * len(frequencies), name=f"angles {id(self)} {len(self.ops)}")
        self._add(rotary.angles(self._count, positions, frequencies, scale, out))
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
        parts = self._take_parts(qkv, added=False)
        self._add(
            rotary.rotate_store(
                self._count,
                qkv,
                angles,
                heads,
                cache,
                query_scales=query_scales,
                norms=norms,
                parts=parts,
                stores=stores,
            )
        )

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
        attention = Attention(
            count=self._count,
            qkv=qkv,
            heads=heads,
            cache=cache,
            window=window,
            out=out,
            last_keys=last_keys,
            sinks=sinks,
            scale=cache.head_dim**-0.5,
            spread_rows=self._buckets[-1],
            device=self._device,
            scratch=self._scratch,
        )
        self._attend(attention)

    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, interleaved: bool) -> None:
        self._add(rotary.rotate(self._count, x, angles, out, interleaved=interleaved))

    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, heads: int, cache: CacheView, scale: float, out: Tensor
    ) -> None:
        attention = Attention(
            count=self._count,
            qkv=queries,
            rotary_queries=rotary_queries,
            heads=heads,
            cache=replace(cache, head_dim=queries.shape[1] // heads),
            window=None,
            out=out,
            scale=scale,
            spread_rows=self._buckets[-1],
            device=self._device,
            scratch=self._scratch,
        )
        self._attend(attention)

    def _attend(self, attention: Attention) -> None:
        ops = self._tilings.attend(attention, self._buckets)
        planned = [op.constants for op in ops if op.kernel is plan_kernel], attention.last_keys is None
        self._add(*(op for op in ops if op.kernel is not plan_kernel or planned != self._planned))
        self._planned = planned

    def store_rows(self, x: Tensor, cache: CacheView) -> None:
        self._add(recurrent.store_rows(self._count, x, cache))

    def convolve(
        self, x: Tensor, cache: CacheView, taps: Tensor, bias: Tensor | None, out: Tensor, *, silu: bool = False
    ) -> None:
        self._add(recurrent.convolve(self._count, x, cache, taps, bias, out, silu=silu))

    def delta_gates(self, x: Tensor, rates: Tensor, biases: Tensor, out: Tensor) -> None:
        self._add(recurrent.delta_gates(self._count, x, rates, biases, out))

    def delta_rule(
        self, x: Tensor, cache: CacheView, spec: DeltaSpec, out: Tensor, skips: Tensor | None = None
    ) -> None:
        if self._spans is None:
            plan, self._spans = delta_rule.plan_spans(self._count, cache, self._scratch)
            self._add(plan)
        architecture = self._device.architecture
        self._add(delta_rule.delta_rule(self._spans, x, cache, spec, out, skips=skips, architecture=architecture))

    def route(self, logits: Tensor, rule: Routing) -> Choices:
        count = len(rule.scales)
        rows = len(logits)
        whole = partial(self._scratch, dtype=torch.int32)
        chosen = whole(rows, rule.per_row, name="chosen")
        weights = self._scratch(rows, rule.per_row, name="weights")
        choices = Choices(chosen, weights, whole(count, name="counts"), whole(count, rows, name="pairs"))
        self._add(routing.route(self._count, logits, self._take_parts(logits, added=False), rule, choices))
        return choices

    def choose_all(self, experts: int) -> Choices:
        counts = self._scratch(experts, dtype=torch.int32, name="all counts")
        lists = self._scratch(experts, self._buckets[-1], dtype=torch.int32, name="all pairs")
        unread = counts.expand(self._buckets[-1], experts)  # a product takes only its shape
        choices = Choices(unread, unread, counts, lists)
        self._add(routing.choose_all(self._count, choices))
        return choices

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
        first = stack[0]
        assert isinstance(first, Tiled)
        product = ExpertProduct(x=x, weight=first, out=out, curve=curve, choices=choices, by_slot=by_slot)
        product = replace(product, rounded=self._round_inputs(product))
        self._add(*self._tilings.multiply_experts(product, self._buckets))

    def mix(self, x: Tensor, choices: Choices, out: Tensor, *, add: bool) -> None:
        self._add(routing.mix(self._count, x, choices, out, add=add))

    def own_columns(self, out: Tensor, bounds: tuple[int, ...]) -> Tensor:
        own, most = share_widths(out.shape[1], bounds, self._group.rank)
        return collectives.sent_rows(out, most, self._scratch)[:, :own]

    def all_gather(self, out: Tensor, bounds: tuple[int, ...], *, add: bool = False) -> None:
        sent = collectives.sent_rows(out, share_widths(out.shape[1], bounds, self._group.rank)[1], self._scratch)
        self._assemble(sent, out, bounds, None, add=add)

    def embed_shared(self, table: Matrix, tokens: Tensor, out: Tensor) -> None:
        own = self._scratch(len(tokens), dtype=torch.int32, name="own tokens")
        sent = collectives.sent_rows(out, out.shape[1], self._scratch)
        self._add(collectives.own_tokens(self._count, tokens, self._group.own(table.bounds[-1]), own))
        self.embed(table, own, sent[:, : out.shape[1]])
        self._assemble(sent, out, table.bounds, tokens, add=False)

    def _assemble(
        self, sent: Tensor, out: Tensor, bounds: tuple[int, ...], tokens: Tensor | None, *, add: bool
    ) -> None:
        self._add(
            *collectives.all_gather(
                self._count, self._group, sent, out, bounds, tokens=tokens, add=add, scratch=self._scratch
            )
        )

    def tap(self, x: Tensor, layer: int, taps: TapTensors) -> None:
        self._add(features.tap(x, layer, taps))

    def narrow(self, taps: TapTensors, out: Tensor) -> None:
        self._add(features.narrow(self._count, taps, out))

    def widen(self, words: Tensor, start: Tensor, out: Tensor) -> None:
        self._add(features.widen(self._count, words, start, out))

    def expand(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        self._add(features.expand(self._count, x, columns, out))

    def convolve_blocks(
        self, x: Tensor, bases: Tensor, changes: Tensor, block_size: int, out: Tensor, *, add: bool = False
    ) -> None:
        self._add(blocks.convolve(self._count, x, bases, changes, out, block_size=block_size, add=add))

    def keep_best(self, x: Tensor, count: int) -> None:
        self._add(blocks.keep_best(self._count, x, count))

    def sample(
        self, logits: Tensor, inputs: BatchTensors, token_pages: Tensor, bans: Tensor, trace: Tensor | None
    ) -> None:
        self._add(
            *sample.sample(logits, inputs, token_pages=token_pages, bans=bans, trace=trace, scratch=self._scratch)
        )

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
        self._add(advance.advance(inputs, drafts, doubt, decay, confidences=confidences, carried=carried))

    def _round_inputs(self, operands: Operands) -> Rounded | None:
        if not self._tilings.rounds_inputs(operands):
            return None
        op, rounded = round_inputs(self._count, operands.x, operands.weight, self._scratch, segments=operands.segments)
        self._add(op)
        return rounded

    def _add(self, *ops: Op) -> None:
        self.ops += [*(self._unjoined.join() if self._unjoined else ()), *ops]
        self._unjoined = None

    def _take_parts(self, x: Tensor, *, added: bool) -> Parts | None:
        product = self._unjoined
        if not product or product.out is not x or product.add != added or product.curve or product.weight.gated:
            return None
        self._unjoined = None
        return product.parts
