"""The library's entry point."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from os import PathLike, fspath
from pathlib import Path

from draftlane.decisions import MIN_MASS, THRESHOLD, Decision, Question
from draftlane.engine.decide import DecisionTerms
from draftlane.engine.engine import Engine
from draftlane.engine.job import Job
from draftlane.engine.router import EngineOptions
from draftlane.engine.trace import Trace
from draftlane.errors import DeadlineExceededError
from draftlane.policy import Policy
from draftlane.replicas.calibration import Calibration
from draftlane.request import Chunk, Reply, Request
from draftlane.rpc.transport import Transport
from draftlane.turns import Owner
from draftlane_proto.sampling import check_integer, check_range
from draftlane_proto.tls import Tls


class Coordinator:
    """Made by `connect`. Any number of tasks on one event loop may share it; their requests are batched."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        target: str | Sequence[str],
        drafter: str | Sequence[str] | None = None,
        *,
        policy: Policy | None = None,
        calibration: str | PathLike[str] | None = None,
        trace: Trace | None = None,
        patience: float = 30.0,
        tls: Tls | None = None,
    ) -> AsyncIterator["Coordinator"]:
        """Attaches to running services, given as HOST:PORT. Every address of every name is a replica.

        Each target name must answer. A drafter that does not is taken up when it does; an incompatible one is an
        error. The default policy is priced, and spends a few seconds timing the services, unless `calibration` names
        a file that `draftlane calibrate` made for them. `trace` is called with a record of each round. `patience` is
        how many seconds a stream waits for a lost target.
        """
        check_range("patience", patience, 0)
        check_integer("the number of targets", len(_names(target)), 1)
        stored = Calibration.load(Path(calibration)) if calibration else None
        options = EngineOptions(policy=policy or Policy(), calibration=stored, trace=trace, patience=patience)
        async with running(Engine(Transport(tls), options), _names(target), _names(drafter)) as coordinator:
            yield coordinator

    async def generate(self, request: Request) -> Reply:
        async with self._running(request) as job:
            await job.take(whole=True)
            return job.lanes[0].reply()

    async def stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Yields a chunk a round. Cancelling the task, or closing the generator, frees the lane."""
        async with self._running(request) as job:
            rounds_done = 0
            while ranges := await job.take():
                lane = job.lanes[0]
                start = ranges[0].start
                for end in lane.output.round_ends[rounds_done:]:
                    yield lane.chunk(start, end)
                    rounds_done += 1
                    start = end

    async def decide(
        self,
        context: str,
        questions: Sequence[Question],
        *,
        threshold: float = THRESHOLD,
        min_mass: float = MIN_MASS,
        raw: bool = False,
        cache_salt: str = "",
        model: str | None = None,
    ) -> list[Decision]:
        """Scores every candidate of every question in full, after one reading of the context.

        It abstains if the likeliest candidate's share is below `threshold`, or if the candidates together hold less
        than `min_mass`. With `raw` there is no chat template, and candidates continue the question's text.
        """
        terms = DecisionTerms(
            raw=raw,
            threshold=threshold,
            min_mass=min_mass,
            cache_salt=cache_salt,
            model=model,
            owner=Owner(tenant=cache_salt),
        )
        return (await self._engine.decide(context, questions, terms)).decisions

    async def swap_drafter(self, drafter: str | Sequence[str] | None, *, model: str | None = None) -> None:
        """Moves lanes to another drafter, or to none. If it is unreachable or incompatible, the old one stays.

        It is for `model`, or else for every model that it fits. With several models, None must name one.
        """
        await self._engine.swap_drafters(_names(drafter), model)

    async def load_adapter(self, name: str, path: str | PathLike[str]) -> str:
        """Serves a LoRA adapter, from peft's folder or the hub, to the requests whose `model` is this name.

        It replaces any other of that name, though running streams keep theirs. Returns its replies' fingerprint.
        """
        return await self._engine.updates.load_adapter(name, fspath(path), None)

    def unload_adapter(self, name: str) -> None:
        self._engine.updates.unload_adapter(name)

    async def update_weights(self, folder: str | PathLike[str], *, model: str | None = None) -> str:
        """Gives the targets a checkpoint from within their `--weights-dir`, and returns the new fingerprint.

        It waits for the running streams, and new ones wait for it.
        """
        return await self._engine.updates.update_weights(str(Path(folder).absolute()), model)

    @asynccontextmanager
    async def _running(self, request: Request) -> AsyncIterator[Job]:
        job = self._engine.submit([request], tenant=request.cache_salt)
        timer = None
        if request.timeout is not None:
            late = DeadlineExceededError(f"the request did not finish within {request.timeout} seconds")
            timer = asyncio.get_running_loop().call_later(request.timeout, job.fail, late)
        try:
            await job.start()
            yield job
        finally:
            job.close()
            if timer:
                timer.cancel()


@asynccontextmanager
async def running(engine: Engine, targets: Sequence[str], drafters: Sequence[str]) -> AsyncIterator[Coordinator]:
    try:
        await engine.start(targets, drafters, strict=True)
        yield Coordinator(engine)
    finally:
        await engine.close()


def _names(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(given or ())
