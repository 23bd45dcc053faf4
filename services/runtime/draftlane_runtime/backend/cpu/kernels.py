"""The CPU back end: programs that are replayed in one native call."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_runtime import _kernels
from draftlane_runtime.backend.cpu.arena import Arena
from draftlane_runtime.backend.cpu.overwriting import Overwriter
from draftlane_runtime.backend.cpu.packing import BF16_SETS, Packed, Packer, blank_matrix, write_outputs
from draftlane_runtime.backend.cpu.program import CpuProgram, row_stride
from draftlane_runtime.backend.group import Group, Ranks
from draftlane_runtime.backend.interface import Backend, Call, Copy, Fetched, Matrix, Program, round_up
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.errors import ModelError
from draftlane_runtime.machine import crowded_cores_id, processor_name, spare_memory_bytes, usable_threads


def instruction_sets() -> list[str]:
    """The instruction sets that this processor has, fastest first."""
    return _kernels.instruction_sets()


def has_bf16_instructions() -> bool:
    return instruction_sets()[0] in BF16_SETS


class CpuBackend(Backend):
    """A thread pool and an instruction set, neither of which changes any bit of a result, and an arithmetic."""

    kind = "cpu"
    cache_dtypes = "fp8", "fp16", "fp32"
    proof_tokens = PAGE_TOKENS + 2

    def __init__(
        self,
        threads: int | None = None,
        instruction_set: str | None = None,
        arithmetic: str = "auto",
        group: Group | None = None,
    ) -> None:
        """`arithmetic` is fp32, bf16, auto for bf16 where the weights are, or if no bit matters, the fastest."""
        super().__init__(group or Group())
        self.instruction_set = instruction_set or instruction_sets()[0]
        if self.instruction_set not in instruction_sets():
            raise ModelError(f"this processor has {', '.join(instruction_sets())}, not {instruction_set}")
        fastest = "bf16" if self.instruction_set in BF16_SETS else "fp32"
        self._arithmetic = fastest if arithmetic == "fastest" else arithmetic
        self._threads = threads = threads or max(1, usable_threads() // self.group.local_size)
        self._used: set[str] = set()  # the arithmetics of the matrices so far
        self._describe()
        self.device_id = crowded_cores_id(threads * self.group.local_size)
        self.pool = _kernels.create_pool(threads)
        self._arena = Arena()
        self._overwriter = Overwriter(self._arena)
        self._queue = ThreadPoolExecutor(1, "passes")
        self._last_submitted: Future[Any] | None = None

    def spare_bytes(self) -> int:
        return spare_memory_bytes() // self.group.local_size

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(*shape, dtype=dtype)

    @contextmanager
    def apart(self) -> Iterator[None]:
        lasting = self._arena
        self._arena = Arena()
        try:
            with super().apart():
                yield
        finally:
            self._arena = lasting

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False
    ) -> Matrix:
        return self._pack(weight, bias, self._arena.zeros, gated=gated, int8=int8)

    def overwrite(self, matrix: Matrix, weight: Tensor | Quantized, bias: Tensor | None, *, int8: bool) -> None:
        assert isinstance(matrix, Packed)
        self._overwriter.overwrite(matrix, partial(self._pack, weight, bias, gated=matrix.gated, int8=int8))

    def _pack(
        self,
        weight: Tensor | Quantized,
        bias: Tensor | None,
        allocate: Callable[..., Tensor],
        *,
        gated: bool,
        int8: bool,
    ) -> Packed:
        arithmetic = "int8" if int8 else self._arithmetic
        if arithmetic == "auto":
            arithmetic = "bf16" if weight.dtype == torch.bfloat16 else "fp32"
        self._used.add("quantized" if int8 or isinstance(weight, Quantized) else arithmetic)
        self._describe()
        return Packer(self.pool, allocate, self.instruction_set).pack(weight, bias, gated=gated, arithmetic=arithmetic)

    @property
    def numerics(self) -> str:
        bf16 = " bf16" * ("bf16" in self._used)
        quantized = f" quantized {_kernels.QUANTIZED_VERSION}" * ("quantized" in self._used)
        return f"cpu kernels {_kernels.KERNEL_VERSION} noise {_kernels.NOISE_VERSION}{bf16}{quantized}"

    def _describe(self) -> None:
        bf16 = " bf16" * ("bf16" in self._used)
        self.hardware = f"{processor_name()}, {self.instruction_set}{bf16}, {self._threads} threads"

    def blank_matrix(self, outputs: int, inputs: int) -> Matrix:
        return blank_matrix(self._arena, outputs, inputs)

    def write_outputs(self, matrix: Matrix, first: int, weights: NDArray[Any]) -> None:
        write_outputs(matrix, first, weights)

    def activations(self, rows: int, width: int, feeding: Matrix | None = None) -> Tensor:
        return self.zeros(rows, row_stride(width), dtype=torch.float32)[:, :width]

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, PAGE_TOKENS * round_up(head_dim, _kernels.GROUP)

    def new_program(self, max_rows: int, count: Tensor) -> Program:
        return CpuProgram(
            self.pool, self.instruction_set, self.scratch, group=self.group, max_rows=max_rows, count=count
        )

    def submit(self, call: Call) -> Callable[[], Fetched]:
        self._last_submitted = self._queue.submit(self._bind(call))
        return self._last_submitted.result

    def copy_out(self, copies: Sequence[Copy]) -> Callable[[], object]:
        return self._copy([(each.host, each.device.numpy()) for each in copies])

    def copy_in(self, copies: Sequence[Copy]) -> Callable[[], object]:
        return self._copy([(each.device.numpy(), each.host) for each in copies])

    def _copy(self, pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]]) -> Callable[[], object]:
        """Copies with NumPy. torch would wake its threads, which then spin on our cores."""

        def run() -> None:
            for destination, source in pairs:
                destination[...] = source

        self._last_submitted = self._queue.submit(run)
        return self._last_submitted.result

    def wait(self) -> None:
        if self._last_submitted:
            wait([self._last_submitted])
            self._last_submitted = None

    def run(self, call: Call) -> Fetched:
        """Runs the call on the caller's thread, which saves waking another."""
        self.wait()
        return self._bind(call)()

    def _bind(self, call: Call) -> Callable[[], Fetched]:
        """Does now all that can be done before the call's turn, since the cores are idle between calls."""
        self.announce(call)
        programs = [each for each, rows in call.launches if rows and isinstance(each, CpuProgram)]
        natives = tuple([each.native for each in programs])
        is_shared = isinstance(self.group, Ranks)
        destination = call.destination.data_ptr()
        views = [tensor.numpy() for tensor in call.fetch]

        def run() -> Fetched:
            device_ms = _kernels.run(() if is_shared else natives, destination, call.upload)
            if is_shared:
                started = time.perf_counter()
                for program in programs:
                    program.run_with_ranks()
                device_ms = (time.perf_counter() - started) * 1000
            self.busy_ms += device_ms
            # A NumPy copy would let go of the GIL.
            return Fetched(
                [np.frombuffer(bytes(view.data), view.dtype).reshape(view.shape) for view in views], device_ms
            )

        return run
