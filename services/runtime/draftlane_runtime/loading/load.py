"""Loads a model or a head."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from draftlane_runtime.backend.adapters import EMPTY_ADAPTER
from draftlane_runtime.backend.group import Ranks
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.backend.mirror import Announcer
from draftlane_runtime.backend.select import open_backend
from draftlane_runtime.errors import DeviceLostError, ModelError, cause_of
from draftlane_runtime.heads.formats import is_head
from draftlane_runtime.invariance import find_variance
from draftlane_runtime.loading import sizing
from draftlane_runtime.loading.assembly import Assembly
from draftlane_runtime.loading.checkpoint import Checkpoint, find_checkpoint
from draftlane_runtime.loading.head import fetch_drafter, find_head
from draftlane_runtime.loading.head_assembly import Head, assemble_head
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.mtp import fetch_mtp, find_mtp
from draftlane_runtime.loading.numerics import numerics_id
from draftlane_runtime.loading.order import wait_for_turn_to_size
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.loading.reader import CheckpointReader, list_tensors
from draftlane_runtime.loading.stored_head import StoredHead
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.model import Model, ModelOptions
from draftlane_runtime.models import multimodal
from draftlane_runtime.models.registry import read_family
from draftlane_runtime.models.shares import own_config
from draftlane_runtime.records.copier import PageCopier
from draftlane_runtime.records.layout import Kind, RecordLayout

OpenWeights = Callable[[Checkpoint, ModelOptions, Backend, Progress], CheckpointReader]


def _open_files(
    checkpoint: Checkpoint, options: ModelOptions, backend: Backend, progress: Progress
) -> CheckpointReader:
    format_ = read_format(checkpoint.raw_config)
    files = checkpoint.fetch_weights(progress)
    size = sum(file.stat().st_size for file in files)
    tensors = multimodal.text_tensors(list_tensors(files))
    reader = CheckpointReader(tensors, size, backend, progress, quantize=options.quantize, format_=format_)
    reader.require_room()
    return reader


def load_model(
    name: str, options: ModelOptions, progress: Progress = lambda *_: None, *, open_weights: OpenWeights = _open_files
) -> Model:
    """Loads a model from a folder, or by its name on the hub."""
    with _loading(name, options) as backend:
        if is_head((checkpoint := find_checkpoint(name, options.revision)).raw_config):
            raise ModelError("it is a head, which only a drafter can serve")
        model = _load(checkpoint, options, backend, progress, open_weights, is_drafter=False)
        if isinstance(group := options.group, Ranks) and not group.rank:
            announcer = Announcer(backend, group)
            backend.announce = announcer
            backend.notify = announcer.notify
        return checked(model)


def load_drafter(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> Model | Head:
    with _loading(name, options) as backend:
        checkpoint = find_checkpoint(name, options.revision, fetch_drafter)
        if is_head(checkpoint.raw_config):
            return assemble_head(find_head(checkpoint, options, progress), options, backend, progress)
        return _load(checkpoint, options, backend, progress, _open_files, is_drafter=True)


def load_mtp_drafter(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> Head:
    """Loads only the multi-token prediction layer of a model."""
    with _loading(name, options) as backend:
        stored = find_mtp(find_checkpoint(name, options.revision, fetch_mtp), options, progress)
        return assemble_head(stored, options, backend, progress)


def find_head_or_mtp(name: str, options: ModelOptions, progress: Progress = lambda *_: None) -> StoredHead:
    """Finds a separate head, or else the multi-token prediction layer of the model that has this name."""

    def fetch(checkpoint: Checkpoint) -> None:
        (fetch_drafter if is_head(checkpoint.raw_config) else fetch_mtp)(checkpoint)

    try:
        checkpoint = find_checkpoint(name, options.revision, fetch)
        return (find_head if is_head(checkpoint.raw_config) else find_mtp)(checkpoint, options, progress)
    except Exception as error:
        raise ModelError(f"cannot read a head from {name}: {cause_of(error)}") from error


def load_stored_head(stored: StoredHead, options: ModelOptions, progress: Progress = lambda *_: None) -> Head:
    with _loading(stored.checkpoint.name, options) as backend:
        return assemble_head(stored, options, backend, progress)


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
            *others, last = backend.cache_dtypes
            raise ModelError(f"the {backend.kind} kernels need a KV cache in {', '.join(others)} or {last}")
        yield backend
    except torch.OutOfMemoryError as error:
        fix = "lower --kv-cache-fraction, --max-rows or --max-context, or free the GPU"
        raise ModelError(f"cannot load model {name}: {backend.hardware} ran out of memory: {fix}") from error
    except DeviceLostError:
        raise
    except Exception as error:
        raise ModelError(f"cannot load model {name}: {cause_of(error)}") from error


def _load(
    checkpoint: Checkpoint,
    options: ModelOptions,
    backend: Backend,
    progress: Progress,
    open_weights: OpenWeights,
    *,
    is_drafter: bool,
) -> Model:
    family = read_family(checkpoint.folder, options.max_context)
    group = backend.group
    _require_same_start(checkpoint, options, backend)
    config = own_config(family.config, group)
    read_format(checkpoint.raw_config)  # which refuses a variant before anything large is fetched
    max_context = sizing.choose_context(options, config)
    vocabulary = read_vocabulary(checkpoint.folder, config.vocabulary_size)
    reader = open_weights(checkpoint, options, backend, progress)
    network = family.load(reader)
    reader.require_all_read()
    digests = reader.digests.complete(group)

    assembly = Assembly(
        options=options, config=config, network=network, max_context=max_context, eos_token_ids=vocabulary.eos_token_ids
    )
    wait_for_turn_to_size(options.start_up_folder, backend, is_drafter=is_drafter)
    plan = assembly.plan(backend, is_drafter=is_drafter)
    runner, sampler, draft_loop = assembly.build(backend, plan)
    if runner.adapters:
        if not runner.adapters.room:
            raise ModelError(f"--lora-memory of {plan.adapter_bytes} bytes has room for no adapter")
        runner.adapters.share_sources()
    quantization = "int8" if reader.is_int8 else None
    numerics = numerics_id(
        family.config, digests, vocabulary, backend, cache_dtype=options.cache_dtype, quantization=quantization
    )
    group.require_same(numerics=numerics)
    backend.hardware += f", on each of {group.size} ranks" * (group.size > 1)
    dtype = sizing.CACHE_DTYPES[options.cache_dtype]
    layouts = {
        kind: RecordLayout(kind, family.config, plan.cache, backend.page_shape, dtype, group.size) for kind in Kind
    }
    return Model(
        checkpoint=checkpoint,
        vocabulary=vocabulary,
        backend=backend,
        family=family,
        placements=reader.placements,
        network=network,
        runner=runner,
        sampler=sampler,
        draft_loop=draft_loop,
        copier=PageCopier(backend, runner.cache, layouts),
        pages=runner.pages,
        options=options,
        plan=plan,
        quantization=reader.quantization,
        numerics_id=numerics,
    )


def _require_same_start(checkpoint: Checkpoint, options: ModelOptions, backend: Backend) -> None:
    """Raises unless all ranks have the same config and options, without which they would record different programs."""
    limits = "max_rows", "max_logit_rows", "max_context", "cache_bytes", "cache_fraction", "head_bytes"
    names = *limits, "cache_dtype", "quantize", "adapter_bytes", "expects_adapters", "max_adapter_rank"
    config = hashlib.sha256((checkpoint.folder / "config.json").read_bytes()).hexdigest()[:16]
    backend.group.require_same(
        kernels=backend.numerics, config=config, **{name: getattr(options, name) for name in names}
    )


def checked(model: Model) -> Model:
    """Checks row invariance, if the options ask for that. The other ranks only repeat rank 0's passes."""
    options = model.options
    if not options.check_invariance or options.group.rank:
        return model
    find = partial(find_variance, model.runner, model.sampler, model.pages, model.backend.proof_tokens)
    variance = find()
    if not variance and model.runner.adapters and model.backend.kind != "cpu":
        variance = find(EMPTY_ADAPTER)  # beside an adapter, a GPU's rows go through other kernels
    if not variance:
        return model
    if not options.allow_inexact:
        raise ModelError(
            f"it is not row-invariant on {model.backend.hardware}: {variance}. Drafting and batching could change "
            "tokens; --allow-inexact serves it anyway"
        )
    return replace(model, inexact=True, numerics_id=f"{model.numerics_id}-inexact")
