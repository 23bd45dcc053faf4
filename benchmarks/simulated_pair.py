"""A real target and a real head, each on a simulated device, which takes a set time and computes next to nothing.

A token's successor follows from the token and its position, so the head can be right at a set rate.
"""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import typer
from numpy.typing import NDArray

from draftlane.cli.options import with_option_groups
from draftlane.cli.services import ServiceOptions, serve
from draftlane_drafter.head_service import HeadService
from draftlane_runtime.backend.batch import CHAIN, InputBatch
from draftlane_runtime.backend.cpu.kernels import CpuBackend
from draftlane_runtime.backend.interface import Call, Fetched
from draftlane_runtime.loading.head_assembly import Head
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.load import load_drafter, load_model
from draftlane_runtime.model import Loaded, ModelOptions
from draftlane_target.service import TargetService

PASS_MS = 6.0
HOLD_MS = 1.2
_ACCEPTANCE = 0.755  # which gives 3.64 tokens a round from seven drafts
_FIRST_WORD = 300  # the ids below it are bytes and control tokens
_SPIN_SECONDS = 0.0003  # CUDA spins while it waits. Sleeping for most of the wait leaves the core to other processes.

AnyLoaded = TypeVar("AnyLoaded", bound=Loaded)


class _Device(CpuBackend):
    def __init__(self, inputs: InputBatch, vocabulary_size: int) -> None:
        super().__init__(threads=1)
        self._starts = inputs.starts
        self._num_words = vocabulary_size - _FIRST_WORD
        self._free_at = 0.0

    def submit(self, call: Call) -> Callable[[], Fetched]:
        ms = self._time_of(call)
        ends_at = self._free_at = max(time.monotonic(), self._free_at) + ms / 1000

        def result() -> Fetched:
            arrays = self._answer(call)
            _wait_until(ends_at)
            return Fetched(arrays, ms)

        return result

    def wait(self) -> None:
        _wait_until(self._free_at)

    def run(self, call: Call) -> Fetched:
        return self.submit(call)()

    def _time_of(self, call: Call) -> float:
        raise NotImplementedError

    def _answer(self, call: Call) -> list[NDArray[Any]]:
        raise NotImplementedError

    def _table(self, call: Call, name: str) -> NDArray[np.int32]:
        """What the call writes to one of the device's tables."""
        words = np.frombuffer(call.upload, np.int32)
        for source, destination, length in words[words[1] :].reshape(-1, 3).tolist():
            if destination == self._starts[name]:
                return words[source : source + length]
        return words[:0]

    def _successor(self, token: Any, position: Any) -> Any:
        return _FIRST_WORD + (token * 31 + position * position // 3) % self._num_words


class _TargetDevice(_Device):
    """Making features takes no time of its own, since it is a part of PASS_MS."""

    def _time_of(self, call: Call) -> float:
        return 0.0 if call.fetch and call.fetch[0].element_size() == 2 else PASS_MS

    def _answer(self, call: Call) -> list[NDArray[Any]]:
        arrays = [tensor.numpy() for tensor in call.fetch]
        if arrays and self._time_of(call):
            wanted = self._table(call, "wanted")
            arrays[0][:, 0] = self._successor(*(self._table(call, name)[wanted] for name in ("tokens", "positions")))
        return arrays


class _HeadDevice(_Device):
    _generator = random.Random(0)

    def _time_of(self, call: Call) -> float:
        return HOLD_MS

    def _answer(self, call: Call) -> list[NDArray[Any]]:
        drafts = np.full(tuple(call.fetch[0].shape), -1, np.int32)
        chains = CHAIN.iter_unpack(self._table(call, "chains").tobytes())
        stems = zip(*(self._table(call, name).tolist() for name in ("tokens", "positions")), chains, strict=True)
        places, tokens, chances = [], [], []
        for last_token, position, (first, last, _, _) in stems:
            token = last_token
            for depth in range(1 + last - first):
                token = self._successor(token, position + depth) - (self._generator.random() > _ACCEPTANCE)
                places.append(first + depth)
                tokens.append(token)
                chances.append(_ACCEPTANCE ** (depth + 1))
        drafts[places, 0] = drafts[places, 2] = tokens
        drafts.view(np.float32)[places, 1] = chances
        return [drafts]


def _wait_until(moment: float) -> None:
    if (seconds := moment - time.monotonic() - _SPIN_SECONDS) > 0:
        time.sleep(seconds)
    while time.monotonic() < moment:
        pass


def _on(kind: type[_Device], model: AnyLoaded) -> AnyLoaded:
    inputs = model.runner.inputs
    inputs.backend = kind(inputs, model.runner.config.vocabulary_size)
    inputs.backend.device_id = kind.__name__
    return replace(model, backend=inputs.backend)


def load_target(model: str, options: Mapping[str, Any], progress: Progress) -> TargetService:
    return TargetService(_on(_TargetDevice, load_model(model, ModelOptions(**options, head_bytes=2**27), progress)))


def load_head(model: str, options: Mapping[str, Any], progress: Progress) -> HeadService:
    head = load_drafter(model, ModelOptions(**options), progress)
    assert isinstance(head, Head)
    return HeadService(_on(_HeadDevice, head))


def main(options: ServiceOptions, model: str = "", target_model: str = "", listen: str = "127.0.0.1:0") -> None:
    if target_model:
        serve("drafter", "benchmarks.simulated_pair:load_head", model, listen, options, target_model=target_model)
    serve("target", "benchmarks.simulated_pair:load_target", model, listen, options)


if __name__ == "__main__":
    typer.run(with_option_groups(main))
