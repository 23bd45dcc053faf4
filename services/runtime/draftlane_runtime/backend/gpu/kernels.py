"""The GPU's tensors, and programs that are replayed as one graph for each bucket of rows."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from draftlane_runtime.backend.gpu import advance, attention, matmul, rotary, rowwise, sample
from draftlane_runtime.backend.gpu.device import Device, Work
from draftlane_runtime.backend.gpu.launch import Op, bucket_for, buckets
from draftlane_runtime.backend.interface import (
    Backend,
    BatchTensors,
    CacheView,
    HostDeviceBuffer,
    Launch,
    Matrix,
    Norm,
    Program,
    quantize,
    round_up,
)
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.errors import ModelError

KERNEL_VERSION = 1  # raise it with any change to a kernel's bits, its tile sizes and warps included
_ROW_ALIGNMENT = 16  # elements; Triton widens its loads only over addresses that it knows to be aligned


class GpuBackend(Backend):
    cache_dtypes = "fp16", "bf16", "fp32"

    def __init__(self, device: Device) -> None:
        self.device = device
        self.kind, self.hardware, self.proof_tokens = device.kind, device.name, device.proof_tokens
        self.device_id = device.uuid
        # Triton chooses the order within a tile, so its version decides bits too.
        self.numerics = f"{device.kind} kernels {KERNEL_VERSION} triton {triton.__version__}"
        self._scratch: dict[tuple[int, ...], Tensor] = {}

    def spare_bytes(self) -> int:
        return self.device.spare_bytes()

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point and dtype not in self.device.dtypes:
            raise ModelError(f"{self.hardware} cannot compute in {dtype}")
        return torch.zeros(shape, dtype=dtype, device=self.device.place)

    def scratch(self, *shape: int) -> Tensor:
        """fp32 that holds nothing between operations, so every layer shares it."""
        if shape not in self._scratch:
            self._scratch[shape] = self.zeros(*shape, dtype=torch.float32)
        return self._scratch[shape]

    def buffer(self, *shape: int) -> HostDeviceBuffer:
        host = torch.zeros(shape, dtype=torch.int32, pin_memory=self.device.place.type == "cuda")
        return HostDeviceBuffer(host, self.zeros(*shape, dtype=torch.int32))

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False, int8: bool = False) -> Matrix:
        """As [outputs, inputs], padded with zeros to whole tiles. Each gate output is followed by its up output."""
        if gated:
            weight, bias = _interleave(weight), None if bias is None else _interleave(bias)
        dtype, (weight, scales) = weight.dtype, quantize(weight) if int8 else (weight, None)
        data = self.zeros(*matmul.padded_shape(weight), dtype=weight.dtype)
        data[: weight.shape[0], : weight.shape[1]] = weight
        padding = 0, len(data) - len(weight)
        bias, scales = (None if each is None else self.vector(pad(each.float(), padding)) for each in (bias, scales))
        return Matrix(data, dtype, bias, scales, gated)

    def activations(self, rows: int, width: int, feeding: Matrix | None = None) -> Tensor:
        dtype = feeding.dtype if feeding else torch.float32
        return self.zeros(rows, round_up(width, _ROW_ALIGNMENT), dtype=dtype)[:, :width]

    def page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, PAGE_TOKENS, attention.padded_dim(head_dim)

    def program(self, max_rows: int, count: Tensor) -> Program:
        return GpuProgram(self, max_rows, count)

    def run(self, launches: Sequence[Launch], send: HostDeviceBuffer, fetch: HostDeviceBuffer | None = None) -> None:
        with self.device.turn():
            send.device.copy_(send.host, non_blocking=True)
            for program, rows in launches:
                assert isinstance(program, GpuProgram)
                if rows:
                    program.replay(rows)
            if fetch:
                fetch.host.copy_(fetch.device, non_blocking=True)


def _interleave(stacked: Tensor) -> Tensor:
    return torch.stack(stacked.chunk(2), 1).flatten(0, 1)


class GpuProgram(Program):
    def __init__(self, kernels: GpuBackend, max_rows: int, count: Tensor) -> None:
        self.ops: list[Op] = []
        self._kernels, self._max_rows, self._count = kernels, max_rows, count
        self._buckets = buckets(max_rows)
        self._graphs: dict[int, Work] = {}
        self._query_tiles: Tensor | None = None

    def seal(self) -> None:
        """The count is still zero on the device, so whatever capturing runs computes nothing."""
        for bucket in self._buckets:
            self._graphs[bucket] = self._kernels.device.capture(partial(_launch, self.ops, bucket))

    def replay(self, most_rows: int) -> None:
        self._graphs[bucket_for(most_rows, self._buckets)]()

    def embed(self, table: Matrix, tokens: Tensor, out: Tensor, *, add: bool = False) -> None:
        self.ops.append(rowwise.gather(self._count, table.data, tokens, out, table.scales, add))

    def gather(self, x: Tensor, indices: Tensor, out: Tensor) -> None:
        self.ops.append(rowwise.gather(self._count, x, indices, out))

    def matmul(self, x: Tensor, weight: Matrix, out: Tensor, *, add: bool = False, gelu: bool = False) -> None:
        self.ops += matmul.multiply(self._count, x, weight, out, add, gelu, self._kernels.scratch)

    def norm(self, x: Tensor, norm: Norm, epsilon: float, out: Tensor) -> None:
        self.ops.append(rowwise.normalise(self._count, x, norm, epsilon, out))

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._kernels.zeros(self._max_rows, 2 * len(frequencies), dtype=torch.float32)
        self.ops.append(rotary.angles(self._count, positions, frequencies, scale, out))
        return out

    def rotate_store(self, qkv: Tensor, angles: Tensor, heads: int, cache: CacheView) -> None:
        self.ops.append(rotary.rotate_store(self._count, qkv, angles, heads, cache))

    def attention(self, qkv: Tensor, heads: int, cache: CacheView, window: int | None, out: Tensor) -> None:
        if self._query_tiles is None:  # the same for every layer
            self._query_tiles = self._kernels.zeros(self._max_rows + 2, dtype=torch.int32)
            self.ops.append(attention.plan(self._count, heads, cache, self._query_tiles))
        scratch = self._kernels.scratch
        self.ops += attention.attend(self._count, qkv, heads, cache, window, self._query_tiles, out, scratch)

    def sample(self, logits: Tensor, inputs: BatchTensors, bans: Tensor, results: Tensor, trace: Tensor | None) -> None:
        scratch = self._kernels.scratch(2, len(logits), logits.stride(0))
        self.ops.append(sample.sample(logits, inputs, bans, results, trace, scratch))

    def advance(self, inputs: BatchTensors, results: Tensor, drafts: Tensor, doubt: float, decay: float) -> None:
        self.ops.append(advance.advance(inputs, results, drafts, doubt, decay))


def _launch(ops: Iterable[Op], bucket: int) -> None:
    for op in ops:
        op.launch(bucket)
