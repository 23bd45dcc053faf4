"""Shares out the memory that is left once the weights are loaded."""

import torch

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.backend.kv_cache import page_bytes
from draftlane_runtime.cache.pages import pages_for
from draftlane_runtime.errors import ModelError
from draftlane_runtime.model import ModelOptions
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.taps import slot_bytes

CACHE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_CPU_CACHE_FRACTION, _GPU_CACHE_FRACTION = 0.5, 0.8
_ROWS_FRACTION, _LEAST_DEFAULT_ROWS = 0.1, 256
_TAPS_FRACTION, _DEFAULT_TAPS, _MOST_TAPS = 0.1, 16, 64  # published heads have up to 8, and a canary as many again


def require_room(weight_bytes: int, backend: Backend) -> None:
    if weight_bytes > (spare := backend.spare_bytes()):
        raise ModelError(
            f"its weights take {weight_bytes / 2**30:.1f} GiB, and {spare / 2**30:.1f} GiB of memory is free"
        )


def choose_context(options: ModelOptions, config: ModelConfig) -> int:
    if (max_context := options.max_context or config.max_context) > config.longest_context:
        raise ModelError(f"its context is {config.longest_context} tokens, fewer than the {max_context} asked for")
    return max_context


def count_rows(options: ModelOptions, backend: Backend, config: ModelConfig, max_context: int) -> int:
    """By default, fewer than the device would like, if their buffers would take much of what the cache does not."""
    # Logits and the sampler's two copies, the activations with their partial sums, and three page tables.
    row_bytes = 4 * (
        3 * config.vocabulary_size + 24 * config.hidden_size + config.mlp_size + 3 * pages_for(max_context)
    )
    rows = backend.default_rows
    while rows > _LEAST_DEFAULT_ROWS and rows * row_bytes > _ROWS_FRACTION * backend.spare_bytes():
        rows //= 2
    return options.max_rows or rows


def count_taps(options: ModelOptions, backend: Backend, width: int, max_rows: int) -> int:
    each, spare = slot_bytes(width, max_rows), backend.spare_bytes()
    if options.head_bytes is None:
        return min(_DEFAULT_TAPS, int(_TAPS_FRACTION * spare) // each)
    if options.head_bytes > spare:
        raise ModelError(f"--head-memory does not fit the {spare / 2**30:.1f} GiB free")
    return min(_MOST_TAPS, options.head_bytes // each)


def count_pages(options: ModelOptions, inputs: InputBatch, config: ModelConfig, reserved_bytes: int = 0) -> int:
    spare = max(0, (backend := inputs.backend).spare_bytes() - reserved_bytes)
    bytes_per_page = page_bytes(config.cache_specs, backend, CACHE_DTYPES[options.cache_dtype])
    if options.cache_bytes is None:
        fraction = options.cache_fraction or (_CPU_CACHE_FRACTION if backend.kind == "cpu" else _GPU_CACHE_FRACTION)
        cache_bytes = min(int(spare * fraction), inputs.max_rows * inputs.table_size * bytes_per_page)
    elif (cache_bytes := options.cache_bytes) > spare:
        raise ModelError(f"a KV cache of {cache_bytes / 2**30:.1f} GiB does not fit the {spare / 2**30:.1f} GiB free")
    if cache_bytes < bytes_per_page:
        raise ModelError(f"a KV cache of {cache_bytes} bytes is smaller than one page, which takes {bytes_per_page}")
    return cache_bytes // bytes_per_page
