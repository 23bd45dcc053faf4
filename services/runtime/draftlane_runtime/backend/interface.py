"""What a back end gives the runner and the sampler: tensors, and programs that are recorded once and replayed."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_runtime.backend.adapters import AdapterTensors, Source
from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.cache.spec import DeltaSpec

WEIGHT_DTYPES = torch.bfloat16, torch.float16, torch.float32
MOST_ROWS = 8192  # of a pass
FP8_CODES = torch.int8  # an 8-bit cache holds the bits of E4M3, with no scale. Older GPUs have no such type.


def round_up(count: int, unit: int) -> int:
    return count + -count % unit


def share_widths(width: int, bounds: Sequence[int], rank: int) -> tuple[int, int]:
    """The number of this rank's columns, and of the widest rank's. See own_columns."""
    widths = [(end - start) * (width // bounds[-1]) for start, end in pairwise(bounds)]
    return widths[rank], max(widths)


@dataclass(frozen=True)
class Matrix:
    """A linear layer, in its back end's layout. A gated one has two products for each output: see Curve."""

    data: Tensor
    dtype: torch.dtype  # the checkpoint's
    bias: Tensor | None = None  # fp32
    gated: bool = False
    source: Source | None = None  # if adapters may change it
    # If it is a rank's part:
    whole_outputs: int = 0  # the rows of the whole weight
    bounds: tuple[int, ...] = ()  # as in Group, if its result is gathered at once
    # If it is quantized, these are as in Quantized:
    scales: Tensor | None = None
    zeros: Tensor | None = None
    factors: Tensor | None = None
    order: Tensor | None = None
    group: int = 0

    @property
    def nbytes(self) -> int:
        tensors = self.data, self.scales, self.zeros, self.factors, self.order
        return sum(each.nbytes for each in tensors if each is not None)


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with a bias a layer norm."""

    weight: Tensor  # an RMS norm's may be [parts, width], with a row for each part of its input
    bias: Tensor | None = None


class QueryScales(NamedTuple):
    values: Tensor  # one for each `period` positions
    period: int


class HeadNorms(NamedTuple):
    """RMS norms on each head, before it is rotated."""

    query: Norm
    key: Norm | None  # None if the layer has no keys of its own
    epsilon: float


class Activation(IntEnum):
    IDENTITY, SIGMOID, SILU = range(3)


class Curve(IntEnum):
    """What a matmul does to its products."""

    PLAIN = 0  # nothing, or if the matrix is gated, silu(gate) * up
    GELU = 1  # gelu(x), or gelu(gate) * up
    SQUARED_RELU = 2  # only if it is not gated
    CLAMPED = 3  # only if it is: gate * sigmoid(CLAMPED_SLOPE * gate) * (up + 1), once both are cut at CLAMPED_LIMIT


# These are in csrc/epilogue.h too.
CLAMPED_SLOPE = 1.702
CLAMPED_LIMIT = 7.0


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits choose experts. Each gets a share of their softmax, or else its own sigmoid."""

    per_row: int
    scales: Tensor  # for each expert, on its final share
    sigmoid: bool = False
    biases: Tensor | None = None  # added to the sigmoids, only to rank them
    normalise: bool = True  # the chosen shares are divided by their sum and `epsilon`
    epsilon: float = 0.0
    # The experts are cut into equal groups, and only those of the best groups are chosen from. A group ranks by its
    # best expert, or with sigmoids by the sum of its best two.
    groups: int = 1
    kept_groups: int = 1


class Choices(NamedTuple):
    experts: Tensor  # int32 [rows, per_row], best first
    weights: Tensor  # likewise
    counts: Tensor  # [experts]: how many rows chose each
    lists: Tensor  # which those are, as the back end keeps them


