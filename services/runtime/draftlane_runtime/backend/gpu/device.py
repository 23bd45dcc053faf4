"""Where the GPU kernels run. All that needs CUDA itself is behind this, in cuda.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

Work = Callable[[], None]


class Device(ABC):
    kind: str
    name: str
    compiler: str  # the versions of what turns a kernel into instructions
    uuid = ""
    place: torch.device
    architecture: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # that one program may use
    proof_tokens: int
    default_rows: int

    @abstractmethod
    def spare_bytes(self) -> int: ...

    @abstractmethod
    def capture(self, work: Work) -> Work:
        """Returns what repeats the launches that `work` makes, and keeps their tensors alive. It may run them too."""

    @abstractmethod
    def queue(self, work: Work) -> Callable[[], float]:
        """Queues `work`, which makes launches and copies.

        Returns a function that waits for them, and gives their milliseconds.
        """
