"""What a model's runner and a head's have in common."""

import torch
from torch import Tensor

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import CacheView, Launch
from draftlane_runtime.backend.kv_cache import KVCache
from draftlane_runtime.backend.page_tables import DevicePageTables
from draftlane_runtime.models.interface import ModelConfig


class PagedRunner:
    """A KV cache, with the page tables and page copies that every call brings up to date."""

    def __init__(self, config: ModelConfig, inputs: InputBatch, num_pages: int, cache_dtype: torch.dtype) -> None:
        self.config, self.max_rows, self.max_context = config, inputs.max_rows, inputs.max_context
        self.inputs, self.cache = inputs, KVCache(config.cache_specs, inputs.backend, num_pages, cache_dtype)
        self._tables = DevicePageTables(inputs, num_pages)
        self._page_copies: list[int] = []  # sources and destinations, for the next call
        self._copy_pages = inputs.backend.program(self.max_rows, inputs.table("copy_count"))
        for group in self.cache.groups:
            self._copy_pages.copy_pages(group, inputs.table("page_copies"))
        self._copy_pages.seal()

    def copy_page(self, source: int, destination: int) -> None:
        """It is done at the start of the next pass. Not to be called between `stage` and the call."""
        self._tables.check((source, destination))
        if len(self._page_copies) == 2 * self.max_rows:
            self._begin_call()
            self.inputs.backend.run(self.inputs.finish([self._stage_copies()]))
        self._page_copies += source, destination

    def _views(self, lanes: Tensor, positions: Tensor, extra_pages: Tensor | None = None) -> list[CacheView]:
        places = self.inputs.on_device.words, lanes, positions, extra_pages
        layers = zip(self.cache.layers, self.config.cache_specs, strict=True)
        return [CacheView(pages, spec.head_dim, self.max_context, *places) for pages, spec in layers]

    def _begin_call(self) -> None:
        if not self.inputs.is_empty:  # the last call failed before it was made, so the device lacks what it had
            self.inputs.clear()
            self._tables.forget()
        self._tables.begin_call()
        self.inputs.fill("copy_count", [len(self._page_copies) // 2])

    def _stage_copies(self) -> Launch:
        copies, self._page_copies = self._page_copies, []
        self.inputs.fill("page_copies", copies)
        return self._copy_pages, len(copies) // 2