@dataclass(frozen=True, kw_only=True)
class CacheView:
    """One layer of the KV cache, and where each row of the pass belongs in it."""

    pages: Tensor  # [pages, *page_shape], or for rows [pages, PAGE_TOKENS, width]
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # all that its specification lists; `pages` is one
    head_dim: int
    max_context: int
    page_tables: Tensor  # int32, end to end. A recurrent layer's have -1 for a page with no state.
    lanes: Tensor  # [rows]: where the row's page table starts. A lane's rows are adjacent, at consecutive positions.
    first_lane: int = 0  # the tables that start before this are branches', whose rows follow their lane's
    positions: Tensor  # [rows]
    # [rows]: -1, or where in the lists there is a count and then that many more pages to write the row to. Those
    # belong to branches that leave this lane within the row's page.
    extra_pages: Tensor | None = None
    page_lists: Tensor | None = None

    def of(self, part: str) -> "CacheView":
        return replace(self, pages=self.parts[part])


@dataclass(frozen=True, kw_only=True)
class BatchTensors:
    """The int32 tables on the device that say what a call is to do. InputBatch says what each holds."""

    row_count: Tensor
    logit_count: Tensor
    draw_count: Tensor
    tokens: Tensor
    lanes: Tensor
    positions: Tensor
    extra_pages: Tensor
    wanted: Tensor
    draw_lanes: Tensor
    draw_positions: Tensor
    settings: Tensor
    chains: Tensor
    results: Tensor
    words: Tensor
    max_logit_rows: int


@dataclass(frozen=True, kw_only=True)
class TapTensors:
    """Where a pass leaves the residual stream for fusions. Each of a fusion's taps has a slot, and a matrix with it."""

    count: Tensor  # the pass's rows, or 0 if none has a fusion
    row_fusions: Tensor  # [rows]: the first slot of the row's fusion, or -1
    slots: Tensor  # int32 [slots * 5]: the layer or -1, and its fusion's first slot, TapNorm, epsilon and taps
    inputs: Tensor  # [slots * rows, width]
    sums: Tensor  # [rows, width]: of the slots' products
    mean_squares: Tensor  # [rows, 1]: summed over the row's taps


