"""The GPU back end: its tensors, and its calls."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftlane_runtime.backend.gpu import attention, experts
from draftlane_runtime.backend.gpu.device import Device
from draftlane_runtime.backend.gpu.dry import DryDevice
from draftlane_runtime.backend.gpu.program import GpuProgram
from draftlane_runtime.backend.gpu.source import source_digest
from draftlane_runtime.backend.gpu.tilings import Tilings
from draftlane_runtime.backend.gpu.weights import TENSOR_FIELDS, Tiled, quantize, tile
from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import Backend, Call, Copy, Fetched, Matrix, round_up
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.cache.pages import PAGE_TOKENS

_ROW_ALIGNMENT = 16  # elements; Triton widens its loads only over addresses that it knows to be aligned
# torch's allocator rounds a tensor up to the first of these, or from _LARGE_BYTES on to the second.
_BLOCK_BYTES = 512, 2**21
_LARGE_BYTES = 10 * 2**20


class GpuBackend(Backend):
    cache_dtypes = "fp8", "fp16", "bf16", "fp32"

    def __init__(self, device: Device, group: Group | None = None) -> None:
        super().__init__(group or Group())
        self.device = device
        self.tilings = Tilings(device)
        self.kind = device.kind
        self.hardware = device.name
        self.device_id = device.uuid
        self.proof_tokens = device.proof_tokens
        self.pass_sizes = device.pass_sizes
        self.headroom_bytes = device.overheads.headroom
        self._allocated_bytes = 0  # apart from the model's own matrices
        self._wait_for_last: Callable[[], object] = lambda: None

    @property
    def numerics(self) -> str:
        # The compilers choose the order within a tile. Their output is no name for it: that differs with every shape.
        unrounded = sorted(name for name, is_near in self.tilings.near_enough.items() if not is_near)
        return " without ".join([f"{self.kind} kernels {self._source_digest} {self.device.compiler}", *unrounded])

    @cached_property
    def _source_digest(self) -> str:
        return source_digest()

    @property
    def refused_tilings(self) -> list[str]:
        verdicts = self.tilings.same_bits | self.tilings.near_enough
        return [name for name, has_passed in verdicts.items() if not has_passed]

    def spare_bytes(self) -> int:
        return self.device.spare_bytes()

    def rehearse(self, build: Callable[[Backend], object]) -> int:
        """The tilings get their trials on this device now, since one that is refused may need more memory."""
        dry = GpuBackend(DryDevice.like(self.device), self.group)
        dry.tilings = self.tilings
        build(dry)
        overheads = self.device.overheads
        launches = sum(program.num_launches for program in dry.programs if isinstance(program, GpuProgram))
        outside = overheads.kernels + launches * overheads.each_launch + overheads.ranks * (self.group.size > 1)
        return dry._allocated_bytes + outside

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._counted(torch.zeros(shape, dtype=dtype, device=self.device.place))

    def _counted(self, tensor: Tensor) -> Tensor:
        self._allocated_bytes += round_up(tensor.nbytes, _BLOCK_BYTES[tensor.nbytes >= _LARGE_BYTES])
        return tensor

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False
    ) -> Matrix:
        weight = quantize(weight) if int8 and isinstance(weight, Tensor) else weight
        return tile(weight, bias, self.device.place, gated=gated)

    def overwrite(self, matrix: Matrix, weight: Tensor | Quantized, bias: Tensor | None, *, int8: bool) -> None:
        weight = quantize(weight) if int8 and isinstance(weight, Tensor) else weight
        on_host = tile(weight, bias, torch.device("cpu"), gated=matrix.gated)

        def work() -> None:
            for name in TENSOR_FIELDS:
                if (values := getattr(on_host, name)) is not None:
                    getattr(matrix, name).copy_(values)

        self.device.queue(work)()

    def stack(self, matrices: Sequence[Matrix]) -> Sequence[Matrix]:
        return experts.stack([each for each in matrices if isinstance(each, Tiled)])

    def blank_matrix(self, outputs: int, inputs: int) -> Matrix:
        zeros = self.zeros(1, dtype=torch.bfloat16).expand(outputs, inputs)
        matrix = tile(zeros, None, self.device.place, gated=False)
        self._counted(matrix.data)
        return replace(matrix, is_blank=True)

    def write_outputs(self, matrix: Matrix, first: int, weights: NDArray[Any]) -> None:
        """Padded here, since torch would make a strided copy through a new tensor on the device."""
        padded = torch.from_numpy(np.pad(weights, [(0, 0), (0, matrix.data.shape[1] - weights.shape[1])]))
        place = matrix.data[first : first + len(weights)].view(torch.int16)

        def work() -> None:
            place.copy_(padded)

        self.device.queue(work)()

    def activations(self, rows: int, width: int, feeding: Matrix | None = None) -> Tensor:
        dtype = feeding.dtype if feeding else torch.float32
        return self.zeros(rows, round_up(width, _ROW_ALIGNMENT), dtype=dtype)[:, :width]

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, PAGE_TOKENS, attention.padded_dim(head_dim)

    def new_program(self, max_rows: int, count: Tensor) -> GpuProgram:
        return GpuProgram(self.device, self.tilings, self.scratch, group=self.group, max_rows=max_rows, count=count)

    def submit(self, call: Call) -> Callable[[], Fetched]:
        self.announce(call)
        copies: list[Tensor] = []

        def work() -> None:
            words = torch.frombuffer(call.upload, dtype=torch.int32)
            upload = self.device.host_buffer(words).copy_(words)
            copies.extend(map(self.device.host_buffer, call.fetch))
            call.destination[: len(upload)].copy_(upload, non_blocking=True)
            for program, rows in call.launches:
                assert isinstance(program, GpuProgram)
                if rows:
                    program.replay(rows)
            for copy, tensor in zip(copies, call.fetch, strict=True):
                copy.copy_(tensor, non_blocking=True)

        wait = self._wait_for_last = self.device.queue(work)

        def result() -> Fetched:
            device_ms = wait()
            self.busy_ms += device_ms
            return Fetched([copy.numpy() for copy in copies], device_ms)

        return result

    def copy_out(self, copies: Sequence[Copy]) -> Callable[[], object]:
        buffers: list[Tensor] = []

        def work() -> None:
            for each in copies:
                buffers.append(self.device.host_buffer(each.device))
                buffers[-1].copy_(each.device, non_blocking=True)

        wait = self.device.queue(work)

        def finish() -> None:
            wait()
            for each, buffer in zip(copies, buffers, strict=True):
                each.host[...] = buffer.numpy()

        return finish

    def copy_in(self, copies: Sequence[Copy]) -> Callable[[], object]:
        def work() -> None:
            for each in copies:
                buffer = self.device.host_buffer(each.device)
                buffer.numpy()[...] = each.host
                each.device.copy_(buffer, non_blocking=True)

        return self.device.queue(work)

    def wait(self) -> None:
        self._wait_for_last()
