"""Shares out the memory that is left once the weights are loaded: first what passes need, and then the cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from draftlane_runtime.backend.interface import FP8_CODES, Backend
from draftlane_runtime.backend.kv_cache import page_bytes
from draftlane_runtime.cache.pages import PAGE_TOKENS, pages_for
from draftlane_runtime.cache.spec import LANE_STATES, CacheSize, PageShape
from draftlane_runtime.errors import ModelError, NoMemoryError
from draftlane_runtime.model import MemoryPlan, ModelOptions
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.taps import slot_bytes

CACHE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp8": FP8_CODES}
_CPU_CACHE_FRACTION = 0.5
_GPU_CACHE_FRACTION = 0.9
_TOKEN_PAGE_BYTES = 4 * PAGE_TOKENS
# Of the spare memory, the most that passes take by default. Where little is spare, most of that does not depend on
# their size, so they may take the larger share, up to _SMALL_WORKING_BYTES.
_WORKING_FRACTION = 0.2
_SMALL_WORKING_FRACTION = 0.3
_SMALL_WORKING_BYTES = 2 * 2**30
_TAPS_FRACTION = 0.1
_DEFAULT_TAPS = 16  # published heads have up to 8, and a canary as many again
_MOST_TAPS = 64
_ADAPTERS_FRACTION = 0.1
_LEAST_ADAPTER_BYTES = 2**20  # this and the next bound only the default
_MOST_ADAPTER_BYTES = 4 * 2**30
_PASS_STATES = 2  # a prompt that goes on writes two states before it lets go of the two that it had
_FEW_STATES = 10  # with fewer, a handful of conversations take each other's checkpoints
_FEW_PAGES = pages_for(2048)

Build = Callable[[Backend, MemoryPlan], object]
"""Allocates and records all that a plan describes."""


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**29 else f"{size / 2**20:.3g} MiB"


def _spare_bytes(backend: Backend) -> int:
    """The least spare memory of any rank, since all must choose the same sizes."""
    return backend.group.least(backend.spare_bytes())


def require_room(weight_bytes: int, backend: Backend) -> None:
    if weight_bytes > (spare := _spare_bytes(backend)):
        raise NoMemoryError(
            f"its weights take {weight_bytes / 2**30:.1f} GiB, and {spare / 2**30:.1f} GiB of memory is free: "
            "raise --tensor-parallel-size, or give --quantize int8 if they have 16 bits"
        )


def choose_context(options: ModelOptions, config: ModelConfig) -> int:
    if (max_context := options.max_context or config.max_context) > config.longest_context:
        raise ModelError(f"its context is {config.longest_context} tokens, fewer than the {max_context} asked for")
    return max_context


def bytes_a_page(config: ModelConfig, kinds: CacheSize, page_shape: PageShape, cache_dtype: str) -> tuple[int, int]:
    """A page's bytes in the layers that keep every page, and in those that have window pages."""
    specs = config.cache_specs
    dtype = CACHE_DTYPES[cache_dtype]
    windowed = page_bytes(filter(kinds.is_windowed, specs), page_shape, dtype)
    return page_bytes(specs, page_shape, dtype) - windowed, windowed


