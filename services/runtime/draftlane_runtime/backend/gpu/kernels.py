"""The GPU back end: its tensors, and its calls."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from draftlane_runtime.backend.gpu import attention, experts
from draftlane_runtime.backend.gpu.device import Device
from draftlane_runtime.backend.gpu.program import GpuProgram
from draftlane_runtime.backend.gpu.source import source_digest
from draftlane_runtime.backend.gpu.tilings import Tilings
from draftlane_runtime.backend.gpu.weights import Tiled, quantize, tile
from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import Backend, Call, Fetched, Matrix, round_up
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.cache.pages import PAGE_TOKENS

_ROW_ALIGNMENT = 16  # elements; Triton widens its loads only over addresses that it knows to be aligned


class GpuBackend(Backend):
    cache_dtypes = "fp16", "bf16", "fp32"

    def __init__(self, device: Device, group: Group | None = None) -> None:
        super().__init__(group or Group())
        self.device = device
        self.tilings = Tilings(device)
        self.kind = device.kind
        self.hardware = device.name
        self.device_id = device.uuid
        self.proof_tokens = device.proof_tokens
        self.default_rows = device.default_rows
        # The compilers choose the order within a tile. Their output is no name for it: that differs with every shape.
        self.numerics = f"{device.kind} kernels {source_digest()} triton {triton.__version__} {device.compiler}"
        self._wait_for_last: Callable[[], object] = lambda: None

    @property
    def refused_tilings(self) -> list[str]:
        return [name for name, is_same in self.tilings.same_bits.items() if not is_same]

    def spare_bytes(self) -> int:
        return self.device.spare_bytes()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device.place)

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False
    ) -> Matrix:
        weight = quantize(weight) if int8 and isinstance(weight, Tensor) else weight
        return tile(weight, bias, self.device.place, gated=gated)

    def stack(self, matrices: Sequence[Matrix]) -> Sequence[Matrix]:
        return experts.stack([each for each in matrices if isinstance(each, Tiled)])

    def blank_matrix(self, outputs: int, inputs: int) -> Matrix:
        return self.pack(self.zeros(1, dtype=torch.bfloat16).expand(outputs, inputs))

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
        """Queues a call.

        Only pinned memory is copied without waiting, so this uses torch's pool of it, which knows when each piece is
        free.
        """
        self.announce(call)
        upload = torch.frombuffer(call.upload, dtype=torch.int32)
        is_pinned = self.device.place.type == "cuda"
        upload = upload.pin_memory() if is_pinned else upload
        copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=is_pinned) for each in call.fetch]

        def work() -> None:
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

    def wait(self) -> None:
        self._wait_for_last()
