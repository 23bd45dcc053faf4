"""How long a short request waits behind a large one, and how evenly tokens come while new prompts arrive."""

import asyncio
import statistics
import time
from collections.abc import Coroutine
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.gateway_cost import serving
from draftlane import Coordinator, Request
from draftlane.bench.workloads import Workload, built_in_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.inputs.prompts import read_workload
from draftlane.cli.services import DEFAULT_DRAFTER
from draftlane.gateway.client import GatewayClient
from draftlane.pricing.costs import PassCosts
from draftlane.replicas.calibration import Calibration
from draftlane.request import fresh_salt

_STREAMS = 8
_REQUESTS = 32
_REPLY_TOKENS = (32, 96, 48, 64, 80)


async def _chat(gateway: GatewayClient, text: str, **fields: object) -> tuple[float, float]:
    """Sends a chat as a tenant of its own, and returns when its first and last tokens came."""
    body = {"messages": [{"role": "user", "content": text}], "user": fresh_salt(), "ignore_eos": True, **fields}
    arrivals = [time.perf_counter() async for _ in gateway.events(body)]
    return arrivals[0], arrivals[-1]


def _used_pages(target: dict[str, int]) -> int:
    return target["total_pages"] - target["free_pages"]


async def _overtake(
    name: str, gateway: GatewayClient, large: Coroutine[Any, Any, tuple[float, float]], used_pages: int
) -> None:
    """The short request is sent once the large one is running, and holds that many pages."""
    task = asyncio.create_task(large)
    while not (status := await gateway.status())["running"] or _used_pages(status["targets"][0]) < used_pages:
        assert not task.done()
        await asyncio.sleep(0.05)
    sent = time.perf_counter()
    (first, last) = await _chat(gateway, "Hello there", max_tokens=4)
    (_, end) = await task
    print(f"{name:41}{first - sent:13.2f}{last - sent:15.2f}{end - sent:16.1f}{(last - sent) / (end - sent):7.2f}")


async def waits() -> None:
    print(f"{'A short request behind':41}first token, s  whole reply, s  what remained, s  share")
    flags = f"--target-model={DEFAULT_DRAFTER}", "--no-drafter"
    async with serving(*flags) as gateway:
        await _overtake("a prompt of 3,500 tokens", gateway, _chat(gateway, " word" * 3470, max_tokens=1), 16)
    async with serving(*flags, "--kv-cache-size=90MiB") as gateway:
        assert (await gateway.status())["targets"][0]["max_model_len"] == 4096
        wide = _chat(gateway, "Tell me a story.", max_tokens=100, n=128, temperature=1, seed=0)
        await _overtake("another tenant's n 128, in a full cache", gateway, wide, 250)


async def gaps(workload: Workload, calibration: Path | None) -> None:
    rounds: list[dict[str, Any]] = []
    pauses: list[tuple[float, float]] = []
    indexes = iter(range(_REQUESTS))
    clock = asyncio.get_running_loop().time

    async def stream(coordinator: Coordinator) -> float:
        for index in indexes:
            tokens = _REPLY_TOKENS[index % len(_REPLY_TOKENS)]
            request = Request(workload.prompt(index), max_tokens=tokens, ignore_eos=True, cache_salt=fresh_salt())
            pauses.extend(pairwise([clock() async for _ in coordinator.stream(request)]))
        return clock()

    async with (
        deploy(DeploymentOptions()) as at,
        Coordinator.connect(at.target, at.drafter, trace=rounds.append, calibration=calibration) as coordinator,
    ):
        first_to_end = min(await asyncio.gather(*(stream(coordinator) for _ in range(_STREAMS))))
    steady = [1000 * (end - start) for start, end in pauses if end <= first_to_end]
    median = statistics.median(steady)
    p99 = statistics.quantiles(steady, n=100)[-1]
    print(
        f"Gaps at {_STREAMS} streams with refills: median {median:.0f} ms, p99 {p99:.0f} ms, ratio {p99 / median:.1f}"
    )
    if calibration:
        costs = PassCosts(Calibration.load(calibration).target.table)
        seconds = sum(costs.estimate(each["rows"]) for each in rounds) / 1000
        print(f"{len(rounds)} passes of {sum(each['rows'] for each in rounds)} rows, priced at {seconds:.1f} s")


def main(
    file: Annotated[Path | None, typer.Option(help="Chat prompts. [default: the built-in ones]")] = None,
    calibration: Annotated[Path | None, typer.Option(help="Prices the passes, to compare two schedules.")] = None,
    waits_too: bool = True,
) -> None:
    if waits_too:
        asyncio.run(waits())
    asyncio.run(gaps(read_workload(file) if file else built_in_workloads()[1], calibration))


if __name__ == "__main__":
    typer.run(main)
