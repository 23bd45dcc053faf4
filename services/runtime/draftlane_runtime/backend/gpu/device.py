"""Where the GPU kernels run. All that needs CUDA itself is behind this, in cuda.py."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from draftlane_runtime.machine import processor_name, spare_memory_bytes

Work = Callable[[], None]


class Device(ABC):
    kind: str
    name: str
    uuid = ""
    place: torch.device
    dtypes: Sequence[torch.dtype]
    proof_tokens: int

    @abstractmethod
    def spare_bytes(self) -> int: ...

    @abstractmethod
    def capture(self, work: Work) -> Work:
        """Returns what repeats the launches that `work` makes. It may run them too."""

    @abstractmethod
    def turn(self) -> AbstractContextManager[None]:
        """Work may be queued inside, from any thread, and is done on leaving."""


class Interpreter(Device):
    """Triton's interpreter, which TRITON_INTERPRET=1 selects: the same kernels on the CPU, slowly, for tests."""

    kind = "interpreter"
    name = f"Triton's interpreter on {processor_name()}"
    place = torch.device("cpu")
    dtypes = torch.float16, torch.float32  # it multiplies bf16 wrongly
    proof_tokens = 8

    def __init__(self) -> None:
        interpreter.InterpreterBuilder.create_dot = _dot_row_by_row

    def spare_bytes(self) -> int:
        return min(spare_memory_bytes(), 2**28)  # unlike the CPU's cache, this one is resident from the start

    def capture(self, work: Work) -> Work:
        return work

    @contextmanager
    def turn(self) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"):  # NumPy's, about infinities in lanes that are masked anyway
            yield


def _dot_row_by_row(builder: object, left: Any, right: Any, total: Any, *precision: object) -> Any:
    """The interpreter's own is a BLAS call, which rounds a tile's last rows unlike its first. Tensor cores do not."""
    operands = (np.ascontiguousarray(each.data, total.data.dtype) for each in (left, right))
    return interpreter.TensorHandle(np.einsum("ik,kj->ij", *operands) + total.data, total.dtype.scalar)
