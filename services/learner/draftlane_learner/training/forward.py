"""Runs a head's own network on a lesson, with the reply's true tokens in place of its drafts."""

from collections.abc import Collection, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm

from draftlane_learner.training.buffers import Buffers
from draftlane_learner.training.keys import KeysView, LayerKeys
from draftlane_learner.training.lessons import Lesson
from draftlane_learner.training.program import JoinedMatrix, TorchProgram
from draftlane_proto.fusion import Fusion, TapNorm
from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import Backend, CacheView, Matrix, Program
from draftlane_runtime.cache.spec import AttentionSpec, CacheSpec, LatentSpec
from draftlane_runtime.heads.formats import HeadConfig
from draftlane_runtime.heads.interface import HeadNetwork, HeadRecording, Rows
from draftlane_runtime.loading.digests import Digests
from draftlane_runtime.loading.quantization.format import Format
from draftlane_runtime.loading.reader import Tensors
from draftlane_runtime.loading.stored_head import HeadReader, SharedMatrices

_ALL = slice(None)  # as indices, it gathers every row with no copy


class _TorchBackend:
    """As much of a Backend as reading and recording a head need."""

    kind = "cpu"  # so that no recipe rounds a layer's inputs
    group = Group()

    def __init__(self, device: torch.device) -> None:
        self.buffers = Buffers()
        self._device = device

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False) -> Matrix:
        return Matrix(weight, torch.float32, bias, gated)

    def stack(self, matrices: Sequence[Matrix]) -> Sequence[Matrix]:
        return matrices

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self._device, copy=True)

    def activations(self, rows: int, width: int, feeding: Matrix | None = None) -> Tensor:
        return self.buffers.new(width)


class _NoDigests(Digests):
    def add(self, name: str, tensor: Tensor) -> None:
        """Weights that change at every step need no names."""


class TorchReader(HeadReader):
    """Builds a network whose matrices are torch's own functions of the tensors, so that gradients reach those."""

    def __init__(
        self,
        tensors: Tensors,
        device: torch.device,
        *,
        shared: SharedMatrices,
        changed: Collection[str] = (),
        format_: Format | None = None,
    ) -> None:
        backend = cast(Backend, _TorchBackend(device))
        super().__init__(tensors, backend, quantize=None, shared=shared, changed=changed, format_=format_)
        self.digests = _NoDigests()

    def pack_joined(self, weights: Sequence[Tensor], bias: Tensor | None = None) -> Matrix:
        return JoinedMatrix(weights[0], torch.float32, bias, further=weights[1:])


def fuse(taps: Tensor, fusion: Fusion, matrix: Tensor) -> Tensor:
    """Makes features from raw taps, as a target does."""
    if fusion.norm != TapNorm.NONE:
        width = fusion.hidden_size if fusion.norm == TapNorm.EACH else taps.shape[1]
        taps = rms_norm(taps.view(-1, width), [width], eps=fusion.epsilon).view(taps.shape)
    return linear(taps, matrix.to(taps))


def draft_scores(head: HeadConfig, network: HeadNetwork, lesson: Lesson, features: Tensor) -> Tensor:
    """Returns [anchors, drafts, scores]: the logits over the draft vocabulary, and then any confidence."""
    backend = _TorchBackend(features.device)
    buffers = backend.buffers
    block = head.block
    # As in the runner, a row of context that has its following token is rotated by that token's position.
    context_positions = lesson.context_positions + (not block)
    layers = [_keys_for(spec, lesson, context_positions) for spec in head.family.config.cache_specs]
    context, in_block, slots, step = (TorchProgram(buffers) for _ in range(4))

    def rows(program: TorchProgram) -> Rows:
        caches = [cast(CacheView, KeysView(layer, is_context=program is context)) for layer in layers]
        return Rows(program=cast(Program, program), tokens=buffers.new(), positions=buffers.new(), caches=caches)

    every_row = buffers.new(value=_ALL)
    recording = HeadRecording(
        backend=cast(Backend, backend),
        max_rows=1,
        features=buffers.new(features.shape[1], features),
        context=rows(context),
        block=rows(in_block),
        last_keys=buffers.new(),
        slots=cast(Program, slots),
        slot_rows=buffers.new(value=_ALL),
        step=rows(step),
        step_rows=every_row,
        sources=every_row,
        step_slots=every_row,
        scores=buffers.new(head.draft_vocabulary + bool(block and block.has_confidence)),
    )
    network.record(recording)
    buffers[recording.context.tokens] = lesson.following_tokens
    buffers[recording.context.positions] = context_positions
    context.run()

    tokens = lesson.previous_tokens
    if not block:
        buffers[recording.features] = features[lesson.latest_rows]
        scores = []
        for index, column in enumerate(tokens.unbind(1)):
            buffers[recording.step.tokens] = column
            buffers[recording.step.positions] = lesson.anchors + index
            step.run()
            scores.append(buffers[recording.scores])
        return torch.stack(scores, 1)

    offsets = torch.arange(block.size, device=tokens.device)
    buffers[recording.block.tokens] = pad(tokens[:, :1], (0, block.size - 1), value=block.mask_token).flatten()
    buffers[recording.block.positions] = (lesson.anchors[:, None] + offsets).flatten()
    if block.first_slot:
        buffers[recording.slot_rows] = (offsets >= block.first_slot).repeat(len(tokens))
    buffers[recording.step.tokens] = tokens.flatten()  # with the true tokens, no step has to wait for another
    for program in (in_block, slots, step):
        program.run()
    return cast(Tensor, buffers[recording.scores].unflatten(0, tokens.shape))


def _keys_for(spec: CacheSpec, lesson: Lesson, context_positions: Tensor) -> LayerKeys:
    if isinstance(spec, LatentSpec):
        return LayerKeys(lesson, context_positions, kv_heads=1, head_dim=spec.latent_dim)
    assert isinstance(spec, AttentionSpec)
    return LayerKeys(lesson, context_positions, kv_heads=spec.kv_heads, head_dim=spec.head_dim)
