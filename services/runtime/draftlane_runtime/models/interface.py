"""What a model family gives the runtime, and what it gets from it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor

from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import Backend, CacheView, Matrix, Norm, Program, TapTensors
from draftlane_runtime.cache.spec import AttentionSpec, CacheSpec
from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.rope import Rope


def require_positive(key: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ModelError(f"{key} in config.json must be a whole number above 0, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    cache_specs: tuple[CacheSpec, ...]  # one for each layer
    norm_epsilon: float
    ropes: tuple[Rope, ...]  # likewise by layer
    max_context: int
    scaled_context: int = 0  # a longer context that rope scaling reaches, and that is served only on request
    settings: Mapping[str, object] = field(default_factory=dict)  # a family's own that decide bits, for the numerics id

    @property
    def longest_context(self) -> int:
        return max(self.max_context, self.scaled_context)

    def attention_spec(self, layer: int) -> AttentionSpec:
        spec = self.cache_specs[layer]
        assert isinstance(spec, AttentionSpec)
        return spec

    def with_settings(self, **settings: object) -> "ModelConfig":
        return replace(self, settings={**self.settings, **settings})


@dataclass(frozen=True, kw_only=True)
class StoredExperts:
    """A layer's experts. A checkpoint has tensors for each, or one stack for each matrix of all."""

    name: str
    parts: tuple[str, ...]  # the names of an expert's own gate, if it has one, and of its up and its down
    count: int
    inputs: int
    width: int
    has_biases: bool = False
    # An interleaved stack has each gate output before its up output, and is transposed unless it is quantized.
    stacking: Literal["plain", "perhaps transposed", "interleaved"] = "plain"

    @property
    def is_gated(self) -> bool:
        return len(self.parts) == 3


class WeightReader(Protocol):
    """A checkpoint's tensors, in the backend's layout. Each can be read once, and its shape is checked."""

    @property
    def group(self) -> Group: ...

    def has(self, name: str) -> bool: ...

    def norm(self, name: str, width: int, *, bias: bool = False) -> Norm: ...

    def discard(self, *prefixes: str) -> None:
        """Tensors that transformers ignores too."""

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Reads a tensor as it is stored."""

    def number(self, name: str) -> float:
        """Reads a tensor of one value, which programs take as a constant."""

    def tie(self, embedding: str, head: str) -> None:
        """Is told that the config ties these two tensors, before either is read."""

    def place(self, values: Tensor) -> Tensor:
        """Puts the values on the device, in fp32."""

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Sequence[range] = (),
        whole: bool = False,
        exact: bool = False,
    ) -> Matrix:
        """The named layers, which share their input, as one matrix.

        A rank gets its share of the outputs, unless `rows` says which it wants, in what order, or every rank is to have
        it `whole`. An `exact` one is small, and decides much, so we never quantize it.
        """

    def experts(self, stored: StoredExperts) -> tuple[Sequence[Matrix], Sequence[Matrix]]:
        """Reads the experts' first matrices and their down matrices."""

    def written_out(self, name: str, outputs: int, inputs: int) -> Tensor:
        """Reads a whole layer's weight as floats, even if it is quantized."""

    def stack(self, weights: Tensor) -> Sequence[Matrix]:
        """Packs [matrices, outputs, inputs] for expert_matmul. We never quantize them."""

    def transposed(self, name: str, outputs: int, inputs: int, rows: Sequence[range] = ()) -> Matrix: ...


@dataclass(frozen=True, kw_only=True)
class TapRecording:
    """A pass whose taps are all early runs `logit_rows`. One with a late tap runs these two programs in its place."""

    tensors: TapTensors
    late_rows: Program  # on every row
    late_logit_rows: Program


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Where a network records its forward pass, once, to be replayed for every batch."""

    backend: Backend
    max_rows: int
    all_rows: Program  # runs first, on every row
    logit_rows: Program  # then on those that need logits
    tokens: Tensor
    positions: Tensor
    wanted: Tensor  # for each row of logits, its row of the pass
    caches: Sequence[CacheView]  # by layer
    logits: Tensor
    taps: TapRecording | None
    buffers: dict[object, Tensor]  # of activations, which the recordings of one network share


class Network(Protocol):
    @property
    def num_blocks(self) -> int:
        """The layers, as its checkpoint counts them. There is a tap on each one's input, and one on the output."""

    @property
    def first_late_tap(self) -> int:
        """The first tap on something that a row computes only if it needs logits."""

    def record(self, config: ModelConfig, recording: Recording) -> None: ...


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """Where a checkpoint keeps the tensors of its multi-token prediction layer."""

    root: str  # of them all
    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    final_norm: str


class Family(ABC):
    """A family of models. The registry finds each subclass in a module of this package."""

    model_type: ClassVar[str]  # as in config.json
    architecture: ClassVar[str]
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {}  # settings, with the only values that the family implements
    serves: ClassVar[tuple[str, ...]] = ()  # settings that other families refuse, and that it reads
    config_type: ClassVar[str] = ""  # if transformers knows its config under another model_type
    copied_class: ClassVar[str] = ""  # in auto_map, if its makers publish the code that transformers has too

    config: ModelConfig

    @abstractmethod
    def __init__(self, source: Any, max_context: int | None = None) -> None:
        """Reads a transformers config, for a service with that context.

        Raises ModelError for any setting that the family lacks.
        """

    @abstractmethod
    def load(self, reader: WeightReader) -> Network: ...
