"""What grammars do on the default pair: whether replies finish and are valid, their cost, and how fast a refusal is."""

import asyncio
import math
import statistics
import time
from dataclasses import replace
from itertools import pairwise
from typing import Any

import jsonschema
import typer

from benchmarks.schema_cases import EXPLOSIVE, SCHEMAS, requests_for_schema, value_of
from draftlane import Coordinator, DraftlaneError, Request, Sampling, StructuredOutput
from draftlane.bench.extraction import json_workload
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.policy import PLAIN
from draftlane.request import fresh_salt
from draftlane.rpc.transport import Transport

app = typer.Typer(add_completion=False)


async def _schemas(temperature: float) -> None:
    sampling = Sampling(temperature=temperature, seed=0)
    async with deploy(DeploymentOptions()) as at, Coordinator.connect(at.target, at.drafter) as coordinator:
        for index, kind in enumerate(("format", "forced tool")):
            requests = [requests_for_schema(name, sampling)[index] for name in SCHEMAS]
            replies = dict(zip(SCHEMAS, await asyncio.gather(*map(coordinator.generate, requests)), strict=True))
            finished = {name: reply for name, reply in replies.items() if reply.finish_reason != "length"}
            for name, reply in finished.items():
                jsonschema.validate(value_of(reply), SCHEMAS[name][1], format_checker=jsonschema.FormatChecker())
            others = ", ".join(name for name in SCHEMAS if name not in finished) or "none"
            print(
                f"As a {kind}: {len(finished)} of {len(SCHEMAS)} finish, and all of those are valid. Cut off: {others}."
            )


async def _paired_rounds(target: str, requests: list[Request]) -> list[float]:
    """The logarithms of their ratios. The requests take turns of a round with twins that have no grammar."""
    rounds: list[list[float]] = [[], []]

    def swap(record: dict[str, Any]) -> None:
        if all(lane.output_length for arm in arms for job in arm for lane in job.lanes):
            rounds[turn := len(rounds[0]) > len(rounds[1])].append(
                record["wall_ms"] * (record["rows"] == len(requests))
            )
            for index, arm in enumerate(arms):
                for job in arm:
                    job.suspend(index == turn)
        else:
            for job in (job for arm in arms for job in arm if any(lane.output_length for lane in job.lanes)):
                job.suspend(True)

    engine = Engine(Transport(), EngineOptions(policy=PLAIN, trace=swap))
    await engine.start([target], [], strict=True)
    twins = [replace(each, structured_output=None) for each in requests]
    arms = [[engine.submit([each]) for each in own] for own in (requests, twins)]
    try:
        await asyncio.gather(*(job.start() for arm in arms for job in arm))
        waits = [asyncio.create_task(job.take(whole=True)) for arm in arms for job in arm]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
    finally:
        await engine.close()
    # After the first swap it is the twins' turn.
    return [math.log(own / twin) for own, twin in zip(rounds[0][1:], rounds[1][1:], strict=False) if own and twin]


async def _cost() -> None:
    workload = json_workload()
    async with deploy(DeploymentOptions(no_drafter=True)) as at:
        for streams, batches in ((1, 4), (16, 1)):
            logs = []
            for first in range(batches):
                terms = {"max_tokens": 60, "ignore_eos": True, "cache_salt": fresh_salt()}
                logs += await _paired_rounds(at.target, [workload.request(first + i, **terms) for i in range(streams)])
            mean = statistics.mean(logs)
            error = 2 * statistics.stdev(logs) / math.sqrt(len(logs))
            ratio, low, high = (math.exp(mean + side * error) for side in (0, -1, 1))
            print(
                f"{streams:2} streams: a round with a schema takes {ratio:.3f} ({low:.3f} to {high:.3f}) of one without"
            )


async def _refusals() -> None:
    async with deploy(DeploymentOptions(no_drafter=True)) as at, Coordinator.connect(at.target, policy=PLAIN) as own:
        arrivals = []

        async def bystander() -> None:
            async for _ in own.stream(Request("Once upon a time", ignore_eos=True)):
                arrivals.append(time.monotonic())

        beside = asyncio.create_task(bystander())
        await asyncio.sleep(3)
        usual = statistics.median(b - a for a, b in pairwise(arrivals))
        for name, fields in EXPLOSIVE.items():
            started = time.monotonic()
            seen = len(arrivals) - 1
            try:
                await own.generate(Request("x", max_tokens=1, structured_output=StructuredOutput(**fields)))
                outcome = "SERVED"
            except DraftlaneError:
                outcome = "refused"
            seconds = time.monotonic() - started
            await asyncio.sleep(0.5)
            gap = max(b - a for a, b in pairwise(arrivals[seen:]))
            print(f"{name:>30}: {outcome} in {seconds:.2f} s; another stream's longest gap {1000 * gap:.0f} ms")
        print(f"That stream's usual gap is {1000 * usual:.0f} ms.")
        beside.cancel()


@app.command()
def schemas(temperature: float = 0) -> None:
    asyncio.run(_schemas(temperature))


@app.command()
def cost() -> None:
    asyncio.run(_cost())


@app.command()
def refusals() -> None:
    asyncio.run(_refusals())


if __name__ == "__main__":
    app()
