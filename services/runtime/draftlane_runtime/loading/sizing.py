"""Shares out the memory that is left once the weights are loaded."""

import torch

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.backend.kv_cache import PageShape, page_bytes
from draftlane_runtime.cache.pages import PAGE_TOKENS, pages_for
from draftlane_runtime.cache.spec import CacheSize, longest_window, pages_in
from draftlane_runtime.errors import ModelError
from draftlane_runtime.model import ModelOptions
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.taps import slot_bytes

CACHE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_CPU_CACHE_FRACTION = 0.5
_GPU_CACHE_FRACTION = 0.8
_TOKEN_PAGE_BYTES = 4 * PAGE_TOKENS
_ROWS_FRACTION = 0.1
_LEAST_DEFAULT_ROWS = 256
_TAPS_FRACTION = 0.1
_DEFAULT_TAPS = 16  # published heads have up to 8, and a canary as many again
_MOST_TAPS = 64


def _spare_bytes(backend: Backend) -> int:
    """The least spare memory of any rank, since all must choose the same sizes."""
    return backend.group.least(backend.spare_bytes())


def require_room(weight_bytes: int, backend: Backend) -> None:
    if weight_bytes > (spare := _spare_bytes(backend)):
        raise ModelError(
            f"its weights take {weight_bytes / 2**30:.1f} GiB, and {spare / 2**30:.1f} GiB of memory is free"
        )


def choose_context(options: ModelOptions, config: ModelConfig) -> int:
    if (max_context := options.max_context or config.max_context) > config.longest_context:
        raise ModelError(f"its context is {config.longest_context} tokens, fewer than the {max_context} asked for")
    return max_context


def count_rows(options: ModelOptions, backend: Backend, config: ModelConfig, max_context: int) -> int:
    """The most rows in a pass.

    By default that is fewer than the device would like, if their buffers would take much of what the cache does not.
    """
    # Logits and the sampler's two copies, the activations with their partial sums, and three page tables.
    row_bytes = 4 * (
        3 * config.vocabulary_size + 24 * config.hidden_size + config.mlp_size + 3 * pages_for(max_context)
    )
    if window := longest_window(config.cache_specs, max_context):
        row_bytes += bytes_a_page(config, window, backend.page_shape, options.cache_dtype)[1] // PAGE_TOKENS
    if backend.group.size > 1:  # the logits again, as they are sent and as they are received
        row_bytes += 8 * config.vocabulary_size
    rows = backend.default_rows
    while rows > _LEAST_DEFAULT_ROWS and rows * row_bytes > _ROWS_FRACTION * backend.spare_bytes():
        rows //= 2
    return options.max_rows or backend.group.least(rows)


def count_taps(options: ModelOptions, backend: Backend, width: int, max_rows: int) -> int:
    each = slot_bytes(width, max_rows)
    spare = _spare_bytes(backend)
    if options.head_bytes is None:
        return min(_DEFAULT_TAPS, int(_TAPS_FRACTION * spare) // each)
    if options.head_bytes > spare:
        raise ModelError(f"--head-memory does not fit the {spare / 2**30:.1f} GiB free")
    return min(_MOST_TAPS, options.head_bytes // each)


def bytes_a_page(config: ModelConfig, window: int, page_shape: PageShape, cache_dtype: str) -> tuple[int, int]:
    """A page's bytes in the layers that keep every page, and in those that read no more than this window."""
    specs = config.cache_specs
    dtype = CACHE_DTYPES[cache_dtype]
    windowed = page_bytes(filter(CacheSize(0, window=window).is_windowed, specs), page_shape, dtype)
    return page_bytes(specs, page_shape, dtype) - windowed, windowed


def size_cache(
    options: ModelOptions, inputs: InputBatch, config: ModelConfig, *, window: int = 0, reserved_bytes: int = 0
) -> CacheSize:
    spare = max(0, _spare_bytes(backend := inputs.backend) - reserved_bytes)
    by_rank = backend.group.exchange(bytes_a_page(config, window, backend.page_shape, options.cache_dtype))
    sizes: tuple[int, int] = max(whole for whole, _ in by_rank), max(windowed for _, windowed in by_rank)
    if options.cache_bytes is None:
        fraction = options.cache_fraction or (_CPU_CACHE_FRACTION if backend.kind == "cpu" else _GPU_CACHE_FRACTION)
        cache_bytes = min(int(spare * fraction), inputs.max_rows * inputs.table_size * sum(sizes))
    elif (cache_bytes := options.cache_bytes) > spare:
        raise ModelError(f"a KV cache of {cache_bytes / 2**30:.1f} GiB does not fit the {spare / 2**30:.1f} GiB free")
    if cache_bytes < sum(sizes):
        raise ModelError(f"a KV cache of {cache_bytes} bytes is smaller than one page, which takes {sum(sizes)}")
    return (window and _split(cache_bytes, *sizes, window, inputs)) or CacheSize(cache_bytes // sum(sizes))


def _split(cache_bytes: int, whole: int, windowed: int, window: int, inputs: InputBatch) -> CacheSize | None:
    """Short lanes need as many window pages as others, and long ones few, so each kind gets half, unless no lanes could
    use that much. None if that would leave no more pages than window pages."""
    whole = max(whole, _TOKEN_PAGE_BYTES)
    lane_pages = pages_in(window)
    pass_pages = pages_for(inputs.max_rows)
    longest_lanes = (cache_bytes - pass_pages * windowed) // (lane_pages * windowed + inputs.table_size * whole)
    least = pass_pages + lane_pages * min(max(1, longest_lanes), inputs.max_rows)
    most = pass_pages + lane_pages * 2 * inputs.max_rows  # as many again for checkpoints
    window_pages = max(least, min(most, cache_bytes // 2 // windowed))
    pages = min((cache_bytes - window_pages * windowed) // whole, window_pages * inputs.table_size // lane_pages)
    return CacheSize(pages, window_pages, window, pass_pages) if pages > window_pages else None
