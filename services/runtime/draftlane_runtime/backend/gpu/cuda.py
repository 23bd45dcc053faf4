"""An NVIDIA GPU. Kept thin, since no test without one can reach it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from draftlane_runtime.backend.gpu.device import Device, Work
from draftlane_runtime.backend.interface import WEIGHT_DTYPES
from draftlane_runtime.errors import DeviceLostError, ModelError


class CudaDevice(Device):
    dtypes = WEIGHT_DTYPES
    proof_tokens = 600  # attention's splits come round again at 512

    def __init__(self, index: int) -> None:
        self.place = torch.device("cuda", index)
        try:
            torch.cuda.set_device(self.place)
            gpu = torch.cuda.get_device_properties(self.place)
        except RuntimeError as error:
            raise ModelError(f"cannot use cuda:{index}: {str(error).splitlines()[0]}") from error
        self.kind, self.name, self.uuid = f"sm{gpu.major}{gpu.minor}", gpu.name, str(gpu.uuid)
        if torch.version.hip or gpu.major < 8:
            raise ModelError(f"{gpu.name} is not an NVIDIA GPU of compute capability 8.0 or later: give --device cpu")

    def spare_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.place)[0]

    def capture(self, work: Work) -> Work:
        with self.turn():
            work()  # compiles and loads the kernels, which must not happen during capture
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay

    @contextmanager
    def turn(self) -> Iterator[None]:
        torch.cuda.set_device(self.place)  # each thread has its own
        try:
            yield
            torch.cuda.current_stream().synchronize()
        except torch.AcceleratorError as error:
            raise DeviceLostError(f"{self.name} failed: {str(error).splitlines()[0]}") from error