@dataclass(frozen=True, kw_only=True)
class Sizer:
    options: ModelOptions
    backend: Backend
    config: ModelConfig
    max_context: int
    kinds: CacheSize  # with no pages
    is_drafter: bool  # then every row may have logits

    def plan(self, build: Build) -> MemoryPlan:
        """Takes the largest pass that leaves most of the memory to the cache, or else the smallest."""
        spare = _spare_bytes(self.backend)
        by_rank = self.backend.group.exchange(
            bytes_a_page(self.config, self.kinds, self.backend.page_shape, self.options.cache_dtype)
        )
        whole = max(size for size, _ in by_rank)
        windowed = max(size for _, size in by_rank)
        budget = max(_WORKING_FRACTION * spare, min(_SMALL_WORKING_FRACTION * spare, _SMALL_WORKING_BYTES))
        for candidate in self._candidates(spare):
            plan = replace(candidate, working_bytes=self._working_bytes(candidate, build))
            for_rows = 0 if self.kinds.has_states else pages_for(plan.max_rows) * windowed
            asked_for = (self.options.head_bytes or 0) + plan.adapter_bytes * self._reserves_for_adapters
            if plan.working_bytes + for_rows - asked_for <= budget:
                break
        cache = self._divide(self._cache_bytes(plan, spare, whole + windowed), whole, windowed, plan)
        in_every_page = whole if cache.window_pages else whole + windowed
        cache_bytes = cache.pages * in_every_page + cache.window_pages * windowed
        return replace(plan, cache=cache, cache_bytes=cache_bytes, spare_bytes=spare - plan.working_bytes - cache_bytes)

    def _candidates(self, spare: int) -> Iterator[MemoryPlan]:
        sizes = []
        for default_rows, default_logit_rows in self.backend.pass_sizes:
            most_logit_rows = self.options.max_logit_rows or default_logit_rows
            if self.is_drafter:
                rows = self.options.max_rows or min(default_rows, most_logit_rows)
                sizes.append((rows, rows))
            else:
                rows = self.options.max_rows or max(default_rows, self.options.max_logit_rows or 0)
                sizes.append((rows, min(rows, most_logit_rows)))
        for rows, logit_rows in dict.fromkeys(sizes):
            taps = self._count_taps(spare, rows, least_rows=sizes[-1][0])
            yield MemoryPlan(
                max_rows=rows,
                max_logit_rows=logit_rows,
                num_taps=taps,
                adapter_bytes=self._adapter_bytes(spare),
                cache=self.kinds,
            )

    @property
    def _reserves_for_adapters(self) -> bool:
        """A CPU takes their memory only as it is written, so unless adapters are expected, the cache gives up none."""
        return self.options.expects_adapters or self.options.adapter_bytes is not None

    def _adapter_bytes(self, spare: int) -> int:
        if (size := self.options.adapter_bytes) is not None:
            if size > spare:
                raise NoMemoryError(f"--lora-memory does not fit the {spare / 2**30:.1f} GiB free")
            return size
        if not (self.options.expects_adapters or self.backend.kind == "cpu"):
            return 0
        return max(_LEAST_ADAPTER_BYTES, min(_MOST_ADAPTER_BYTES, int(_ADAPTERS_FRACTION * spare)))

    def _count_taps(self, spare: int, rows: int, *, least_rows: int) -> int:
        """By default the count does not depend on the pass, so that a large pass never shuts a head out."""
        head_bytes = self.options.head_bytes
        width = self.config.hidden_size
        if head_bytes is None:
            return min(_DEFAULT_TAPS, int(_TAPS_FRACTION * spare) // slot_bytes(width, least_rows))
        if head_bytes > spare:
            raise NoMemoryError(f"--head-memory does not fit the {spare / 2**30:.1f} GiB free")
        return min(_MOST_TAPS, head_bytes // slot_bytes(width, rows))

    def _working_bytes(self, plan: MemoryPlan, build: Build) -> int:
        counted = self.backend.rehearse(lambda dry: build(dry, plan))
        taps = plan.num_taps * slot_bytes(self.config.hidden_size, plan.max_rows)
        adapters = plan.adapter_bytes * self._reserves_for_adapters
        return int(max(self.backend.group.exchange(counted or taps + adapters)))

    def _cache_bytes(self, plan: MemoryPlan, spare: int, page: int) -> int:
        left = spare - plan.working_bytes
        room = left - self.backend.headroom_bytes
        if room <= 0:
            raise NoMemoryError(
                f"its passes take {_gib(spare - room)}, and its weights leave {_gib(spare)}: "
                "lower --max-rows or --head-memory, or raise --tensor-parallel-size"
            )
        if (size := self.options.cache_bytes) is not None:
            if size > room:
                raise NoMemoryError(
                    f"a KV cache of {size / 2**30:.1f} GiB does not fit the {room / 2**30:.1f} GiB free: "
                    "lower --kv-cache-size"
                )
            return size
        default = _CPU_CACHE_FRACTION if self.backend.kind == "cpu" else _GPU_CACHE_FRACTION
        fillable = (plan.max_logit_rows * pages_for(self.max_context) + 2 * _PASS_STATES * self.kinds.has_states) * page
        return min(int(left * (self.options.cache_fraction or default)), room, fillable)

    def _divide(self, size: int, whole: int, windowed: int, plan: MemoryPlan) -> CacheSize:
        """Divides the cache between pages and window pages."""
        counted = max(whole, _TOKEN_PAGE_BYTES)
        if self.kinds.has_states:
            least = counted + (LANE_STATES + _PASS_STATES) * windowed
            smallest = "one page with its recurrent states"
        else:
            least = whole + windowed
            smallest = "one page"
        if size < least:
            if self.options.cache_bytes is None:
                fix = "raise --kv-cache-fraction or --tensor-parallel-size"
            else:
                fix = "raise --kv-cache-size"
            raise NoMemoryError(f"a KV cache of {size} bytes is smaller than {smallest}, which takes {least}: {fix}")
        if self.kinds.has_states:
            return self._with_states(size, counted, windowed, plan.max_logit_rows)
        split = self._with_windows(size, counted, windowed, plan) if self.kinds.window else None
        return split or CacheSize(size // (whole + windowed))

    def _with_states(self, size: int, page: int, state: int, most_lanes: int) -> CacheSize:
        """Short lanes run out of states and long ones out of pages, so each gets half.

        States get more if no lanes could use the pages, or if they would be very few. They get less if a lane of
        the context that was asked for would not fit otherwise.
        """
        lane_pages = pages_for(self.max_context)
        longest_lanes = (size - _PASS_STATES * state) // (LANE_STATES * state + lane_pages * page)
        least = _PASS_STATES + LANE_STATES * max(1, min(longest_lanes, most_lanes))
        few = min(_FEW_STATES, min(3 * size // 4, size - min(lane_pages, _FEW_PAGES) * page) // state)
        most = _PASS_STATES + LANE_STATES * 2 * most_lanes  # as many again for checkpoints
        states = min(most, max(size // 2 // state, few), size // (state + page))
        if self.options.max_context and longest_lanes > 0:
            states = min(states, (size - lane_pages * page) // state)
        states = max(least, states)
        pages = min((size - states * state) // page, states * lane_pages)
        return replace(self.kinds, pages=pages, window_pages=states, pass_pages=_PASS_STATES)

    def _with_windows(self, size: int, page: int, windowed: int, plan: MemoryPlan) -> CacheSize | None:
        """Short lanes need as many window pages as others, and long ones few, so each kind gets half, unless no lanes
        could use that much. None if that would leave no more pages than window pages."""
        lane_pages = pages_for(self.max_context)
        held = self.kinds.lane_window_pages
        pass_pages = pages_for(plan.max_rows)
        longest_lanes = (size - pass_pages * windowed) // (held * windowed + lane_pages * page)
        least = pass_pages + held * min(max(1, longest_lanes), plan.max_logit_rows)
        most = pass_pages + held * 2 * plan.max_logit_rows  # as many again for checkpoints
        window_pages = max(least, min(most, size // 2 // windowed))
        pages = min((size - window_pages * windowed) // page, window_pages * lane_pages // held)
        if pages <= window_pages:
            return None
        return replace(self.kinds, pages=pages, window_pages=window_pages, pass_pages=pass_pages)