class Program(ABC):
    """A list of operations that is recorded once, and replayed for each pass.

    Each method records an operation on the first rows of its tensors: as many as the program's count cell holds when it
    runs. The caller must keep the values in index tensors in range.
    """

    adapters: AdapterTensors | None = None
    """If this is set before recording, a matmul of a matrix with a source adds each row's own adapter's product.

    That comes after the bias and before the curve. A row with no adapter has the bits that it has in any program.
    """

    @abstractmethod
    def copy_words(self, words: Tensor) -> None:
        """Copies runs of words.

        Each row is (source, destination, length), in a list that starts at words[1]. No copy depends on another.
        """

    @abstractmethod
    def copy_pages(self, pages: Tensor, pairs: Tensor) -> None:
        """Copies pages in every layer of [layers, pages, ...]. Each row is (source, destination), and they take effect
        in order.
        """

    @abstractmethod
    def store_tokens(self, inputs: BatchTensors, token_pages: Tensor) -> None:
        """Writes each row's token to its place in `token_pages`, as its keys are written to the cache.

        First a token of -1 - n becomes the one that was last sampled in row n, or 0 if there was none.
        """

    @abstractmethod
    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, *, add: bool = False) -> None: ...

    @abstractmethod
    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def matmul(
        self, x: Tensor, weight: Matrix, out: Tensor, *, add: bool = False, curve: Curve = Curve.PLAIN
    ) -> None: ...

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> None: ...

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Replaces x with cap * tanh(x / cap)."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation, out: Tensor) -> None:
        """Computes x * activation(gates). `out` may be `x`, and `gates` may have one column for all."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, epsilon: float, out: Tensor, *, add: bool = False) -> None:
        """Normalises each part of a row that is as long as the weight by itself.

        `out` may be `x`. Only an RMS norm can be added to `out`.
        """

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """Returns the tensor that will hold each row's rotary cosines and sines."""

    @abstractmethod
    def rotate_store(
        self,
        qkv: Tensor,
        angles: Tensor,
        heads: int,
        cache: CacheView,
        query_scales: QueryScales | None = None,
        *,
        norms: HeadNorms | None = None,
        stores: bool = True,
    ) -> None:
        """Rotates and scales the queries in `qkv`, and writes its rotated keys and its values to the cache. Only the
        queries can be read from `qkv` afterwards. A head's dimensions past the width of `angles` are not rotated.

        Unless it `stores`, there are only queries.
        """

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        heads: int,
        cache: CacheView,
        window: int | None,
        out: Tensor,
        last_keys: Tensor | None = None,
        *,
        sinks: Tensor | None = None,
    ) -> None:
        """Attends to the cached keys.

        `last_keys` gives each row, in place of its own position, the one that it sees up to, and that the window counts
        back from. It is the same for all of a lane's rows. `sinks` gives each head one more score, which has no value.
        """

    @abstractmethod
    def rotate(self, x: Tensor, angles: Tensor, out: Tensor, *, interleaved: bool) -> None:
        """Rotates each part of a row that is as wide as `angles`. `out` may not be `x`.

        A pair is two neighbours if they are `interleaved`, and otherwise one from each half.
        """

    @abstractmethod
    def latent_attention(
        self, queries: Tensor, rotary_queries: Tensor, heads: int, cache: CacheView, scale: float, out: Tensor
    ) -> None:
        """Attends to cached rows that all heads share. Each is a latent, and then a rotated key.

        A score is the product of a query with the latent, plus that of its rotary query with the key, times `scale`.
        The latent is the value too.
        """

    @abstractmethod
    def store_rows(self, x: Tensor, cache: CacheView) -> None:
        """Rounds `x` in place to the cache's dtype, and writes the rows whose pages have a state.

        So a row is the same to later ones whether they read it from the pass or from the cache.
        """

    @abstractmethod
    def convolve(
        self, x: Tensor, cache: CacheView, taps: Tensor, bias: Tensor | None, out: Tensor, *, silu: bool = False
    ) -> None:
        """Convolves each channel by itself, once `x` is stored. The last of `taps` is for the row itself."""

    @abstractmethod
    def delta_gates(self, x: Tensor, rates: Tensor, biases: Tensor, out: Tensor) -> None:
        """Computes the strengths, sigmoid(b), and the decays, exp(-rate * softplus(a + bias)).

        `x` has each head's b, and then each head's a. If it has no b, that softplus is the strength, as in Mamba.
        """

    @abstractmethod
    def delta_rule(
        self, x: Tensor, cache: CacheView, spec: DeltaSpec, out: Tensor, skips: Tensor | None = None
    ) -> None:
        """Applies the delta rule to rows of queries, keys, values and gates, once all but the queries are stored.

        Each update decays a head's state, and moves what that gives for its key towards its value, by its strength.
        If the spec does not erase, it only adds the value for that key. `out` gets what the state then gives for the
        row's query, plus the row's value times its head's entry in `skips`.

        It works in chunks of one page. A row is computed from the state at the end of the page before, and from the
        earlier updates in its own, so its sums are the same in a prompt and in decoding.
        """

    @abstractmethod
    def route(self, logits: Tensor, rule: Routing) -> Choices:
        """Returns the tensors that will hold each row's choices. A tie goes to the lower index.

        The choices must be mixed before the next are made.
        """

    @abstractmethod
    def choose_all(self, experts: int) -> Choices:
        """Returns choices in which every row has every expert, in order. They last for the pass, and are never mixed.

        With them, expert_matmul multiplies each head by a matrix of its own.
        """

    @abstractmethod
    def expert_matmul(
        self,
        x: Tensor,
        choices: Choices,
        stack: Sequence[Matrix],
        out: Tensor,
        *,
        by_slot: bool,
        curve: Curve = Curve.PLAIN,
    ) -> None:
        """A row of `out` has its experts' results side by side, as a row of `x` has their inputs if it is `by_slot`.
        An expert that no row has chosen is not read."""

    @abstractmethod
    def mix(self, x: Tensor, choices: Choices, out: Tensor, *, add: bool) -> None:
        """The weighted sum of results that lie side by side, in that order."""

    @abstractmethod
    def own_columns(self, out: Tensor, bounds: tuple[int, ...]) -> Tensor:
        """Returns where this rank puts its part of `out`, for all_gather.

        If `out` is several runs of the width that the bounds end with, the rank has its part of each.
        """

    @abstractmethod
    def all_gather(self, out: Tensor, bounds: tuple[int, ...], *, add: bool = False) -> None: ...

    @abstractmethod
    def embed_shared(self, table: Matrix, tokens: Tensor, out: Tensor) -> None:
        """Looks up embeddings in a table that the ranks share.

        Each row comes from the rank whose part has its token.
        """

    @abstractmethod
    def tap(self, x: Tensor, layer: int, taps: TapTensors) -> None:
        """Copies `x` to the inputs of this layer's slots. It runs only in `with_taps`.

        Rows of other fusions get zeros, so that every slot's product can go into the same sums. Layer 0 clears those
        sums.
        """

    @abstractmethod
    def narrow(self, taps: TapTensors, out: Tensor) -> None:
        """The finished features, as the bits of bf16 in a contiguous int16 [rows, width]."""

    @abstractmethod
    def widen(self, words: Tensor, start: Tensor, out: Tensor) -> None:
        """Widens rows of bf16 that lie end to end, from words[start[0]] on."""

    @abstractmethod
    def expand(self, x: Tensor, columns: Tensor, out: Tensor) -> None:
        """Sets out[row, i] to x[row, columns[i]], or to minus infinity where that column is -1."""

    @abstractmethod
    def convolve_blocks(
        self, x: Tensor, bases: Tensor, changes: Tensor, block_size: int, out: Tensor, *, add: bool = False
    ) -> None:
        """Convolves each channel by itself, within blocks of rows. `out` may not be `x`.

        `bases` is [taps, width], and its first tap is for the row itself. A row of `changes` is added to that row's
        taps. For each tap in turn, it has one value for each equal group of channels.
        """

    @abstractmethod
    def keep_best(self, x: Tensor, count: int) -> None:
        """Replaces all but each row's `count` greatest distinct values with minus infinity."""

    @abstractmethod
    def sample(
        self, logits: Tensor, inputs: BatchTensors, token_pages: Tensor, bans: Tensor, trace: Tensor | None
    ) -> None:
        """Leaves the logits unchanged. Penalties read `token_pages`. `bans` are what `min_tokens` holds back.

        `trace` is int32, shaped like the logits. Unless a row is greedy, it gets a 1 for each token that was kept.
        """

    @abstractmethod
    def advance(
        self,
        inputs: BatchTensors,
        drafts: Tensor,
        doubt: float,
        decay: float,
        *,
        confidences: Tensor | None = None,
        carried: Tensor | None = None,
    ) -> None:
        """Adds each sampled row's token to its chain, and rewrites the inputs for a pass over the chains that go on.

        A draft's own chance is the sigmoid of its row of `confidences`, or else 1 - doubt * exp(-decay * margin).
        `drafts` holds (token, chance, runner-up), and the token after a chain's last is -1. `carried` is three more
        int32 tables of max_logit_rows: a chain's last row, a value that it keeps, and one that rises with each draft.
        """

    @abstractmethod
    def seal(self) -> None:
        """Ends the recording. After it, running the program allocates nothing."""

    @abstractmethod
    def with_taps(self) -> "Program":
        """The program to run in place of this one while the taps' count is not 0. This one must be sealed."""


