"""The cache's tensors. A page number means the same place in every layer, as does a window page's among those."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftlane_runtime.backend.interface import Backend, round_up
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.cache.spec import STATE_COLUMNS, AttentionSpec, CacheSize, CacheSpec, ConvolutionSpec

PageShape = Callable[[int, int], tuple[int, ...]]
"""As Backend.page_shape."""

_ROW_ALIGNMENT = 16


class _Part(NamedTuple):
    """One part of a layer's page."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    is_copied: bool = True


def page_bytes(specs: Iterable[CacheSpec], page_shape: PageShape, dtype: torch.dtype) -> int:
    parts = (part for spec in specs for part in _parts(spec, page_shape, dtype))
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)


class KVCache:
    def __init__(self, specs: Sequence[CacheSpec], backend: Backend, size: CacheSize, dtype: torch.dtype) -> None:
        kinds = [[(size.is_windowed(spec), part) for part in _parts(spec, backend.page_shape, dtype)] for spec in specs]
        # Parts of one kind share a [layers, pages, ...] tensor, so that a page is copied in one operation.
        by_kind = {
            (windowed, part): backend.zeros(
                count, size.window_pages if windowed else size.pages, *part.shape, dtype=part.dtype
            )
            for (windowed, part), count in Counter(kind for layer in kinds for kind in layer).items()
        }
        # Each position's token is kept like its keys, so a lane's history is on the device wherever its pages are.
        self.tokens = backend.zeros(size.pages, PAGE_TOKENS, dtype=torch.int32)
        copied = [(windowed, group) for (windowed, part), group in by_kind.items() if part.is_copied]
        self.groups = [*(group for windowed, group in copied if not windowed), self.tokens[None]]
        self.window_groups = [group for windowed, group in copied if windowed]
        unused = {kind: iter(group) for kind, group in by_kind.items()}
        self.layers: list[list[Tensor]] = []
        for spec, layer in zip(specs, kinds, strict=True):
            source = spec.shares_with if isinstance(spec, AttentionSpec) else None
            self.layers.append([next(unused[kind]) for kind in layer] if source is None else self.layers[source])


def _parts(spec: CacheSpec, page_shape: PageShape, dtype: torch.dtype) -> list[_Part]:
    def rows(width: int) -> _Part:
        return _Part((PAGE_TOKENS, round_up(width, _ROW_ALIGNMENT)))

    if isinstance(spec, AttentionSpec):
        return [_Part(page_shape(spec.kv_heads, spec.head_dim), dtype)] * (spec.shares_with is None)
    if isinstance(spec, ConvolutionSpec):
        return [rows(spec.width)]
    # A page is copied only to be written on, and its state is written with its last row.
    state = _Part((spec.value_heads, spec.key_dim, round_up(spec.value_dim, STATE_COLUMNS)), is_copied=False)
    return [rows(sum(spec.widths[:3])), rows(sum(spec.widths[1:])), state]
