"""Reads a checkpoint's tensors into the backend's layout, one at a time, so that loading needs little extra memory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from draftlane_runtime.backend.interface import WEIGHT_DTYPES, Backend, Matrix, Norm
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.hub import Progress

_BUFFERS = "rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"  # constants that older checkpoints store


Tensors = dict[str, Callable[[], Tensor]]
"""By name, what reads each."""


def list_tensors(files: Sequence[Path]) -> Tensors:
    def read(file: Path, name: str) -> Tensor:
        # Opened anew for each tensor: pages read through a mapping count as our memory until it is closed.
        with safe_open(file, "pt") as tensors:
            return cast(Tensor, tensors.get_tensor(name))

    listed: Tensors = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            listed |= {name: partial(read, file, name) for name in tensors.keys()}  # noqa: SIM118
    return listed


class CheckpointReader:
    def __init__(self, tensors: Tensors, total_bytes: int, backend: Backend, progress: Progress, *, int8: bool) -> None:
        self.unread = tensors
        self.digests: dict[str, str] = {}  # by name, each tensor's dtype, shape and a hash of its bytes
        self._backend, self._int8 = backend, int8
        self._progress = progress
        self._read_bytes, self._total_bytes = 0, total_bytes

    def has(self, name: str) -> bool:
        return name in self.unread

    def require_all_read(self) -> None:
        if unused := [name for name in self.unread if not name.endswith(_BUFFERS)]:
            raise ModelError(f"its weights hold {min(unused)}, which this architecture does not use")

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self.unread:
            raise ModelError(f"its weights have no tensor {name}")
        tensor = self.unread.pop(name)()
        if tensor.dtype not in WEIGHT_DTYPES:
            raise ModelError(f"tensor {name} is {tensor.dtype}; only bfloat16, float16 and float32 are supported")
        if tensor.shape != shape:
            raise ModelError(f"tensor {name} has shape {tuple(tensor.shape)}, where the config implies {shape}")
        self.digests[name] = (
            f"{tensor.dtype} {shape} {xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy().data)}"
        )
        self._read_bytes += tensor.nbytes
        self._progress("loading", self._read_bytes, self._total_bytes)
        return tensor

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._backend.pack(weight, bias, gated=gated, int8=self._int8)

    def norm(self, name: str, width: int, *, bias: bool = False) -> Norm:
        parts = ("weight", "bias") if bias else ("weight",)
        return Norm(*(self._backend.vector(self.tensor(f"{name}.{part}", width).float()) for part in parts))

    def transposed(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A linear layer as GPT-2 stores it."""
        weight, bias = self.tensor(f"{name}.weight", inputs, outputs), self.tensor(f"{name}.bias", outputs)
        return self.pack(weight.T, bias)

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        """Packs the named layers, which share their input, as one matrix."""
        weights = [self.tensor(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        biases = torch.cat([self.tensor(f"{name}.bias", width) for name, width in outputs.items()]) if bias else None
        return self.pack(torch.cat(weights) if len(weights) > 1 else weights[0], biases, gated=gated)