Launch = tuple[Program, int]
"""A program, and the most rows that its count cell can hold by then."""


class Call(NamedTuple):
    """One copy to the device, the programs in order, and copies back."""

    upload: "array[int]"
    destination: Tensor  # it goes to the start of this
    launches: Sequence[Launch]
    fetch: Sequence[Tensor] = ()  # each is contiguous


class Copy(NamedTuple):
    """The same bytes on the device and on the host. Both have one shape, and the host's are contiguous."""

    device: Tensor
    host: NDArray[Any]


class Fetched(NamedTuple):
    arrays: Sequence[NDArray[Any]]
    device_ms: float


class Backend(ABC):
    """One device, for one caller at a time. Any thread may wait for a call that has been submitted."""

    kind: str  # devices of one kind give the same bits
    hardware: str  # for people
    device_id: str  # as in Info
    cache_dtypes: Sequence[str]
    proof_tokens: int  # enough to cross every tile and split of a kernel, as far as start-up can afford
    # The sizes that a pass may have by default, largest first: its rows, and how many of those may have logits.
    pass_sizes: Sequence[tuple[int, int]] = ((256, MOST_ROWS),)
    headroom_bytes = 0  # that must stay free once all is allocated
    busy_ms = 0.0  # in all calls so far

    def __init__(self, group: Group) -> None:
        self.group = group
        self.programs = list[Program]()
        self.announce: Callable[[Call], None] = lambda call: None  # to the other ranks: see mirror.py
        self.notify: Callable[[Sequence[int]], None] = lambda words: None  # likewise, of what is no call
        self._scratch: dict[tuple[object, ...], Tensor] = {}

    @property
    @abstractmethod
    def numerics(self) -> str:
        """The versions of all that decides the bits besides `kind`, once the programs are recorded."""

    @property
    def refused_tilings(self) -> list[str]:
        """Faster ways to compute that are not used, since on this device they failed their trial."""
        return []

    @abstractmethod
    def spare_bytes(self) -> int: ...

    def rehearse(self, build: Callable[["Backend"], object]) -> int:
        """Returns the memory that `build` would take on this back end, and takes none.

        It is 0 where memory is taken only as it is first written, and so follows the load.
        """
        return 0

    @abstractmethod
    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False
    ) -> Matrix:
        """Packs a weight of [outputs, inputs] for the kernels.

        If it is gated, the gate's outputs come first, and then as many for up. `int8` quantizes a weight that is not
        quantized already.
        """

    @abstractmethod
    def overwrite(self, matrix: Matrix, weight: Tensor | Quantized, bias: Tensor | None, *, int8: bool) -> None:
        """Packs other values of the same form into a matrix, so that every recorded program computes with those.

        No call may be running. The device never holds both versions.
        """

    def stack(self, matrices: Sequence[Matrix]) -> Sequence[Matrix]:
        """Stacks the matrices of a layer's experts, and returns one for each."""
        return matrices

    @abstractmethod
    def blank_matrix(self, outputs: int, inputs: int) -> Matrix:
        """A matrix of bf16 zeros, for `write_outputs` to fill."""

    @abstractmethod
    def write_outputs(self, matrix: Matrix, first: int, weights: NDArray[Any]) -> None:
        """Writes some outputs' weights, given as the bits of bf16 [outputs, inputs].

        It allocates nothing on the device, and any thread may call it.
        """

    @abstractmethod
    def activations(self, rows: int, width: int, feeding: Matrix | None = None) -> Tensor:
        """[rows, width], in fp32 unless the back end wants the input of that matrix narrower."""

    @abstractmethod
    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]: ...

    @abstractmethod
    def new_program(self, max_rows: int, count: Tensor) -> Program: ...

    @contextmanager
    def apart(self) -> Iterator[None]:
        """What is packed and recorded in the block is freed once its owner lets go of it. Only for a lone rank."""
        num_programs = len(self.programs)
        try:
            yield
        finally:
            del self.programs[num_programs:]

    def program(self, max_rows: int, count: Tensor) -> Program:
        self.programs.append(self.new_program(max_rows, count))
        return self.programs[-1]

    @abstractmethod
    def submit(self, call: Call) -> Callable[[], Fetched]:
        """The device starts it once the calls before it are done. Returns what waits for it, to be called once."""

    @abstractmethod
    def wait(self) -> None:
        """Waits until every call is done."""

    @abstractmethod
    def copy_out(self, copies: Sequence[Copy]) -> Callable[[], object]:
        """Copies to the host, in order with the calls. Returns what waits for that, to be called once."""

    @abstractmethod
    def copy_in(self, copies: Sequence[Copy]) -> Callable[[], object]:
        """Copies to the device, in order with the calls. Returns what waits for that."""

    def run(self, call: Call) -> Fetched:
        return self.submit(call)()

    def vector(self, values: Tensor) -> Tensor:
        return self.zeros(*values.shape, dtype=values.dtype).copy_(values)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32, name: str = "") -> Tensor:
        """A buffer that every layer shares. It keeps nothing from one use of that name and shape to the next."""
        if (key := (name, dtype, *shape)) not in self._scratch:
            self._scratch[key] = self.zeros(*shape, dtype=dtype)
        return self._scratch[key]
