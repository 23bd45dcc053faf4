"""The cache's tensors. A page number means the same place in every layer."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.cache.spec import AttentionSpec


def page_bytes(specs: Sequence[AttentionSpec], backend: Backend, dtype: torch.dtype) -> int:
    return sum(map(math.prod, _page_shapes(specs, backend))) * dtype.itemsize


class KVCache:
    def __init__(self, specs: Sequence[AttentionSpec], backend: Backend, num_pages: int, dtype: torch.dtype) -> None:
        self.num_pages, shapes = num_pages, _page_shapes(specs, backend)
        # Layers with one shape of page share a [layers, pages, ...] tensor, so that a page is copied in one operation.
        by_shape = {shape: backend.zeros(n, num_pages, *shape, dtype=dtype) for shape, n in Counter(shapes).items()}
        # Each position's token is kept like its keys, so a lane's history is on the device wherever its pages are.
        self.tokens = backend.zeros(num_pages, PAGE_TOKENS, dtype=torch.int32)
        self.groups = [*by_shape.values(), self.tokens[None]]
        unused = {shape: iter(group) for shape, group in by_shape.items()}
        self.layers = [next(unused[shape]) for shape in shapes]


def _page_shapes(specs: Sequence[AttentionSpec], backend: Backend) -> list[tuple[int, ...]]:
    return [backend.page_shape(spec.kv_heads, spec.head_dim) for spec in specs]
