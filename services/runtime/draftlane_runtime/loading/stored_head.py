"""A head or an MTP layer as its files have it, before any device does. A drafter and a trainer both start from this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftlane_proto.fusion import Fusion
from draftlane_runtime.backend.interface import Backend, Matrix
from draftlane_runtime.errors import ModelError
from draftlane_runtime.heads.formats import HeadConfig
from draftlane_runtime.heads.interface import HeadNetwork
from draftlane_runtime.loading.checkpoint import Checkpoint
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.quantization.format import Format
from draftlane_runtime.loading.reader import CheckpointReader, Tensors
from draftlane_runtime.loading.tokenizer import Vocabulary
from draftlane_runtime.models.interface import StoredExperts


@dataclass
class SharedMatrices:
    """What a head's first reading has packed. Its versions use those that they leave as they are."""

    linear: dict[tuple[str, ...], Matrix] = field(default_factory=dict)  # by the names of their layers
    experts: dict[str, tuple[Sequence[Matrix], Sequence[Matrix]]] = field(default_factory=dict)


class HeadReader(CheckpointReader):
    def __init__(
        self,
        tensors: Tensors,
        backend: Backend,
        *,
        quantize: str | None,
        shared: SharedMatrices,
        changed: Collection[str] = (),
        format_: Format | None = None,
        total_bytes: int = 0,
        progress: Progress = lambda *_: None,
    ) -> None:
        """A matrix is taken from `shared`, or added to that, unless one of its tensors has `changed`."""
        super().__init__(tensors, total_bytes, backend, progress, quantize=quantize, format_=format_)
        self._shared = shared
        self._changed = changed
        self._is_in_experts = False

    def pack_joined(self, weights: Sequence[Tensor], bias: Tensor | None = None) -> Matrix:
        first, *others = weights
        return self.pack(torch.cat([first, *(each.to(first.dtype) for each in others)]) if others else first, bias)

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Sequence[range] = (),
        whole: bool = False,
        exact: bool = False,
    ) -> Matrix:
        key = tuple(outputs)
        is_shared = not (self._is_in_experts or any(f"{name}.weight" in self._changed for name in key))
        if is_shared and key in self._shared.linear:
            return self._shared.linear[key]
        matrix = super().linear(outputs, inputs, bias=bias, gated=gated, rows=rows, whole=whole, exact=exact)
        if is_shared:
            self._shared.linear[key] = matrix
        return matrix

    def experts(self, stored: StoredExperts) -> tuple[Sequence[Matrix], Sequence[Matrix]]:
        """No version changes an expert. Only their stacks are shared, since stacking may move each one's matrix."""
        if stored.name not in self._shared.experts:
            self._is_in_experts = True
            self._shared.experts[stored.name] = super().experts(stored)
            self._is_in_experts = False
        return self._shared.experts[stored.name]


@dataclass(frozen=True, kw_only=True)
class StoredHead(ABC):
    checkpoint: Checkpoint
    config: HeadConfig
    fusion: Fusion  # without its digest
    tensors: Tensors
    borrowed: Collection[str] = ()  # those of them that are the target's
    size_bytes: int
    format_: Format | None = None
    vocabulary: Vocabulary
    max_context: int

    def arranged(self, tensors: Tensors) -> Tensors:
        """Gives tensors like `self.tensors` the names and the order that the two `read` methods expect."""
        return dict(tensors)

    @abstractmethod
    def read_network(self, reader: HeadReader) -> HeadNetwork: ...

    @abstractmethod
    def read_fusion_matrix(self, reader: HeadReader) -> Tensor: ...


def read_token_ids(head: HeadConfig, read_offsets: Callable[[], Tensor] | None) -> Tensor | None:
    """Reads the target's id for each token of a reduced vocabulary. `d2t` holds offsets, not ids."""
    size = head.draft_vocabulary
    whole = head.family.config.vocabulary_size
    if size == whole:
        return None
    if not read_offsets or (offsets := read_offsets()).shape != (size,):
        raise ModelError(f"its weights have no d2t for its {size} tokens")
    ids = offsets.long() + torch.arange(size)
    if len(set(ids.tolist())) < size or not 0 <= ids.min() <= ids.max() < whole:
        raise ModelError(f"its d2t does not give distinct tokens of the target's {whole}")
    return ids
