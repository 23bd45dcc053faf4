"""DFlash, and DSpark, which adds a Markov head and confidences. One pass over a block of masks makes all the drafts."""

from dataclasses import dataclass

from draftlane_runtime.backend.interface import Matrix, Norm
from draftlane_runtime.heads.formats import Block
from draftlane_runtime.heads.interface import HeadRecording
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.layers import Layer, LayerRecorder


@dataclass(frozen=True, kw_only=True)
class BlockHead:
    config: ModelConfig
    block: Block
    embedding: Matrix
    feature_norm: Norm
    layers: tuple[Layer, ...]
    final_norm: Norm
    # A confidence is linear in what these two take, so it is one more output of each.
    output: Matrix
    markov: tuple[Matrix, Matrix] | None

    def record(self, recording: HeadRecording) -> None:
        backend, rows, config = recording.backend, recording.max_rows, self.config
        parts = LayerRecorder(config, backend, rows, self.layers[0])
        hidden, kept = (backend.activations(rows, config.hidden_size) for _ in range(2))

        context = recording.context
        rotations = parts.rotations(program := context.program, context.positions)
        normed = parts.norm(program, recording.features, self.feature_norm)
        for layer, rotation, cache in zip(self.layers, rotations, context.caches, strict=True):
            parts.store_keys(program, layer, normed, rotation, cache)

        block = recording.block
        rotations = parts.rotations(program := block.program, block.positions)
        program.embed(self.embedding, block.tokens, out=hidden)
        for index, (layer, cache) in enumerate(zip(self.layers, block.caches, strict=True)):
            parts.store_keys(program, layer, parts.norm(program, hidden, layer.attention_norm), rotations[index], cache)
            last_keys = None if self.block.is_causal[index] else recording.last_keys
            program.attention(parts.qkv, config.heads, cache, self.block.windows[index], parts.attended, last_keys)
            parts.after_attention(program, layer, parts.attended, hidden)

        program, slot_scores = recording.slots, backend.activations(*recording.scores.shape)
        program.gather(hidden, recording.slot_rows, out=kept)
        program.matmul(parts.norm(program, kept, self.final_norm), self.output, out=slot_scores)

        program = recording.step.program
        program.gather(slot_scores, recording.step_slots, out=recording.scores)
        if self.markov:
            table, bias = self.markov
            latent = backend.activations(rows, self.block.markov_rank, feeding=bias)
            program.embed(table, recording.step.tokens, out=latent)
            program.matmul(latent, bias, out=recording.scores, add=True)
