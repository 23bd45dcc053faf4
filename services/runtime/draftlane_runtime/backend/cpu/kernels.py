"""The CPU back end: programs that are replayed in one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftlane_runtime import _kernels
from draftlane_runtime.backend.cpu.arena import Arena
from draftlane_runtime.backend.cpu.packing import BF16_SETS, DTYPES, Packed, Packer, pointer
from draftlane_runtime.backend.interface import (
    Backend,
    BatchTensors,
    CacheView,
    HostDeviceBuffer,
    Launch,
    Matrix,
    Norm,
    Program,
    round_up,
)
from draftlane_runtime.cache.pages import PAGE_TOKENS, pages_for
from draftlane_runtime.errors import ModelError
from draftlane_runtime.machine import crowded_cores_id, processor_name, spare_memory_bytes, usable_threads


def instruction_sets(arithmetic: str = "fp32") -> list[str]:
    """Those that this processor can do the arithmetic with, fastest first."""
    return [name for name in _kernels.instruction_sets() if arithmetic != "fp32" or name not in BF16_SETS]


def has_bf16_instructions() -> bool:
    return instruction_sets("bf16")[0] in BF16_SETS


class CpuBackend(Backend):
    """A thread pool and an instruction set, neither of which changes any bit of a result, and an arithmetic."""

    kind = "cpu"
    cache_dtypes = "fp16", "fp32"
    proof_tokens = PAGE_TOKENS + 2

    def __init__(
        self, threads: int | None = None, instruction_set: str | None = None, arithmetic: str = "fp32"
    ) -> None:
        """`arithmetic` is fp32, bf16, or for a model that need not be exact, the fastest."""
        if arithmetic == "fastest":
            arithmetic = "bf16" if (instruction_set or instruction_sets("bf16")[0]) in BF16_SETS else "fp32"
        self.arithmetic, supported = arithmetic, instruction_sets(arithmetic)
        self.instruction_set = instruction_set or supported[0]
        if self.instruction_set not in supported:
            cause = f"this processor runs {self.arithmetic} arithmetic with {', '.join(supported)}"
            raise ModelError(f"{cause}, not {instruction_set}")
        threads, suffix = threads or usable_threads(), " bf16" * (self.arithmetic == "bf16")
        self.numerics = f"cpu kernels {_kernels.KERNEL_VERSION} noise {_kernels.NOISE_VERSION}{suffix}"
        self.hardware = f"{processor_name()}, {self.instruction_set}{suffix}, {threads} threads"
        self.device_id = crowded_cores_id(threads)
        self.pool = _kernels.create_pool(threads)
        self._arena = Arena()

    def spare_bytes(self) -> int:
        return spare_memory_bytes()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(*shape, dtype=dtype)

    def buffer(self, *shape: int) -> HostDeviceBuffer:
        return HostDeviceBuffer(words := self.zeros(*shape, dtype=torch.int32), words)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False) -> Matrix:
        packer = Packer(self.pool, self._arena, self.arithmetic == "bf16", self.instruction_set)
        return packer.pack(weight, bias, gated=gated, int8=int8)

    def activations(self, rows: int, width: int, feeding: Matrix | None = None) -> Tensor:
        # Room for a matmul's last panel, and a line more, or a power-of-two width puts all rows in one cache set.
        stride = round_up(width, _kernels.PANEL) + _kernels.GROUP
        return self.zeros(rows, stride, dtype=torch.float32)[:, :width]

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, PAGE_TOKENS * round_up(head_dim, _kernels.GROUP)

    def program(self, max_rows: int, count: Tensor) -> Program:
        return _CpuProgram(self, max_rows, count)

    def copy(self, source: Tensor, destination: Tensor) -> None:
        destination.numpy()[:] = source.numpy()  # torch would leave its own threads spinning beside ours

    def run(self, launches: Sequence[Launch], send: HostDeviceBuffer, fetch: HostDeviceBuffer | None = None) -> None:
        for program, _ in launches:
            assert isinstance(program, _CpuProgram)
            program.run()


def _cache_fields(cache: CacheView) -> tuple[int, ...]:
    layer = cache.pages.data_ptr(), DTYPES[cache.pages.dtype], cache.pages.shape[1], cache.head_dim
    tables = cache.page_tables.data_ptr(), pages_for(cache.max_context)
    return *layer, *tables, *map(pointer, (cache.lanes, cache.positions, cache.extra_pages))


class _CpuProgram(Program):
    def __init__(self, kernels: CpuBackend, max_rows: int, count: Tensor) -> None:
        instruction_set = _kernels.instruction_sets().index(kernels.instruction_set)
        self._program = _kernels.create_program(kernels.pool, instruction_set, max_rows)
        self._max_rows, self._count = max_rows, count.numpy()
        self._kept: list[object] = [kernels]  # the native side holds only addresses

    def seal(self) -> None:
        """Recording has allocated all."""

    def run(self) -> None:
        _kernels.run(self._program, self._count.item(0))

    def _address(self, tensor: Tensor | None) -> int:
        self._kept.append(tensor)
        return pointer(tensor)

    def _rows(self, x: Tensor, width: int = 0) -> tuple[int, int]:
        if x.dtype != torch.float32 or x.shape[0] < self._max_rows or x.stride(1) != 1 or x.stride(0) < width:
            raise ValueError(f"{x.dtype} {tuple(x.shape)} cannot hold {self._max_rows} fp32 rows of {width}")
        return self._address(x), x.stride(0)

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, *, add: bool = False) -> None:
        assert isinstance(table, Packed)
        self._kept.append(table)
        tensors = self._address(tokens), *self._rows(out, table.inputs)
        _kernels.embed(self._program, table.fields, *tensors, add)

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        width = x.shape[1]
        _kernels.gather(self._program, *self._rows(x), self._address(indices), *self._rows(out, width), width)

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor, *, add: bool = False, gelu: bool = False) -> None:
        assert isinstance(weight, Packed)
        self._kept.append(weight)
        width = weight.panels * (_kernels.GROUP if weight.gated else _kernels.PANEL)
        epilogue = (
            _kernels.SWIGLU if weight.gated else _kernels.GELU if gelu else _kernels.ADD if add else _kernels.STORE
        )
        tensors = self._address(weight.bias), *self._rows(x, weight.inputs), *self._rows(out, width)
        _kernels.matmul(self._program, weight.fields, *tensors, epilogue)

    def norm(self, x: Tensor, norm: Norm, epsilon: float, out: Tensor) -> None:
        tensors = *self._rows(x), self._address(norm.weight), self._address(norm.bias), *self._rows(out, x.shape[1])
        _kernels.norm(self._program, *tensors, len(norm.weight), x.shape[1] // len(norm.weight), epsilon)

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = torch.empty(self._max_rows, 2 * len(frequencies), dtype=torch.float32)
        _kernels.angles(self._program, *map(self._address, (positions, frequencies, out)), len(frequencies), scale)
        return out

    def rotate_store(self, qkv: Tensor, angles: Tensor, heads: int, cache: CacheView) -> None:
        self._kept.append(cache)
        _kernels.rotate_store(self._program, _cache_fields(cache), *self._rows(qkv), self._address(angles), heads)

    def attention(self, qkv: Tensor, heads: int, cache: CacheView, window: int | None, out: Tensor) -> None:
        self._kept.append(cache)
        tensors = *self._rows(qkv), *self._rows(out, heads * cache.head_dim)
        _kernels.attention(self._program, _cache_fields(cache), *tensors, heads, window or 0, cache.head_dim**-0.5)

    def sample(self, logits: Tensor, inputs: BatchTensors, bans: Tensor, results: Tensor, trace: Tensor | None) -> None:
        tables = (inputs.draw_lanes, inputs.draw_positions, inputs.settings, inputs.heap)
        addresses = map(self._address, (*tables, results, bans))
        _kernels.sample(
            self._program, *self._rows(logits), logits.shape[1], *addresses, len(bans), self._address(trace)
        )

    def advance(self, inputs: BatchTensors, results: Tensor, drafts: Tensor, doubt: float, decay: float) -> None:
        tables = (
            *(inputs.row_count, inputs.logit_count, inputs.tokens, inputs.lanes, inputs.positions, inputs.wanted),
            *(inputs.draw_lanes, inputs.draw_positions, inputs.settings, inputs.chains, inputs.heap),
        )
        addresses = map(self._address, (*tables, results, drafts))
        _kernels.advance(self._program, *addresses, doubt, decay)
