"""EAGLE-3: one causal layer, whose row pairs a feature with the next token. Its output is the next draft's feature."""

from dataclasses import dataclass

from torch import Tensor

from draftlane_runtime.backend.interface import Matrix, Norm
from draftlane_runtime.heads.interface import HeadRecording, Rows
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.layers.attention import Attention
from draftlane_runtime.models.layers.recorder import Recorder
from draftlane_runtime.models.layers.transformer import Layer


@dataclass(frozen=True, kw_only=True)
class EagleHead:
    config: ModelConfig
    embedding: Matrix
    feature_norm: Norm
    layer: Layer[Attention]
    final_norm: Norm
    output: Matrix
    norm_before_residual: bool
    norm_output: bool

    def record(self, recording: HeadRecording) -> None:
        backend = recording.backend
        config = self.config
        layer = self.layer
        features = recording.features
        width = config.hidden_size
        epsilon = config.norm_epsilon
        recorder = Recorder(
            backend=backend, max_rows=recording.max_rows, epsilon=epsilon, program=recording.step.program
        )
        hidden, embedded = (backend.activations(recording.max_rows, width) for _ in range(2))
        pair = backend.activations(recording.max_rows, 2 * width, feeding=layer.mixer.input)

        def store_keys(rows: Rows, feature: Tensor) -> Tensor:
            program = rows.program
            program.embed(self.embedding, rows.tokens, out=embedded)
            program.norm(embedded, layer.mixer_norm, epsilon, out=pair[:, :width])
            program.norm(feature, self.feature_norm, epsilon, out=pair[:, width:])
            return layer.mixer.store_keys(recorder.then(program, rows.positions), pair, rows.caches[0])

        # With one layer, a row's keys depend on no other row, and no later row reads its output.
        store_keys(recording.context, features)

        program = recording.step.program
        (cache,) = recording.step.caches
        program.gather(features, recording.sources, out=hidden)
        qkv = store_keys(recording.step, hidden)
        attended = layer.mixed(recorder)
        program.attention(qkv, config.heads, cache, config.cache_specs[0].window, out=attended)
        if self.norm_before_residual:
            program.norm(hidden, self.feature_norm, epsilon, out=hidden)
        layer.finish(recorder, attended, hidden)
        program.matmul(recorder.norm(hidden, self.final_norm, self.output), self.output, out=recording.scores)
        if self.norm_output:
            program.norm(hidden, self.final_norm, epsilon, out=features)
        else:
            program.gather(hidden, recording.step_rows, out=features)
