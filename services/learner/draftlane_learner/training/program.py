"""The operations that heads record, in plain torch. So a head is trained by the very code that serves it.

Each is described in the runtime's `Program`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm, silu

from draftlane_learner.training.buffers import Buffers
from draftlane_learner.training.keys import KeysView
from draftlane_runtime.backend.interface import (
    Activation,
    Choices,
    Curve,
    HeadNorms,
    Matrix,
    Norm,
    QueryScales,
    Routing,
)
from draftlane_runtime.errors import ModelError

Arguments = ParamSpec("Arguments")

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.SIGMOID: torch.sigmoid,
    Activation.SILU: silu,
}


@dataclass(frozen=True)
class JoinedMatrix(Matrix):
    """Its parts are multiplied apart, so that a large frozen one gets no gradient for the sake of a small one."""

    further: Sequence[Tensor] = ()


class _Angles(NamedTuple):
    positions: Tensor
    cosines: Tensor  # [rows, 1, pairs]
    sines: Tensor


def _recorded(
    operation: Callable[Concatenate["TorchProgram", Arguments], None],
) -> Callable[Concatenate["TorchProgram", Arguments], None]:
    def record(program: "TorchProgram", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        program.operations.append(partial(operation, program, *arguments, **options))

    return record


class TorchProgram:
    def __init__(self, buffers: Buffers) -> None:
        self.operations: list[Callable[[], None]] = []
        self._buffers = buffers

    def run(self) -> None:
        for operation in self.operations:
            operation()

    @_recorded
    def embed(self, table: Matrix, tokens: Tensor, out: Tensor) -> None:
        self._buffers[out] = torch.embedding(table.data, self._buffers[tokens]).float()

    @_recorded
    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        self._buffers[out] = self._buffers[x][self._buffers[indices]]

    @_recorded
    def matmul(self, x: Tensor, weight: Matrix, out: Tensor, *, add: bool = False, curve: Curve = Curve.PLAIN) -> None:
        self._buffers.write(out, _product(self._buffers[x], weight, curve), add=add)

    @_recorded
    def scale(self, x: Tensor, factor: float) -> None:
        self._buffers[x] = self._buffers[x] * factor

    @_recorded
    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._buffers[x] = cap * torch.tanh(self._buffers[x] / cap)

    @_recorded
    def gate(self, x: Tensor, gates: Tensor, activation: Activation, out: Tensor) -> None:
        self._buffers[out] = self._buffers[x] * _ACTIVATIONS[activation](self._buffers[gates])

    @_recorded
    def norm(self, x: Tensor, norm: Norm, epsilon: float, out: Tensor, *, add: bool = False) -> None:
        parts = self._buffers[x].unflatten(1, (-1, norm.weight.shape[-1]))
        self._buffers.write(out, _normed(parts, norm, epsilon).flatten(1), add=add)

    def keep_best(self, x: Tensor, count: int) -> None:
        """Does nothing, or a token that is not yet among the best could never be taught."""

    @_recorded
    def convolve_blocks(
        self, x: Tensor, bases: Tensor, changes: Tensor, block_size: int, out: Tensor, *, add: bool = False
    ) -> None:
        num_taps, width = bases.shape
        blocks = self._buffers[x].unflatten(0, (-1, block_size))
        by_tap = self._buffers[changes].unflatten(1, (num_taps, -1))
        taps = bases + by_tap.repeat_interleave(width // by_tap.shape[2], 2)
        earlier = [pad(blocks, (0, 0, back, 0))[:, :block_size].flatten(0, 1) for back in range(num_taps)]
        self._buffers.write(out, (taps * torch.stack(earlier, 1)).sum(1), add=add)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._buffers.new()

        def compute() -> None:
            own = self._buffers[positions]
            turns = own[:, None, None] * frequencies
            self._buffers[out] = _Angles(own, scale * turns.cos(), scale * turns.sin())

        self.operations.append(compute)
        return out

    @_recorded
    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, interleaved: bool) -> None:
        """Leaves each part in halves. Queries and keys both come through here, so their products are the same."""
        own: _Angles = self._buffers[angles]
        parts = self._buffers[x].unflatten(1, (-1, 2 * own.sines.shape[2]))
        if interleaved:
            parts = torch.cat([parts[..., ::2], parts[..., 1::2]], 2)
        self._buffers[out] = _rotated(parts, own).flatten(1)

    @_recorded
    def rotate_store(
        self,
        qkv: Tensor,
        angles: Tensor,
        heads: int,
        cache: KeysView,
        query_scales: QueryScales | None = None,
        *,
        norms: HeadNorms | None = None,
        stores: bool = True,
    ) -> None:
        own: _Angles = self._buffers[angles]
        by_head = self._buffers[qkv].unflatten(1, (-1, cache.keys.head_dim))
        queries, keys, values = by_head[:, : heads + 2 * cache.keys.kv_heads].split(
            [heads, *[cache.keys.kv_heads] * 2], 1
        )
        if norms and norms.key:
            keys = _normed(keys, norms.key, norms.epsilon)
        cache.keys.store(_rotated(keys, own), values, is_context=cache.is_context)
        if cache.is_context:
            return
        queries = _rotated(_normed(queries, norms.query, norms.epsilon) if norms else queries, own)
        if query_scales:
            queries = queries * query_scales.values[own.positions // query_scales.period, None, None]
        cache.keys.queries = queries

    @_recorded
    def attention(
        self,
        qkv: Tensor,
        heads: int,
        cache: KeysView,
        window: int | None,
        out: Tensor,
        last_keys: Tensor | None = None,
        *,
        sinks: None = None,
    ) -> None:
        keys = cache.keys
        assert keys.queries is not None
        self._buffers[out] = keys.attend(
            keys.queries, keys.head_dim**-0.5, window, sees_whole_block=last_keys is not None
        )

    @_recorded
    def store_rows(self, x: Tensor, cache: KeysView) -> None:
        rows = self._buffers[x][:, None]
        cache.keys.store(rows, rows[..., : cache.keys.head_dim], is_context=cache.is_context)

    @_recorded
    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, heads: int, cache: KeysView, scale: float, out: Tensor
    ) -> None:
        whole = torch.cat([self._buffers[each].unflatten(1, (heads, -1)) for each in (queries, rotary_queries)], 2)
        self._buffers[out] = cache.keys.attend(whole, scale, None, sees_whole_block=False)

    def route(self, logits: Tensor, rule: Routing) -> Choices:
        choices = Choices(*(self._buffers.new() for _ in Choices._fields))

        def compute() -> None:
            self._buffers[choices.experts], self._buffers[choices.weights] = _routed(
                self._buffers[logits].float(), rule
            )

        self.operations.append(compute)
        return choices

    def choose_all(self, experts: int) -> Choices:
        return Choices(*[self._buffers.new(value=torch.arange(experts)[None])] * len(Choices._fields))

    @_recorded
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
        rows = self._buffers[x]
        experts = self._buffers[choices.experts].to(rows.device).expand(len(rows), -1)
        per_row = experts.shape[1]
        inputs = rows.reshape(len(rows) * per_row, -1) if by_slot else rows.repeat_interleave(per_row, 0)
        order = experts.flatten().argsort()
        groups = inputs[order].split(experts.flatten().bincount(minlength=len(stack)).tolist())
        products = [_product(group, matrix, curve) for group, matrix in zip(groups, stack, strict=True) if len(group)]
        self._buffers[out] = torch.cat(products)[order.argsort()].reshape(len(rows), -1)

    @_recorded
    def mix(self, x: Tensor, choices: Choices, out: Tensor, *, add: bool) -> None:
        weights = self._buffers[choices.weights]
        results = self._buffers[x].unflatten(1, (weights.shape[1], -1))
        self._buffers.write(out, (results * weights[..., None]).sum(1), add=add)


def _product(x: Tensor, matrix: Matrix, curve: Curve) -> Tensor:
    weights = [matrix.data, *(matrix.further if isinstance(matrix, JoinedMatrix) else ())]
    first, *others = (linear(x.float(), _for_products(weight)) for weight in weights)
    products = torch.cat([first, *others], 1) if others else first
    if matrix.bias is not None:
        products = products + matrix.bias
    if curve is Curve.SQUARED_RELU:
        return products.relu().square()
    if curve is not Curve.PLAIN:
        raise ModelError(f"a head whose MLP has the curve {curve.name} cannot be trained")
    if not matrix.gated:
        return products
    gate, up = products.chunk(2, 1)
    return silu(gate) * up


def _for_products(weight: Tensor) -> Tensor:
    return weight if torch.is_autocast_enabled(weight.device.type) else weight.float()


def _normed(parts: Tensor, norm: Norm, epsilon: float) -> Tensor:
    return rms_norm(parts.float(), [parts.shape[-1]], eps=epsilon) * norm.weight


def _rotated(heads: Tensor, angles: _Angles) -> Tensor:
    _, cosines, sines = angles
    pairs = sines.shape[2]
    first, second, rest = torch.split(heads, [pairs, pairs, heads.shape[2] - 2 * pairs], 2)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], 2)


def _routed(logits: Tensor, rule: Routing) -> tuple[Tensor, Tensor]:
    """Returns each row's experts, and their weights."""
    shares = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
    ranks = shares.detach() if rule.biases is None else shares.detach() + rule.biases
    if rule.groups > 1:
        groups = torch.unflatten(ranks, 1, (rule.groups, -1))
        kept = groups.topk(2 if rule.sigmoid else 1).values.sum(2).topk(rule.kept_groups).indices
        is_dropped = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
        ranks = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    experts = ranks.topk(rule.per_row).indices
    weights = shares.gather(1, experts)
    if rule.normalise:
        weights = weights / (weights.sum(1, keepdim=True) + rule.epsilon)
    return experts, weights * rule.scales[experts]
