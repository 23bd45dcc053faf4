"""A loaded model, with all that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool
from draftlane_runtime.cache.spec import CacheSize
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.loading.checkpoint import Checkpoint
from draftlane_runtime.loading.placements import Placements
from draftlane_runtime.loading.tokenizer import Vocabulary
from draftlane_runtime.models.interface import Family, Network
from draftlane_runtime.paged_runner import PagedRunner
from draftlane_runtime.records.copier import PageCopier
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    revision: str | None = None
    device: str = "auto"
    device_rank: int = 0
    max_rows: int | None = None  # by the device if None, like the next
    max_logit_rows: int | None = None
    max_context: int | None = None  # the model's own if None
    cache_bytes: int | None = None
    cache_fraction: float | None = None  # of the memory that weights and passes leave, if `cache_bytes` is None
    cache_dtype: str = "fp16"
    quantize: str | None = None  # "int8", or "auto" for int8 on a CPU
    prefix_cache: bool = True
    host_cache_bytes: int | None = 0  # for a target's evicted pages; by the device if None
    disk_cache: str | None = None  # a folder
    disk_cache_bytes: int = 32 * 2**30
    disk_cache_seconds: float = 24 * 3600  # that a file lasts after its last use
    threads: int | None = None
    instruction_set: str | None = None
    cpu_arithmetic: str = "auto"  # see CpuBackend
    check_invariance: bool = False
    allow_inexact: bool = False
    head_bytes: int | None = 0  # that a target reserves for fusions; by the model if None
    adapter_bytes: int | None = 0  # that a target keeps adapters in; by the device if None
    expects_adapters: bool = False  # then a GPU has some memory for them by default, as a CPU always has
    max_adapter_rank: int = 64
    weights_folders: Sequence[str] = ()  # within which a target may be told to read new weights
    target_model: str | None = None  # that a head was made for, like the next
    target_revision: str | None = None
    max_versions: int = 8  # that a head keeps loaded
    group: Group = field(default_factory=Group)  # the ranks that it is spread over
    start_up_folder: str | None = None  # see loading/order.py


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """How a service divides the memory that its weights leave."""

    max_rows: int
    max_logit_rows: int
    num_taps: int
    cache: CacheSize
    adapter_bytes: int = 0
    working_bytes: int = 0  # all that is neither weights nor cache
    cache_bytes: int = 0
    spare_bytes: int = 0

    def shortfall(self, max_context: int) -> str | None:
        """Says what to change, if the cache cannot hold one lane of this length."""
        if self.cache.count_lanes(max_context):
            return None
        return (
            f"its cache holds {self.cache.pages * PAGE_TOKENS:,} tokens, and its context is {max_context:,}: "
            "lower --max-context or --max-rows, or raise --kv-cache-fraction or --tensor-parallel-size"
        )


@dataclass(frozen=True, kw_only=True)
class Loaded:
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    backend: Backend
    runner: PagedRunner
    pages: PagePool
    options: ModelOptions
    plan: MemoryPlan
    quantization: str  # for people; empty if there is none


@dataclass(frozen=True, kw_only=True)
class Model(Loaded):
    family: Family
    placements: Placements
    network: Network
    runner: ModelRunner
    sampler: Sampler
    draft_loop: DraftLoop
    copier: PageCopier
    numerics_id: str
    inexact: bool = False  # it failed its check of row invariance
