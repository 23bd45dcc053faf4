"""The pre-norm transformer that the families fill with their weights, and its forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from draftlane_runtime.backend.interface import Backend, CacheView, Matrix, Norm, Program, QueryScales
from draftlane_runtime.models.interface import ModelConfig, Recording, WeightReader


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None = None
    output: Matrix
    output_norm: Norm | None = None  # like down_norm, on the product before it is added to the residual stream
    mlp_norm: Norm
    gate_up: Matrix  # if it is not gated, it is the up projection alone
    gelu: bool = False  # in place of SiLU
    down: Matrix
    down_norm: Norm | None = None


class Rotation(NamedTuple):
    angles: Tensor
    query_scales: QueryScales | None


class LayerRecorder:
    """The parts of a layer, and the buffers that all layers share."""

    def __init__(self, config: ModelConfig, backend: Backend, rows: int, first: Layer) -> None:
        self._config, self._backend, spec = config, backend, config.cache_specs[0]
        self._sizes = [config.heads * spec.head_dim, *[spec.kv_heads * spec.head_dim] * 2]
        self._gated = backend.activations(rows, config.mlp_size, feeding=first.down)
        self._branch = backend.activations(rows, config.hidden_size) if first.output_norm else None
        self.qkv = backend.activations(rows, sum(self._sizes))
        self.attended = backend.activations(rows, self._sizes[0], feeding=first.output)
        self.normed = backend.activations(rows, config.hidden_size, feeding=first.qkv)

    def rotations(self, program: Program, positions: Tensor) -> list[Rotation]:
        """By layer. Those with one rope share it."""
        by_rope = {
            rope: Rotation(
                program.angles(positions, self._vector(rope.frequencies), rope.scale),
                QueryScales(self._vector(rope.query_scales), rope.period) if rope.query_scales else None,
            )
            for rope in dict.fromkeys(self._config.ropes)
        }
        return [by_rope[rope] for rope in self._config.ropes]

    def norm(self, program: Program, x: Tensor, norm: Norm) -> Tensor:
        program.norm(x, norm, self._config.norm_epsilon, out=self.normed)
        return self.normed

    def store_keys(self, program: Program, layer: Layer, x: Tensor, rotation: Rotation, cache: CacheView) -> None:
        """And values. The queries are left in `qkv`."""
        program.matmul(x, layer.qkv, out=self.qkv)
        for heads, norm in zip(torch.split(self.qkv, self._sizes, 1), layer.qk_norms or (), strict=False):
            program.norm(heads, norm, self._config.norm_epsilon, out=heads)
        program.rotate_store(self.qkv, rotation.angles, self._config.heads, cache, rotation.query_scales)

    def after_attention(self, program: Program, layer: Layer, attended: Tensor, hidden: Tensor) -> None:
        self._add_product(program, attended, layer.output, layer.output_norm, hidden)
        normed = self.norm(program, hidden, layer.mlp_norm)
        program.matmul(normed, layer.gate_up, out=self._gated, gelu=layer.gelu)
        self._add_product(program, self._gated, layer.down, layer.down_norm, hidden)

    def _add_product(self, program: Program, x: Tensor, weight: Matrix, norm: Norm | None, hidden: Tensor) -> None:
        if norm and self._branch is not None:
            program.matmul(x, weight, out=self._branch)
            program.norm(self._branch, norm, self._config.norm_epsilon, out=hidden, add=True)
        else:
            program.matmul(x, weight, out=hidden, add=True)

    def _vector(self, values: tuple[float, ...]) -> Tensor:
        return self._backend.vector(torch.tensor(values, dtype=torch.float32))


@dataclass(frozen=True, kw_only=True)
class Transformer:
    embedding: Matrix
    embedding_scale: float = 1.0
    positions: Matrix | None = None  # learnt, and added to the embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix

    def record(self, config: ModelConfig, recording: Recording) -> None:
        backend, program, rows, first = recording.backend, recording.all_rows, recording.max_rows, self.layers[0]
        parts = LayerRecorder(config, backend, rows, first)
        hidden, kept_hidden = (backend.activations(rows, config.hidden_size) for _ in range(2))
        kept_attended = backend.activations(rows, parts.attended.shape[1], feeding=first.output)

        program.embed(self.embedding, recording.tokens, out=hidden)
        if self.embedding_scale != 1:
            program.scale(hidden, self.embedding_scale)
        if self.positions:
            program.embed(self.positions, recording.positions, out=hidden, add=True)
        rotations = parts.rotations(program, recording.positions)
        for index, (layer, cache) in enumerate(zip(self.layers, recording.caches, strict=True)):
            normed = parts.norm(program, hidden, layer.attention_norm)
            if recording.taps:  # after the norm, which on a GPU also finishes the sums that come before it
                program.tap(hidden, index, recording.taps)
            parts.store_keys(program, layer, normed, rotations[index], cache)
            program.attention(parts.qkv, config.heads, cache, config.cache_specs[index].window, out=parts.attended)
            if layer is not self.layers[-1]:
                parts.after_attention(program, layer, parts.attended, hidden)

        # Once the last layer's keys are cached, the other rows have nothing more to give.
        program = recording.logit_rows
        program.gather(hidden, recording.wanted, out=kept_hidden)
        program.gather(parts.attended, recording.wanted, out=kept_attended)
        parts.after_attention(program, self.layers[-1], kept_attended, kept_hidden)
        program.matmul(parts.norm(program, kept_hidden, self.final_norm), self.head, out=recording.logits)


def read_embedding_and_head(
    reader: WeightReader, config: ModelConfig, name: str, *, tied: bool
) -> tuple[Matrix, Matrix]:
    """As in transformers, a stored head overrules the config's word that it is tied, and either may stand for both."""

    def read(stored_as: str) -> Matrix:
        return reader.linear({stored_as: config.vocabulary_size}, config.hidden_size)

    embedding = read("lm_head" if tied and reader.has("lm_head.weight") and not reader.has(f"{name}.weight") else name)
    return embedding, read("lm_head") if not tied or reader.has("lm_head.weight") else embedding
