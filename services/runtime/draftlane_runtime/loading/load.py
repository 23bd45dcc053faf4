"""Loads a model, and sizes its cache."""

from dataclasses import replace

import torch

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.backend.kv_cache import page_bytes
from draftlane_runtime.backend.select import open_backend
from draftlane_runtime.cache.pages import PagePool, pages_for
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.errors import ModelError
from draftlane_runtime.invariance import find_variance
from draftlane_runtime.loading.checkpoint import find_checkpoint
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.numerics import numerics_id
from draftlane_runtime.loading.reader import CheckpointReader
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.model import Model, ModelOptions
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.registry import read_family
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler

_CACHE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_CPU_CACHE_FRACTION, _GPU_CACHE_FRACTION = 0.5, 0.8
_ROWS_FRACTION, _LEAST_DEFAULT_ROWS = 0.1, 256


def load_model(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> Model:
    """`name` is a folder or a hub name."""
    backend = open_backend(
        options.device, options.device_rank, options.threads, options.instruction_set, options.cpu_arithmetic
    )
    try:
        model = _load(name, options, backend, progress)
        return _checked(model, options) if options.check_invariance else model
    except torch.OutOfMemoryError as error:
        fix = "lower --kv-cache-fraction, --max-rows or --max-context, or free the GPU"
        raise ModelError(f"cannot load model {name}: {backend.hardware} ran out of memory: {fix}") from error
    except Exception as error:
        # The libraries that read a model's files raise errors of every type for a damaged one.
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"cannot load model {name}: {' '.join(str(cause).split())}") from error


def _load(name: str, options: ModelOptions, backend: Backend, progress: Progress) -> Model:
    if options.cache_dtype not in backend.cache_dtypes:
        raise ModelError(f"the {backend.kind} kernels need a KV cache in {' or '.join(backend.cache_dtypes)}")
    checkpoint = find_checkpoint(name, options.revision)
    config = (family := read_family(checkpoint.folder)).config
    max_context = options.max_context or config.max_context
    if max_context > (longest := max(config.max_context, config.scaled_context)):
        raise ModelError(f"its context is {longest} tokens, fewer than the {max_context} asked for")
    vocabulary = read_vocabulary(checkpoint.folder)
    files = checkpoint.fetch_weights(progress)
    if (needed := sum(file.stat().st_size for file in files)) > (spare := backend.spare_bytes()):
        raise ModelError(f"its weights take {needed / 2**30:.1f} GiB, and {spare / 2**30:.1f} GiB of memory is free")
    network = family.load(reader := CheckpointReader(files, backend, progress, int8=options.quantize == "int8"))
    reader.require_all_read()

    inputs = InputBatch(backend, options.max_rows or _default_rows(backend, config, max_context), max_context)
    cache_dtype = _CACHE_DTYPES[options.cache_dtype]
    pages = _count_pages(options, inputs, page_bytes(config.cache_specs, backend, cache_dtype))
    runner = ModelRunner(config, network, inputs, pages, cache_dtype)
    sampler = Sampler(inputs, runner.logits, token_pages=runner.cache.tokens, eos_token_ids=vocabulary.eos_token_ids)
    draft_loop = DraftLoop(inputs, runner, sampler)
    numerics = numerics_id(
        config, reader.digests, vocabulary, backend, cache_dtype=options.cache_dtype, quantization=options.quantize
    )
    pool = PagePool(pages, runner.copy_page)
    return Model(
        checkpoint=checkpoint,
        vocabulary=vocabulary,
        backend=backend,
        network=network,
        runner=runner,
        sampler=sampler,
        draft_loop=draft_loop,
        pages=pool,
        options=options,
        numerics_id=numerics,
    )


def _checked(model: Model, options: ModelOptions) -> Model:
    if not (variance := find_variance(model.runner, model.sampler, model.pages, model.backend.proof_tokens)):
        return model
    if not options.allow_inexact:
        raise ModelError(
            f"it is not row-invariant on {model.backend.hardware}: {variance}. Drafting and batching could change "
            "tokens; --allow-inexact serves it anyway"
        )
    return replace(model, inexact=True, numerics_id=f"{model.numerics_id}-inexact")


def _default_rows(backend: Backend, config: ModelConfig, max_context: int) -> int:
    """Fewer than the device would like, if their buffers would take much of the memory that the cache does not."""
    # Logits and the sampler's two copies, the activations with their partial sums, and three page tables.
    row_bytes = 4 * (
        3 * config.vocabulary_size + 24 * config.hidden_size + config.mlp_size + 3 * pages_for(max_context)
    )
    rows = backend.default_rows
    while rows > _LEAST_DEFAULT_ROWS and rows * row_bytes > _ROWS_FRACTION * backend.spare_bytes():
        rows //= 2
    return rows


def _count_pages(options: ModelOptions, inputs: InputBatch, bytes_per_page: int) -> int:
    spare = (backend := inputs.backend).spare_bytes()
    if options.cache_bytes is None:
        fraction = options.cache_fraction or (_CPU_CACHE_FRACTION if backend.kind == "cpu" else _GPU_CACHE_FRACTION)
        cache_bytes = min(int(spare * fraction), inputs.max_rows * inputs.table_size * bytes_per_page)
    elif (cache_bytes := options.cache_bytes) > spare:
        raise ModelError(f"a KV cache of {cache_bytes / 2**30:.1f} GiB does not fit the {spare / 2**30:.1f} GiB free")
    if cache_bytes < bytes_per_page:
        raise ModelError(f"a KV cache of {cache_bytes} bytes is smaller than one page, which takes {bytes_per_page}")
    return cache_bytes // bytes_per_page
