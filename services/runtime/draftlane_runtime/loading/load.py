"""Loads a model or a head."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.group import Ranks
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.backend.mirror import Announcer
from draftlane_runtime.backend.select import open_backend
from draftlane_runtime.cache.spec import longest_window
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.errors import DeviceLostError, ModelError, cause_of
from draftlane_runtime.heads.formats import is_head
from draftlane_runtime.invariance import find_variance
from draftlane_runtime.loading import sizing
from draftlane_runtime.loading.checkpoint import Checkpoint, find_checkpoint
from draftlane_runtime.loading.head import fetch_drafter, load_head
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.numerics import numerics_id
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.loading.reader import CheckpointReader, list_tensors
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.model import Head, Model, ModelOptions
from draftlane_runtime.models import multimodal
from draftlane_runtime.models.registry import read_family
from draftlane_runtime.models.shares import own_config
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler, mask_bytes
from draftlane_runtime.taps import Taps, slot_bytes, tap_tables


def load_model(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> Model:
    """Loads a model from a folder, or by its name on the hub."""
    with _loading(name, options) as backend:
        if is_head((checkpoint := find_checkpoint(name, options.revision)).raw_config):
            raise ModelError("it is a head, which only a drafter can serve")
        model = _load(checkpoint, options, backend, progress)
        if isinstance(group := options.group, Ranks) and not group.rank:
            backend.announce = Announcer(backend, group)
        return _checked(model, options) if options.check_invariance and not group.rank else model


def load_drafter(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> Model | Head:
    with _loading(name, options) as backend:
        checkpoint = find_checkpoint(name, options.revision, fetch_drafter)
        return (load_head if is_head(checkpoint.raw_config) else _load)(checkpoint, options, backend, progress)


@contextmanager
def _loading(name: str, options: ModelOptions) -> Iterator[Backend]:
    backend = open_backend(
        options.device,
        options.device_rank,
        options.threads,
        options.instruction_set,
        options.cpu_arithmetic,
        options.group,
    )
    try:
        if options.cache_dtype not in backend.cache_dtypes:
            raise ModelError(f"the {backend.kind} kernels need a KV cache in {' or '.join(backend.cache_dtypes)}")
        yield backend
    except torch.OutOfMemoryError as error:
        fix = "lower --kv-cache-fraction, --max-rows or --max-context, or free the GPU"
        raise ModelError(f"cannot load model {name}: {backend.hardware} ran out of memory: {fix}") from error
    except DeviceLostError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load model {name}: {cause_of(error)}") from error


def _load(checkpoint: Checkpoint, options: ModelOptions, backend: Backend, progress: Progress) -> Model:
    family = read_family(checkpoint.folder, options.max_context)
    group = backend.group
    _require_same_start(checkpoint, options, backend)
    config = own_config(family.config, group)
    format_ = read_format(checkpoint.raw_config)
    max_context = sizing.choose_context(options, config)
    vocabulary = read_vocabulary(checkpoint.folder, config.vocabulary_size)
    files = checkpoint.fetch_weights(progress)
    size = sum(file.stat().st_size for file in files)
    tensors = multimodal.text_tensors(list_tensors(files))
    reader = CheckpointReader(tensors, size, backend, progress, quantize=options.quantize, format_=format_)
    reader.require_room()
    network = family.load(reader)
    reader.require_all_read()
    digests = reader.digests.complete(group)

    rows = sizing.count_rows(options, backend, config, max_context)
    width = config.hidden_size
    num_taps = sizing.count_taps(options, backend, width, rows)
    window = longest_window(config.cache_specs, max_context)
    mask_words = rows * mask_bytes(config.vocabulary_size) // 4
    inputs = InputBatch(backend, rows, max_context, tap_tables(num_taps, rows), mask_words, has_windows=bool(window))
    pages = sizing.size_cache(options, inputs, config, window=window, reserved_bytes=num_taps * slot_bytes(width, rows))
    taps = Taps(inputs, width, num_taps) if num_taps else None
    runner = ModelRunner(config, network, inputs, pages, sizing.CACHE_DTYPES[options.cache_dtype], taps)
    sampler = Sampler(inputs, runner.logits, token_pages=runner.cache.tokens, eos_token_ids=vocabulary.eos_token_ids)
    draft_loop = DraftLoop(inputs, runner, sampler)
    quantization = "int8" if reader.is_int8 else None
    numerics = numerics_id(
        family.config, digests, vocabulary, backend, cache_dtype=options.cache_dtype, quantization=quantization
    )
    group.require_same(numerics=numerics)
    backend.hardware += f", on each of {group.size} ranks" * (group.size > 1)
    return Model(
        checkpoint=checkpoint,
        vocabulary=vocabulary,
        backend=backend,
        network=network,
        runner=runner,
        sampler=sampler,
        draft_loop=draft_loop,
        pages=runner.pages,
        options=options,
        quantization=reader.quantization,
        numerics_id=numerics,
    )


def _require_same_start(checkpoint: Checkpoint, options: ModelOptions, backend: Backend) -> None:
    """Raises unless all ranks have the same config and options, without which they would record different programs."""
    names = "max_rows", "max_context", "cache_bytes", "cache_fraction", "cache_dtype", "quantize", "head_bytes"
    config = hashlib.sha256((checkpoint.folder / "config.json").read_bytes()).hexdigest()[:16]
    backend.group.require_same(
        kernels=backend.numerics, config=config, **{name: getattr(options, name) for name in names}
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
