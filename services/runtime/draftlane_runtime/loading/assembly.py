"""Puts a loaded network together with all that runs it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from draftlane_runtime.adapters import AdapterPool, adapter_tables
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.cache.spec import CacheSize
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.loading.sizing import CACHE_DTYPES, Sizer
from draftlane_runtime.model import MemoryPlan, ModelOptions
from draftlane_runtime.models.interface import ModelConfig, Network
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler, mask_bytes
from draftlane_runtime.taps import Taps, tap_tables


class Assembled(NamedTuple):
    runner: ModelRunner
    sampler: Sampler
    draft_loop: DraftLoop


@dataclass(frozen=True, kw_only=True)
class Assembly:
    options: ModelOptions
    config: ModelConfig  # with this rank's part of the cache
    network: Network
    max_context: int
    eos_token_ids: Collection[int] = ()

    def plan(self, backend: Backend, *, is_drafter: bool = False) -> MemoryPlan:
        """Sizes the passes by rehearsing `build`, and gives the cache its share of the rest."""
        sizer = Sizer(
            options=self.options,
            backend=backend,
            config=self.config,
            max_context=self.max_context,
            kinds=CacheSize.empty(self.config.cache_specs, self.max_context),
            is_drafter=is_drafter,
        )
        return sizer.plan(self.build)

    def build(self, backend: Backend, plan: MemoryPlan) -> Assembled:
        config = self.config
        inputs = InputBatch(
            backend,
            plan.max_rows,
            self.max_context,
            tap_tables(plan.num_taps, plan.max_rows)
            | adapter_tables(plan.adapter_bytes, plan.max_rows, plan.max_logit_rows),
            plan.max_logit_rows * mask_bytes(config.vocabulary_size) // 4,
            max_logit_rows=plan.max_logit_rows,
            has_windows=bool(plan.cache.window),
        )
        taps = Taps(inputs, config.hidden_size, plan.num_taps) if plan.num_taps else None
        adapters = None
        if plan.adapter_bytes:
            adapters = AdapterPool(inputs, plan.adapter_bytes, self.options.max_adapter_rank)
        cache_dtype = CACHE_DTYPES[self.options.cache_dtype]
        runner = ModelRunner(config, self.network, inputs, plan.cache, cache_dtype, taps, adapters)
        sampler = Sampler(inputs, runner.logits, token_pages=runner.cache.tokens, eos_token_ids=self.eos_token_ids)
        return Assembled(runner, sampler, DraftLoop(inputs, runner, sampler))
