"""The pre-norm transformer that the families fill with their weights, and its forward pass."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftlane_runtime.backend.interface import Matrix, Norm, Program
from draftlane_runtime.models.interface import ModelConfig, Recording, WeightReader


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None = None
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix  # if it is not gated, it is the up projection alone, and GELU follows
    down: Matrix


@dataclass(frozen=True, kw_only=True)
class Transformer:
    embedding: Matrix
    positions: Matrix | None = None  # learnt, and added to the embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix

    def record(self, config: ModelConfig, recording: Recording) -> None:
        backend, program, rows, first = recording.backend, recording.all_rows, recording.max_rows, self.layers[0]
        spec, epsilon = config.cache_specs[0], config.norm_epsilon
        query_size, kv_size = config.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        hidden, kept_hidden = (backend.activations(rows, config.hidden_size) for _ in range(2))
        attended, kept_attended = (backend.activations(rows, query_size, first.output) for _ in range(2))
        qkv = backend.activations(rows, query_size + 2 * kv_size)
        normed = backend.activations(rows, config.hidden_size, feeding=first.qkv)
        gated = backend.activations(rows, config.mlp_size, feeding=first.down)

        def after_attention(program: Program, layer: Layer, attended: Tensor, hidden: Tensor) -> None:
            program.matmul(attended, layer.output, out=hidden, add=True)
            program.norm(hidden, layer.mlp_norm, epsilon, out=normed)
            program.matmul(normed, layer.gate_up, out=gated, gelu=not layer.gate_up.gated)
            program.matmul(gated, layer.down, out=hidden, add=True)

        program.embed(self.embedding, recording.tokens, out=hidden)
        if self.positions:
            program.embed(self.positions, recording.positions, out=hidden, add=True)
        frequencies = backend.vector(torch.tensor(config.rope.frequencies, dtype=torch.float32))
        angles = program.angles(recording.positions, frequencies, config.rope.scale)
        for layer, cache, spec in zip(self.layers, recording.caches, config.cache_specs, strict=True):
            program.norm(hidden, layer.attention_norm, epsilon, out=normed)
            program.matmul(normed, layer.qkv, out=qkv)
            parts = torch.split(qkv, [query_size, kv_size, kv_size], 1)
            for heads, norm in zip(parts, layer.qk_norms or (), strict=False):
                program.norm(heads, norm, epsilon, out=heads)
            program.rotate_store(qkv, angles, config.heads, cache)
            program.attention(qkv, config.heads, cache, spec.window, out=attended)
            if layer is not self.layers[-1]:
                after_attention(program, layer, attended, hidden)

        # Once the last layer's keys are cached, the other rows have nothing more to give.
        program = recording.logit_rows
        program.gather(hidden, recording.wanted, out=kept_hidden)
        program.gather(attended, recording.wanted, out=kept_attended)
        after_attention(program, self.layers[-1], kept_attended, kept_hidden)
        program.norm(kept_hidden, self.final_norm, epsilon, out=normed)
        program.matmul(normed, self.head, out=recording.logits)


def read_embedding_and_head(
    reader: WeightReader, config: ModelConfig, name: str, *, tied: bool
) -> tuple[Matrix, Matrix]:
    """As in transformers, a stored head overrules the config's word that it is tied, and either may stand for both."""

    def read(stored_as: str) -> Matrix:
        return reader.linear({stored_as: config.vocabulary_size}, config.hidden_size)

    embedding = read("lm_head" if tied and reader.has("lm_head.weight") and not reader.has(f"{name}.weight") else name)
    return embedding, read("lm_head") if not tied or reader.has("lm_head.weight") else embedding
