"""What a pass costs in Python, by the length of its lanes. The device is simulated, and takes no time."""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import typer

from benchmarks.random_models import write_model
from benchmarks.timing import alternate, median_ratio
from draftlane import Coordinator, Request
from draftlane.lanes.cursor import CacheCursor
from draftlane_drafter.model_service import DrafterService
from draftlane_host.server import Server
from draftlane_proto.history import History
from draftlane_proto.messages import Entry, Hold, Leaf, Window
from draftlane_proto.sampling import Sampling
from draftlane_proto.v1.target_pb2 import StepRequest
from draftlane_proto.wire import sampling_to_wire, window_to_wire
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.model import Model, ModelOptions
from draftlane_target.run import Run
from draftlane_target.service import TargetService
from draftlane_testing.simulated_device import on_simulated_device

_LENGTHS = (800, 8000)
_REPLY_TOKENS = 600
_PENALTIES = Sampling(temperature=1, frequency_penalty=0.5)
_CONTEXT: Any = SimpleNamespace(is_active=lambda: True)

Case = Callable[[], Callable[[], object]]
"""Prepares one pass, untimed, and returns what makes it."""


class _Lanes:
    """The coordinator's side."""

    def __init__(self, service: TargetService | DrafterService, lanes: int, length: int, sampling: Sampling) -> None:
        self._lanes = [(CacheCursor(), History([lane] * length)) for lane in range(lanes)]
        self._sampling = sampling
        for cursor, history in self._lanes:
            entry = cursor.entry(history, length, sampling=sampling, prompt_length=length, salt=b"")
            service.lanes.commit(*service.lanes.open(entry))
            cursor.num_cached = length

    def entries(self) -> list[Entry]:
        """An entry for each lane, with one more token."""
        entries = []
        for cursor, history in self._lanes:
            history.extend([1])
            entries.append(cursor.entry(history, 1, sampling=self._sampling, prompt_length=1, salt=b""))
            cursor.num_cached += 1
        return entries


def _cases(load: Callable[[], Model], lanes: int, length: int) -> dict[str, Case]:
    def step(sampling: Sampling, **drafts: Any) -> Case:
        held = _Lanes(target := TargetService(load()), lanes, length, sampling)

        def prepare() -> Callable[[], object]:
            windows = [Window(entry, True, **drafts) for entry in held.entries()]
            return lambda: target.verifier.step(windows)

        return prepare

    def whole_call() -> Case:
        held = _Lanes(target := TargetService(load()), lanes, length, Sampling())
        sampling = sampling_to_wire(Sampling())

        def prepare() -> Callable[[], object]:
            windows = [window_to_wire(Window(entry, True), sampling) for entry in held.entries()]
            request = StepRequest(numerics_id=target.model.numerics_id, windows=windows).SerializeToString()
            return lambda: target.Step(StepRequest.FromString(request), _CONTEXT).SerializeToString()

        return prepare

    def in_a_run() -> Case:
        held = _Lanes(target := TargetService(load()), lanes, length, Sampling())
        run = Run(target.model, target.lanes, target.verifier)
        queued = [run.queue([Window(entry, True) for entry in held.entries()], rows=0, leaving=())]

        def make() -> None:
            queued.append(run.queue([], rows=lanes, leaving=()))
            done = queued.pop(0)
            assert done
            assert len(done.batch) == lanes
            run.commit(done, [wait() for wait in done.waits])

        return lambda: make

    def hold() -> Case:
        held = _Lanes(drafter := DrafterService(load()), lanes, length, _PENALTIES)

        def prepare() -> Callable[[], object]:
            holds = [Hold(entry, 4) for entry in held.entries()]
            return lambda: drafter.propose(holds)

        return prepare

    return {
        "a pass of a run": in_a_run(),
        "a pass for a Step": step(Sampling()),
        "  with penalties": step(_PENALTIES),
        "  with its protobuf": whole_call(),
        "  with 4 drafts and a leaf": step(Sampling(), drafts=[1, 2, 3, 4], leaves=[Leaf(0, 5)]),
        "a hold of 4, with penalties": hold(),
    }


async def _coordinator_ms(model: Model, lanes: int, length: int) -> float:
    """The coordinator's own processor time in a round. The prompts are random, so every look-up is a whole scan."""
    server = Server(TargetService(model), "127.0.0.1:0")
    spent = list[float]()

    def note(record: dict[str, Any]) -> None:
        if record["lanes"] == lanes and not record["prompt_rows"]:
            spent.append(time.thread_time())

    async with Coordinator.connect(server.address, trace=note) as coordinator:
        prompts = (random.Random(lane).choices(range(256), k=length) for lane in range(lanes))
        jobs = [Request(prompt, max_tokens=_REPLY_TOKENS, ignore_eos=True) for prompt in prompts]
        await asyncio.gather(*map(coordinator.generate, jobs))
    server.stop(0)
    return 1000 * (spent[-1] - spent[0]) / (len(spent) - 1)


def main(lanes: int = 64, rounds: int = 150) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "tiny", torch.float16, "cpu")
        options = ModelOptions(device="cpu", threads=1, max_rows=6 * lanes)
        cases = [_cases(lambda: on_simulated_device(load_model(folder, options), 0), lanes, n) for n in _LENGTHS]
        write_model(Path(folder, "wordy"), "small", torch.float16, "cpu")
        wordy = partial(load_model, f"{folder}/wordy", replace(options, max_rows=4096, cache_bytes=2**30))
        short, long = (asyncio.run(_coordinator_ms(on_simulated_device(wordy(), 1), lanes, n)) for n in _LENGTHS)
    print(f"{lanes} lanes, ms{'':18}" + "".join(f"{length:>6} tokens" for length in _LENGTHS) + "   ratio")
    for name in cases[0]:
        times: list[list[float]] = [[] for _ in cases]
        for _ in range(rounds):
            for index, (ms,) in alternate({n: each[name]() for n, each in enumerate(cases)}, 1).items():
                times[index].append(ms)
        medians = "".join(f"{statistics.median(each):13.2f}" for each in times)
        print(f"{name:30}{medians}{median_ratio(times[1], times[0]):8.2f}")
    print(f"{'the coordinator':30}{short:13.2f}{long:13.2f}{long / short:8.2f}")


if __name__ == "__main__":
    typer.run(main)
