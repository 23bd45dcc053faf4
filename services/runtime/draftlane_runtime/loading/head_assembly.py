"""Puts a stored head on a device, and later the versions that a learner makes of it."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from draftlane_proto.fusion import Fusion
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.cache.spec import CacheSize
from draftlane_runtime.errors import ModelError
from draftlane_runtime.heads.runner import HeadRunner, RecordedHead, head_inputs
from draftlane_runtime.heads.weights import with_weights
from draftlane_runtime.loading import sizing
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.order import wait_for_turn_to_size
from draftlane_runtime.loading.reader import Tensors
from draftlane_runtime.loading.stored_head import HeadReader, SharedMatrices, StoredHead, read_token_ids
from draftlane_runtime.model import Loaded, MemoryPlan, ModelOptions


@dataclass(frozen=True, kw_only=True)
class Head(Loaded):
    runner: HeadRunner
    fusion: Fusion
    fusion_weights: bytes
    stored: StoredHead
    shared: SharedMatrices
    digest: str  # of its weights


def assemble_head(stored: StoredHead, options: ModelOptions, backend: Backend, progress: Progress) -> Head:
    """Reads a head's weights, sizes its cache, and records its programs."""
    head = stored.config
    config = head.family.config
    shared = SharedMatrices()
    reader = HeadReader(
        stored.arranged(stored.tensors),
        backend,
        quantize=options.quantize,
        shared=shared,
        format_=stored.format_,
        total_bytes=stored.size_bytes,
        progress=progress,
    )
    reader.require_room()
    fusion, fusion_weights = with_weights(stored.fusion, stored.read_fusion_matrix(reader))
    network = stored.read_network(reader)
    reader.require_all_read()
    token_ids = read_token_ids(head, stored.tensors.get("d2t"))
    dtype = sizing.CACHE_DTYPES[options.cache_dtype]

    def build(on: Backend, plan: MemoryPlan) -> HeadRunner:
        if plan.max_rows < (least := max(2, head.block.size if head.block else 0)):
            raise ModelError(f"it needs --max-rows of at least {least}")
        inputs = head_inputs(on, plan.max_rows, stored.max_context, config)
        ends = stored.vocabulary.eos_token_ids
        return HeadRunner(head, network, inputs, plan.cache, dtype, token_ids=token_ids, eos_token_ids=ends)

    wait_for_turn_to_size(options.start_up_folder, backend, is_drafter=True)
    sizer = sizing.Sizer(
        options=options,
        backend=backend,
        config=config,
        max_context=stored.max_context,
        kinds=CacheSize(0),
        is_drafter=True,
    )
    plan = sizer.plan(build)
    runner = build(backend, plan)
    return Head(
        checkpoint=stored.checkpoint,
        vocabulary=stored.vocabulary,
        backend=backend,
        runner=runner,
        pages=runner.pages,
        options=options,
        plan=plan,
        quantization=reader.quantization,
        fusion=fusion,
        fusion_weights=fusion_weights,
        stored=stored,
        shared=shared,
        digest=_digest_of(reader),
    )


def load_version(head: Head, version: Mapping[str, Tensor]) -> RecordedHead:
    """Records the head again, with these tensors in place of its own. No call may be running."""
    for name, tensor in version.items():
        if not tensor.isfinite().all():
            raise ModelError(f"tensor {name} is not finite")
    stored = head.stored
    own: Tensors = {name: tensor.contiguous for name, tensor in version.items()}
    tensors = stored.tensors | own
    changed = stored.arranged(own).keys()
    with head.backend.apart():
        reader = HeadReader(
            stored.arranged(tensors), head.backend, quantize=head.options.quantize, shared=head.shared, changed=changed
        )
        network = stored.read_network(reader)
        if unused := changed & reader.unread.keys():
            raise ModelError(f"it holds {min(unused)}, which no version of this head may change")
        return head.runner.record_another(network, read_token_ids(stored.config, tensors.get("d2t")))


def _digest_of(reader: HeadReader) -> str:
    """Names the tensors that have been read, alike on every device. Only a GPU reads the scales of inputs."""
    names = sorted(name for name in reader.placements.tensor_names if not name.endswith("input_scale"))
    return hashlib.sha256(json.dumps([(name, reader.digests.whole[name]) for name in names]).encode()).hexdigest()
