"""A simulated target and drafter, whose calls cost what a table says. On the fake clock they take no real time."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from draftlane.coordinator import Coordinator, running
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.errors import DraftlaneError
from draftlane.pricing.prices import interpolate
from draftlane.protocol import ServiceInfo, Timing, TokenizerFiles
from draftlane.replicas.calibration import Calibration
from draftlane.rpc.clients import CallTimedOutError
from draftlane.rpc.transport import Transport
from draftlane_proto.grammar import Grammar
from draftlane_proto.messages import Chain, Hold, Outcome, Status, Verdict, Window
from draftlane_testing.client import BASE_INFO, FakeService, FakeTransport
from draftlane_testing.model import RUNNERS_UP, VOCABULARY, FakeModel, tokenizer_files
from draftlane_testing.run import FakeRun


@dataclass(frozen=True)
class Machine:
    pass_ms: Callable[[int], float]  # by rows
    drafter_pass_ms: Callable[[int], float]

    @classmethod
    def calibrated(cls, path: Path) -> "Machine":
        """Makes a machine with the costs in a file from `draftlane calibrate`, or from the GPU kit."""
        if not (found := Calibration.load(path)).drafters:
            raise DraftlaneError(f"{path} has no drafter")
        passes = found.target.table.compute_ms
        holds = found.drafters[0].table
        return cls(cache(partial(interpolate, passes)), cache(lambda rows: holds.compute(rows, 1)))


def _bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


MACHINES = {
    # Bound by memory for a few rows, then by arithmetic: the shape of the default pair on two cores.
    "cpu": Machine(lambda rows: max(142 + rows, 30 + 19.5 * rows), lambda rows: max(12.5 + 0.5 * rows, 4 + 2.3 * rows)),
    # Nearly flat, with a step at each power of two, as captured graphs would give. Made up, not measured.
    "gpu": Machine(lambda rows: 9 + 0.05 * _bucket(rows), lambda rows: 1.2 + 0.004 * _bucket(rows)),
}


@dataclass
class World:
    """The settings of a simulation. Any field may be changed while it runs."""

    machine: Machine
    acceptance: float
    round_trip_ms: float = 0.0  # on both links
    drafter_delay_ms: float = 0.0  # on top of that
    noise: float = 0.02  # the relative deviation of each call's compute
    max_rows: int = 256
    runs_ahead: bool = False
    drafts_ahead: bool = False
    names_runners_up: bool = False  # so that there can be leaves
    runners_up: Sequence[float] = RUNNERS_UP
    device_id: str = ""  # that both services report
    contention: float = 0.0  # ms added to a pass by each ms of drafting beside it
    after_hold_ms: float = 0.0  # added to the pass that follows a hold, as if the drafter had emptied its caches
    reply_tokens: int | None = None  # on average, before an end-of-text token
    acceptance_spread: float = 0.0  # by which a lane's acceptance may differ from the average, either way
    other_drafters: Mapping[str, "World"] = field(default_factory=dict)  # by address
    drafter_busy_ms: float = 0.0
    has_just_held: bool = False
    generator: random.Random = field(default_factory=lambda: random.Random(0))
    drafter_calls: list[Sequence[Hold]] = field(default_factory=list)

    def transport(self) -> Transport:
        drafters = {address: FakeDrafter(world) for address, world in {"drafter": self, **self.other_drafters}.items()}
        return FakeTransport({"target": FakeTarget(self), **drafters})

    def connect(self, **options: Any) -> AbstractAsyncContextManager[Coordinator]:
        """Opens a coordinator on this world. `options` are the fields of `EngineOptions`."""
        return running(Engine(self.transport(), EngineOptions(**options)), ["target"], ["drafter"])


class _WorldService(FakeService):
    def __init__(self, world: World) -> None:
        self._world = world
        self._model = FakeModel()

    async def info(self) -> ServiceInfo:
        return replace(
            BASE_INFO,
            max_rows=self._world.max_rows,
            runs_ahead=self._world.runs_ahead,
            drafts_ahead=self._world.drafts_ahead,
            device_id=self._world.device_id,
        )

    def release(self, keys: Sequence[str]) -> None:
        self._model.release(keys)

    async def _take(self, compute_ms: float, network_ms: float, timeout: float) -> Timing:
        """Lets the time of one call go by, with noise on its compute."""
        compute_ms *= math.exp(self._world.generator.gauss(0, self._world.noise))
        await asyncio.sleep(min(timeout, (compute_ms + network_ms) / 1000))
        if compute_ms + network_ms > timeout * 1000:
            raise CallTimedOutError("simulated time-out")
        return Timing(compute_ms + network_ms, queue_ms=0.0, compute_ms=compute_ms, device_ms=compute_ms)


class FakeTarget(_WorldService):
    async def info(self) -> ServiceInfo:
        return replace(await super().info(), grammar_engine="simulated")

    async def put_grammar(self, grammar: Grammar, salt: bytes) -> float:
        return 0.0

    async def tokenizer(self) -> TokenizerFiles:
        length = self._world.reply_tokens
        return replace(tokenizer_files(), eos_token_ids=frozenset(range(VOCABULARY // length if length else 0)))

    def open_run(self, timeout: float) -> FakeRun:
        def take_pass(rows: int) -> Awaitable[Timing]:
            return self._take(self._world.machine.pass_ms(rows), 0.0, timeout)

        return FakeRun(self._model, take_pass, lambda: self._world.round_trip_ms)

    async def step(self, numerics_id: str, windows: Sequence[Window], timeout: float) -> tuple[list[Verdict], Timing]:
        verdicts = [
            Verdict(Status(Outcome.OK), self._model.verify(w.entry, w.drafts, w.leaves, w.sample)) for w in windows
        ]
        for window, verdict in zip(windows, verdicts, strict=True):
            if window.entry.grammar_digest and verdict.tokens:
                verdict.forced = self._model.forced(window.entry.key)
        rows = sum(len(window.entry.tokens) + len(window.drafts) + len(window.leaves) for window in windows)
        assert rows <= self._world.max_rows
        await asyncio.sleep(0)  # a drafter's call that goes out beside this one
        world = self._world
        slowing_ms = world.contention * world.drafter_busy_ms + world.after_hold_ms * world.has_just_held
        world.has_just_held = False
        return verdicts, await self._take(world.machine.pass_ms(rows) + slowing_ms, world.round_trip_ms, timeout)


class FakeDrafter(_WorldService):
    async def propose(self, instance_id: str, holds: Sequence[Hold], timeout: float) -> tuple[list[Chain], Timing]:
        world = self._world
        world.drafter_calls.append(holds)
        chains, passes = self._model.propose(holds, world.acceptance, world.runners_up, world.acceptance_spread)
        if not world.names_runners_up:
            for drafts in (*chains, *(guess for chain in chains for guess in chain.guesses)):
                drafts.runners_up = ()
        assert passes[0] <= world.max_rows
        compute_ms = world.drafter_busy_ms = sum(map(world.machine.drafter_pass_ms, passes))
        try:
            return chains, await self._take(compute_ms, world.round_trip_ms + world.drafter_delay_ms, timeout)
        finally:
            world.drafter_busy_ms = 0
            world.has_just_held = True
