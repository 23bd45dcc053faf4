"""DFlash, and DSpark, which adds a Markov head and confidences. One pass over a block of masks makes all the drafts."""

from dataclasses import dataclass

from draftlane_runtime.backend.interface import Matrix, Norm
from draftlane_runtime.heads.formats import Block
from draftlane_runtime.heads.interface import HeadRecording
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.layers.attention import Attention
from draftlane_runtime.models.layers.recorder import Recorder
from draftlane_runtime.models.layers.transformer import Layer


@dataclass(frozen=True, kw_only=True)
class BlockHead:
    config: ModelConfig
    block: Block
    embedding: Matrix
    feature_norm: Norm
    layers: tuple[Layer[Attention], ...]
    final_norm: Norm
    # A confidence is linear in what these two take, so it is one more output of each.
    output: Matrix
    markov: tuple[Matrix, Matrix] | None

    def record(self, recording: HeadRecording) -> None:
        backend = recording.backend
        rows = recording.max_rows
        config = self.config
        context = recording.context
        block = recording.block
        hidden = backend.activations(rows, config.hidden_size)
        recorder = Recorder(
            backend=backend,
            max_rows=rows,
            epsilon=config.norm_epsilon,
            program=context.program,
            positions=context.positions,
        )
        normed = recorder.norm(recording.features, self.feature_norm, self.layers[0].mixer.input)
        for layer, cache in zip(self.layers, context.caches, strict=True):
            layer.mixer.store_keys(recorder, normed, cache)

        recorder = recorder.then(program := block.program, block.positions)
        program.embed(self.embedding, block.tokens, out=hidden)
        for index, (layer, cache) in enumerate(zip(self.layers, block.caches, strict=True)):
            qkv = layer.mixer.store_keys(recorder, recorder.norm(hidden, layer.mixer_norm, layer.mixer.input), cache)
            last_keys = None if self.block.is_causal[index] else recording.last_keys
            attended = layer.mixed(recorder)
            program.attention(qkv, config.heads, cache, self.block.windows[index], attended, last_keys)
            layer.finish(recorder, attended, hidden)

        recorder = recorder.then(program := recording.slots)
        slot_scores = backend.activations(*recording.scores.shape)
        kept = recorder.gathered("kept", hidden, recording.slot_rows)
        program.matmul(recorder.norm(kept, self.final_norm, self.output), self.output, out=slot_scores)

        program = recording.step.program
        program.gather(slot_scores, recording.step_slots, out=recording.scores)
        if self.markov:
            table, bias = self.markov
            latent = backend.activations(rows, self.block.markov_rank, feeding=bias)
            program.embed(table, recording.step.tokens, out=latent)
            program.matmul(latent, bias, out=recording.scores, add=True)
