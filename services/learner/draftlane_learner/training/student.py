"""A head's weights while they are trained, under the names that its own checkpoint gives them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from draftlane_learner.training.forward import TorchReader, draft_scores, fuse
from draftlane_learner.training.lessons import Lesson, vectors_of
from draftlane_learner.training.widening import read_as_floats
from draftlane_proto.samples import Sample
from draftlane_runtime.loading.stored_head import SharedMatrices, StoredHead, read_token_ids
from draftlane_runtime.loading.target_tables import OUTPUT

# The target's tables, and routed experts with their router. Those are far larger than what little data can teach.
_FROZEN = re.compile(r"(^|\.)(embed_tokens|embeddings|lm_head|experts|gate)\.|^verifier_")
_FUSION = re.compile(r"(fc|input_norm|fc_norm)\.")
_OFFSETS = "d2t"
_MARKOV_SCORES = "markov_head.markov_w2.weight"
_CHAIN_DEPTH = 3  # that a head which drafts one token at a time is trained for
_LEAST_COUNT = 2  # for a token to enter a reduced vocabulary


class Student:
    def __init__(self, stored: StoredHead, device: torch.device, *, tap_scales: Tensor | None = None) -> None:
        """With `tap_scales`, it takes raw taps and trains its fusion. Otherwise it takes features.

        The scales bring each of the taps' dimensions to a size of 1. A few are a thousand times the others, and would
        otherwise decide every step.
        """
        self.stored = stored
        self.device = device
        block = stored.config.block
        self.depth = block.size - block.first_slot if block else _CHAIN_DEPTH
        self.takes_taps = tap_scales is not None
        self._scales = {} if tap_scales is None or stored.fusion.norm else {"fc.weight": tap_scales.to(device)}
        self.parameters: dict[str, Tensor] = {}
        self._frozen: dict[str, Tensor] = {}
        for name, tensor in read_as_floats(stored).items():
            is_frozen = _FROZEN.search(name) or (_FUSION.match(name) and not self.takes_taps)
            if is_frozen or not tensor.is_floating_point():
                self._frozen[name] = tensor.to(device, copy=name in (OUTPUT, _OFFSETS))
            else:
                self.parameters[name] = (tensor.to(device).float() / self._scales.get(name, 1)).requires_grad_()
        self._changing = stored.arranged(dict.fromkeys([*self.parameters, OUTPUT], Tensor)).keys()
        self._shared = SharedMatrices()
        self._is_reduced = stored.config.draft_vocabulary < stored.config.family.config.vocabulary_size

    @property
    def token_ids(self) -> Tensor:
        """The target's id for each of its logits."""
        config = self.stored.config
        ids = read_token_ids(config, lambda: self._frozen[_OFFSETS].cpu())
        return (torch.arange(config.draft_vocabulary) if ids is None else ids).to(self.device)

    def scores(self, lesson: Lesson) -> Tensor:
        """Returns [anchors, drafts, scores]: its logits, and then any confidence."""
        stored = self.stored
        reader = self._reader()
        features = lesson.vectors
        if self.takes_taps:
            features = fuse(features, stored.fusion, stored.read_fusion_matrix(reader))
        return draft_scores(stored.config, stored.read_network(reader), lesson, features)

    @torch.no_grad()
    def with_features(self, sample: Sample) -> Sample:
        """Replaces a sample's raw taps with the features that a target would make for these weights."""
        taps = torch.tensor(vectors_of(sample), device=self.device).view(torch.bfloat16).float()
        features = fuse(taps, self.stored.fusion, self.stored.read_fusion_matrix(self._reader()).bfloat16())
        return replace(sample, features=features.bfloat16().cpu().view(torch.int16).numpy().tobytes())

    @torch.no_grad()
    def version(self, dtype: torch.dtype = torch.bfloat16) -> dict[str, Tensor]:
        """Copies all the tensors that training may change."""
        tensors = {name: self._tensor(name).to("cpu", dtype, copy=True) for name in self.parameters}
        if self._is_reduced:
            tensors |= {name: self._frozen[name].to("cpu", copy=True) for name in (OUTPUT, _OFFSETS)}
        return tensors

    @torch.no_grad()
    def take_version(self, version: Mapping[str, Tensor]) -> None:
        for name, tensor in version.items():
            own = self.parameters[name] if name in self.parameters else self._frozen[name]
            own.copy_(tensor.to(self.device) / self._scales[name] if name in self._scales else tensor)

    def whole(self) -> dict[str, Tensor]:
        """All the tensors for a checkpoint, with a reduced vocabulary in the order of the target's."""
        kept = {name: tensor.cpu() for name, tensor in self._frozen.items() if name not in self.stored.borrowed}
        tensors = kept | self.version()
        if self._is_reduced:
            ids, order = self.token_ids.cpu().sort()
            tensors |= {name: tensors[name][order] for name in (OUTPUT, _MARKOV_SCORES) if name in tensors}
            is_kept = torch.zeros(self.stored.config.family.config.vocabulary_size, dtype=torch.bool)
            tensors |= {_OFFSETS: ids - torch.arange(len(ids)), "t2d": is_kept.index_fill(0, ids, True)}
        return tensors

    @torch.no_grad()
    def adapt_vocabulary(self, counts: Tensor, target_output: Tensor) -> None:
        """Gives the tokens that replies keep using the places of some that they never use, in a reduced vocabulary.

        Those with the highest ids go first, since tokenizers number the common ones low.
        """
        ids = self.token_ids.cpu()
        lacking = counts.index_fill(0, ids, 0)
        unused = (counts[ids] == 0).nonzero()[:, 0]
        count = min(len(unused), int((lacking >= _LEAST_COUNT).sum()))
        if not count:
            return
        entering = lacking.topk(count).indices
        places = unused[ids[unused].topk(count).indices]
        offsets = self._frozen[_OFFSETS]
        offsets[places] = (entering - places).to(offsets)
        self._frozen[OUTPUT][places] = target_output[entering].to(self._frozen[OUTPUT])
        if _MARKOV_SCORES in self.parameters:
            self.parameters[_MARKOV_SCORES][places] = 0

    def _tensor(self, name: str) -> Tensor:
        if name in self._frozen:
            return self._frozen[name]
        return self.parameters[name] * self._scales[name] if name in self._scales else self.parameters[name]

    def _reader(self) -> TorchReader:
        tensors = self.stored.arranged({name: partial(self._tensor, name) for name in self._frozen | self.parameters})
        return TorchReader(tensors, self.device, shared=self._shared, changed=self._changing)
