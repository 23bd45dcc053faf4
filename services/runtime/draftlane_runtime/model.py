"""Loads a model, and sizes its cache."""

from dataclasses import dataclass, replace

import torch

from draftlane_runtime.backend import Kernels
from draftlane_runtime.chains import Chainer
from draftlane_runtime.checkpoint import Checkpoint, find_checkpoint
from draftlane_runtime.config import read_config
from draftlane_runtime.decoder import Decoder, page_bytes
from draftlane_runtime.devices import open_kernels
from draftlane_runtime.errors import ModelError
from draftlane_runtime.hub import Progress
from draftlane_runtime.inbox import Inbox
from draftlane_runtime.invariance import find_variance
from draftlane_runtime.numerics import numerics_id
from draftlane_runtime.pages import PagePool, pages_for
from draftlane_runtime.sampler import Sampler
from draftlane_runtime.vocabulary import Vocabulary, read_vocabulary
from draftlane_runtime.weights import Weights, load_weights

_CACHE_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_CPU_CACHE_FRACTION, _GPU_CACHE_FRACTION = 0.5, 0.8


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    revision: str | None = None
    device: str = "auto"
    device_rank: int = 0
    max_rows: int = 256
    max_context: int | None = None  # the model's own if None
    cache_bytes: int | None = None
    cache_fraction: float | None = None  # of the memory left after loading, if `cache_bytes` is None
    cache_dtype: str = "fp16"
    quantize: str | None = None  # "int8"; for drafters
    prefix_cache: bool = True
    threads: int | None = None
    instruction_set: str | None = None
    cpu_arithmetic: str = "fp32"  # see CpuKernels
    check_invariance: bool = False
    allow_inexact: bool = False


@dataclass(frozen=True)
class Model:
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    kernels: Kernels
    weights: Weights
    decoder: Decoder
    sampler: Sampler
    chainer: Chainer
    pages: PagePool
    options: ModelOptions
    numerics_id: str
    inexact: bool = False  # it failed its check of row invariance


def load_model(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> Model:
    """`name` is a folder or a hub name."""
    kernels = open_kernels(
        options.device, options.device_rank, options.threads, options.instruction_set, options.cpu_arithmetic
    )
    try:
        model = _load(name, options, kernels, progress)
        return _checked(model, options) if options.check_invariance else model
    except torch.OutOfMemoryError as error:
        fix = "lower --kv-cache-fraction, --max-rows or --max-context, or free the GPU"
        raise ModelError(f"cannot load model {name}: {kernels.hardware} ran out of memory: {fix}") from error
    except Exception as error:
        # The libraries that read a model's files raise errors of every type for a damaged one.
        cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
        raise ModelError(f"cannot load model {name}: {' '.join(str(cause).split())}") from error


def _load(name: str, options: ModelOptions, kernels: Kernels, progress: Progress) -> Model:
    if options.cache_dtype not in kernels.cache_dtypes:
        raise ModelError(f"the {kernels.kind} kernels need a KV cache in {' or '.join(kernels.cache_dtypes)}")
    checkpoint = find_checkpoint(name, options.revision)
    config = read_config(checkpoint.folder)
    max_context = options.max_context or config.max_context
    if max_context > (longest := max(config.max_context, config.scaled_context)):
        raise ModelError(f"its context is {longest} tokens, fewer than the {max_context} asked for")
    vocabulary = read_vocabulary(checkpoint.folder)
    files = checkpoint.fetch_weights(progress)
    if (needed := sum(file.stat().st_size for file in files)) > (spare := kernels.spare_bytes()):
        raise ModelError(f"its weights take {needed / 2**30:.1f} GiB, and {spare / 2**30:.1f} GiB of memory is free")
    weights = load_weights(files, config, kernels, progress, int8=options.quantize == "int8")

    inbox, cache_dtype = Inbox(kernels, options.max_rows, max_context), _CACHE_DTYPES[options.cache_dtype]
    pages = _count_pages(options, kernels, page_bytes(config, kernels, cache_dtype), max_context)
    decoder = Decoder(config, weights, inbox, pages, cache_dtype)
    sampler = Sampler(inbox, decoder.logits, vocabulary.eos_token_ids)
    chainer = Chainer(inbox, decoder, sampler)
    numerics = numerics_id(
        config, weights, vocabulary, kernels, cache_dtype=options.cache_dtype, quantization=options.quantize
    )
    pool = PagePool(pages, decoder.copy_page)
    return Model(checkpoint, vocabulary, kernels, weights, decoder, sampler, chainer, pool, options, numerics)


def _checked(model: Model, options: ModelOptions) -> Model:
    if not (variance := find_variance(model.decoder, model.sampler, model.pages, model.kernels.proof_tokens)):
        return model
    if not options.allow_inexact:
        raise ModelError(
            f"it is not row-invariant on {model.kernels.hardware}: {variance}. Drafting and batching could change "
            "tokens; --allow-inexact serves it anyway"
        )
    return replace(model, inexact=True, numerics_id=f"{model.numerics_id}-inexact")


def _count_pages(options: ModelOptions, kernels: Kernels, bytes_per_page: int, max_context: int) -> int:
    spare = kernels.spare_bytes()
    if options.cache_bytes is None:
        fraction = options.cache_fraction or (_CPU_CACHE_FRACTION if kernels.kind == "cpu" else _GPU_CACHE_FRACTION)
        cache_bytes = min(int(spare * fraction), options.max_rows * pages_for(max_context) * bytes_per_page)
    elif (cache_bytes := options.cache_bytes) > spare:
        raise ModelError(f"a KV cache of {cache_bytes / 2**30:.1f} GiB does not fit the {spare / 2**30:.1f} GiB free")
    if cache_bytes < bytes_per_page:
        raise ModelError(f"a KV cache of {cache_bytes} bytes is smaller than one page, which takes {bytes_per_page}")
    return cache_bytes // bytes_per_page
