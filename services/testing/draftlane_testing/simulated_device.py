"""A real target, whose device computes nothing and takes a set time over each call.

Like a GPU, it starts a queued call the moment that the one before ends, whatever the host is doing.
"""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import typer

from draftlane.cli.options import with_option_groups
from draftlane.cli.services import ServiceOptions, serve
from draftlane_runtime.backend.cpu.kernels import CpuBackend
from draftlane_runtime.backend.interface import Call, Fetched
from draftlane_runtime.model import Model
from draftlane_target.service import TargetService

PASS_MS = 6.0
_FIRST_WORD = 300  # the ids below it are bytes and control tokens


class SimulatedDevice(CpuBackend):
    def __init__(self, pass_ms: float, vocabulary_size: int) -> None:
        super().__init__(threads=1)
        self._pass_ms = pass_ms
        self._num_words = vocabulary_size - _FIRST_WORD
        self._free_at = 0.0
        self._num_calls = 0

    def submit(self, call: Call) -> Callable[[], Fetched]:
        ends_at = self._free_at = max(time.monotonic(), self._free_at) + self._pass_ms / 1000
        self._num_calls += 1
        token = _FIRST_WORD + self._num_calls % self._num_words

        def result() -> Fetched:
            _sleep_until(ends_at)
            self.busy_ms += self._pass_ms
            return Fetched([np.full(tuple(tensor.shape), token, np.int32) for tensor in call.fetch], self._pass_ms)

        return result

    def wait(self) -> None:
        _sleep_until(self._free_at)

    def run(self, call: Call) -> Fetched:
        return self.submit(call)()


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


def on_simulated_device(model: Model, pass_ms: float) -> Model:
    backend = model.runner.inputs.backend = SimulatedDevice(pass_ms, model.runner.config.vocabulary_size)
    return replace(model, backend=backend)


class SimulatedTarget(TargetService):
    def __init__(self, model: Model) -> None:
        super().__init__(on_simulated_device(model, PASS_MS))


def main(options: ServiceOptions, model: str = "", listen: str = "127.0.0.1:50051") -> None:
    serve("target", "draftlane_testing.simulated_device:SimulatedTarget", model, listen, options)


if __name__ == "__main__":
    typer.run(with_option_groups(main))
