"""EAGLE-3: one causal layer, whose row pairs a feature with the next token. Its output is the next draft's feature."""

from dataclasses import dataclass

from torch import Tensor

from draftlane_runtime.backend.interface import Matrix, Norm
from draftlane_runtime.heads.interface import HeadRecording, Rows
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.layers import Layer, LayerRecorder


@dataclass(frozen=True, kw_only=True)
class EagleHead:
    config: ModelConfig
    embedding: Matrix
    feature_norm: Norm
    layer: Layer
    final_norm: Norm
    output: Matrix
    norm_before_residual: bool
    norm_output: bool

    def record(self, recording: HeadRecording) -> None:
        backend, config, layer, features = recording.backend, self.config, self.layer, recording.features
        width, epsilon = config.hidden_size, config.norm_epsilon
        parts = LayerRecorder(config, backend, recording.max_rows, layer)
        hidden, embedded = (backend.activations(recording.max_rows, width) for _ in range(2))
        pair = backend.activations(recording.max_rows, 2 * width, feeding=layer.qkv)

        def store_keys(rows: Rows, feature: Tensor) -> None:
            program = rows.program
            program.embed(self.embedding, rows.tokens, out=embedded)
            program.norm(embedded, layer.attention_norm, epsilon, out=pair[:, :width])
            program.norm(feature, self.feature_norm, epsilon, out=pair[:, width:])
            parts.store_keys(program, layer, pair, parts.rotations(program, rows.positions)[0], rows.caches[0])

        # With one layer, a row's keys depend on no other row, and no later row reads its output.
        store_keys(recording.context, features)

        program, (cache,) = recording.step.program, recording.step.caches
        program.gather(features, recording.sources, out=hidden)
        store_keys(recording.step, hidden)
        program.attention(parts.qkv, config.heads, cache, config.cache_specs[0].window, out=parts.attended)
        if self.norm_before_residual:
            program.norm(hidden, self.feature_norm, epsilon, out=hidden)
        parts.after_attention(program, layer, parts.attended, hidden)
        program.matmul(parts.norm(program, hidden, self.final_norm), self.output, out=recording.scores)
        if self.norm_output:
            program.norm(hidden, self.final_norm, epsilon, out=features)
        else:
            program.gather(hidden, recording.step_rows, out=features)
