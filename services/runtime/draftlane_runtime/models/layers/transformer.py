"""The pre-norm transformer that the families fill with their weights, and its forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Generic, Protocol, TypeVar

from torch import Tensor

from draftlane_runtime.backend.interface import CacheView, Matrix, Norm
from draftlane_runtime.models.interface import ModelConfig, Recording, WeightReader
from draftlane_runtime.models.layers.mlp import FeedForward, InTurn
from draftlane_runtime.models.layers.recorder import NumberedTaps, Recorder


class Mixer(Protocol):
    """The part of a layer that reads earlier tokens."""

    @property
    def input(self) -> Matrix: ...

    @property
    def width(self) -> int:
        """The width of this rank's part of the mixer's output."""

    @property
    def bounds(self) -> tuple[int, ...]:
        """The bounds of every rank's part of the mixer's output."""

    def record(self, recorder: Recorder, x: Tensor, cache: CacheView, out: Tensor) -> None: ...


class LayerInputs(Protocol):
    def record(self, recorder: Recorder, tokens: Tensor, embedded: Tensor) -> Sequence[Tensor]:
        """Returns a further input for each layer."""


AnyMixer = TypeVar("AnyMixer", bound=Mixer, covariant=True)


@dataclass(frozen=True, kw_only=True)
class Layer(Generic[AnyMixer]):
    mixer_norm: Norm
    mixer: AnyMixer
    output: Matrix
    mlp: FeedForward
    output_norm: Norm | None = None  # like the next, on a half's result, before it is added to the residual stream
    mlp_output_norm: Norm | None = None
    mixer_scale: float = 1.0  # on the mixer's result

    @property
    def num_blocks(self) -> int:
        return 1 + (len(self.mlp.parts) if isinstance(self.mlp, InTurn) else 0)

    def mixed(self, recorder: Recorder) -> Tensor:
        return recorder.buffer("mixed", max(self.mixer.bounds, default=self.mixer.width), self.output)

    def finish(self, recorder: Recorder, mixed: Tensor, hidden: Tensor, own_input: Tensor | None = None) -> None:
        """Records all of the layer that follows the mixer."""
        out = recorder.buffer("branch", hidden.shape[1]) if self.output_norm else hidden
        if self.mixer_scale != 1:
            recorder.program.scale(mixed, self.mixer_scale)
        recorder.matmul(mixed, self.output, out=out, add=out is hidden)
        if self.output_norm:
            recorder.add_normed(out, self.output_norm, hidden)
        self.mlp.record(recorder, hidden, out, add=out is hidden)
        if self.mlp_output_norm:
            recorder.add_normed(out, self.mlp_output_norm, hidden)


@dataclass(frozen=True, kw_only=True)
class Transformer:
    embedding: Matrix
    embedding_scale: float = 1.0
    positions: Matrix | None = None  # learnt, and added to the embedding
    layer_inputs: LayerInputs | None = None
    layers: tuple[Layer[Mixer], ...]
    final_norm: Norm
    head: Matrix
    logit_cap: float | None = None

    @property
    def num_blocks(self) -> int:
        return sum(layer.num_blocks for layer in self.layers)

    @property
    def first_late_tap(self) -> int:
        return self.num_blocks - self.layers[-1].num_blocks + 1

    def record(self, config: ModelConfig, recording: Recording) -> None:
        program = recording.all_rows
        taps = recording.taps
        last = self.layers[-1]
        recorder = Recorder(
            backend=recording.backend,
            max_rows=recording.max_rows,
            epsilon=config.norm_epsilon,
            program=program,
            positions=recording.positions,
            taps=NumberedTaps(taps.tensors, count()) if taps else None,
            buffers=recording.buffers,
        )
        recorder.embed(self.embedding, recording.tokens, out=(hidden := recorder.buffer("hidden", config.hidden_size)))
        if self.embedding_scale != 1:
            program.scale(hidden, self.embedding_scale)
        if self.positions:
            program.embed(self.positions, recording.positions, out=hidden, add=True)
        inputs = self.layer_inputs.record(recorder, recording.tokens, hidden) if self.layer_inputs else ()
        for index, (layer, cache) in enumerate(zip(self.layers, recording.caches, strict=True)):
            normed = recorder.norm(hidden, layer.mixer_norm, layer.mixer.input)
            recorder.tap(hidden)  # after the norm, which on a GPU also finishes the sums that come before it
            with recorder.own_part(mixed := layer.mixed(recorder), layer.mixer.bounds) as own:
                layer.mixer.record(recorder, normed, cache, out=own)
            if layer is not last:
                layer.finish(recorder, mixed, hidden, inputs[index] if inputs else None)

        # Once the last layer's keys are cached, the other rows have nothing more to give, except to a late tap.
        wanted = recording.wanted
        few = replace(recorder.then(recording.logit_rows), max_rows=len(recording.logits), taps=None)
        few = replace(few, buffers=dict(recorder.buffers))  # those that it adds are too short for all rows
        kept = few.gathered("kept hidden", hidden, wanted)
        kept_mixed = few.gathered("kept mixed", mixed, wanted, last.output)
        last.finish(few, kept_mixed, kept, few.gathered("kept input", inputs[-1], wanted) if inputs else None)
        self._record_logits(few, kept, recording.logits)
        if taps:
            recorder = recorder.then(taps.late_rows)
            last.finish(recorder, mixed, hidden, inputs[-1] if inputs else None)
            final = recorder.buffer("final", config.hidden_size)
            recorder.program.norm(hidden, self.final_norm, config.norm_epsilon, out=final)
            recorder.tap(final)
            few = few.then(taps.late_logit_rows)
            self._record_logits(few, few.gathered("kept hidden", hidden, wanted), recording.logits)

    def _record_logits(self, recorder: Recorder, hidden: Tensor, logits: Tensor) -> None:
        recorder.matmul(recorder.norm(hidden, self.final_norm, self.head), self.head, out=logits)
        if self.logit_cap:
            recorder.program.soft_cap(logits, self.logit_cap)


def read_embedding_and_head(
    reader: WeightReader, config: ModelConfig, name: str, *, tied: bool
) -> tuple[Matrix, Matrix]:
    """Reads the embedding and the output matrix, which take no adapters.

    As in transformers, a stored output matrix is used even if the config says that it is tied, and either may stand for
    both.
    """

    def read(stored_as: str) -> Matrix:
        return replace(reader.linear({stored_as: config.vocabulary_size}, config.hidden_size), source=None)

    if tied:
        reader.tie(f"{name}.weight", "lm_head.weight")
    embedding = read("lm_head" if tied and reader.has("lm_head.weight") and not reader.has(f"{name}.weight") else name)
    return embedding, read("lm_head") if not tied or reader.has("lm_head.weight") else embedding
