"""What HTTP costs, how throughput holds at ten times the usual streams, and how long a swap stalls a stream."""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import pairwise

import typer

from draftlane import Coordinator, Request
from draftlane.bench.workloads import built_in_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.services import DEFAULT_DRAFTER, DEFAULT_TARGET
from draftlane.gateway.client import GatewayClient
from draftlane.policy import PLAIN
from draftlane.pricing.confidence import ratio_interval
from draftlane.request import fresh_salt

_PROMPTS = built_in_workloads()[1]
_TOKENS = 128

Stream = Callable[[int], Awaitable[object]]


@asynccontextmanager
async def serving(*flags: str) -> AsyncIterator[GatewayClient]:
    command = sys.executable, "-m", "draftlane", "serve", "--port=0", *flags
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    assert process.stderr
    try:
        while "url" not in (record := json.loads(await process.stderr.readline())):
            pass
        rest_of_log = asyncio.create_task(process.stderr.read())  # a full pipe would stop the gateway
        async with GatewayClient.connect(record["url"], None) as gateway:
            yield gateway
    finally:
        process.terminate()
        await process.wait()
    await rest_of_log


def events(gateway: GatewayClient, index: int, **fields: object) -> AsyncIterator[object]:
    messages = [message.as_dict() for message in _PROMPTS.messages(index)]
    return gateway.events(
        {"cache_salt": fresh_salt(), "messages": messages, "temperature": 0, "ignore_eos": True, **fields}
    )


async def rate(stream: Stream, streams: int) -> float:
    """Prompts included."""
    started = time.perf_counter()
    await asyncio.gather(*(stream(index % 16) for index in range(streams)))
    return streams * _TOKENS / (time.perf_counter() - started)


async def compare(name: str, one: tuple[Stream, int], other: tuple[Stream, int], rounds: int) -> None:
    rates: dict[tuple[Stream, int], list[float]] = {one: [], other: []}
    for number in range(rounds):
        for rival in (one, other)[:: -1 if number % 2 else 1]:
            rates[rival].append(await rate(*rival))
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    low, high = ratio_interval(ratios) or (0, 0)
    medians = " and ".join(f"{statistics.median(each):.0f}" for each in rates.values())
    print(
        f"{name}: {statistics.geometric_mean(ratios):.3f} ({low:.3f} to {high:.3f}); {medians} tokens a second",
        flush=True,
    )


async def throughput(model: str, rounds: int) -> None:
    async with (
        deploy(DeploymentOptions(target_model=model, no_drafter=True)) as at,
        serving(f"--target={at.target}", "--policy=fixed", "--depth=0") as gateway,
        Coordinator.connect(at.target, policy=PLAIN) as coordinator,
    ):

        async def direct(index: int) -> None:
            request = Request(_PROMPTS.prompt(index), max_tokens=_TOKENS, ignore_eos=True, cache_salt=fresh_salt())
            async for _ in coordinator.stream(request):
                pass

        async def over_http(index: int) -> None:
            async for _ in events(gateway, index, max_tokens=_TOKENS):
                pass

        await rate(over_http, 16)
        await compare("HTTP over the coordinator's own, 16 streams", (over_http, 16), (direct, 16), rounds)
        await compare("160 streams over 16, by HTTP", (over_http, 160), (over_http, 16), max(2, rounds // 6))


async def swap_stalls(model: str, streams: int, policy: str) -> None:
    """Events under 2 ms apart are of one round."""
    async with (
        deploy(DeploymentOptions(target_model=model, drafter_model=[DEFAULT_DRAFTER] * 2)) as at,
        serving(f"--target={at.target}", f"--drafter={at.drafters[0]}", f"--policy={policy}") as gateway,
    ):
        arrivals: list[list[float]] = [[] for _ in range(streams)]

        async def stream(index: int) -> None:
            async for _ in events(gateway, index):
                arrivals[index].append(time.perf_counter())

        async def gaps_during(work: Awaitable[object]) -> list[float]:
            started = time.perf_counter()
            await work
            await asyncio.sleep(4)  # lanes catch up on the new drafter in this
            gaps = (1000 * (b - a) for times in arrivals for a, b in pairwise(times) if b > started)
            return [gap for gap in gaps if gap > 2]

        tasks = [asyncio.create_task(stream(index)) for index in range(streams)]
        while not all(len(times) > 8 for times in arrivals):
            await asyncio.sleep(0.1)
        for drafter in (at.drafters[1], at.drafters[0]) * 2:
            quiet = await gaps_during(asyncio.sleep(0))
            swapping = await gaps_during(gateway.swap([drafter]))
            round_ms = statistics.median(quiet)
            print(
                f"{policy}, {streams} streams: a round is {round_ms:.0f} ms; the longest gap is "
                f"{max(quiet) / round_ms:.2f} rounds before a swap and {max(swapping) / round_ms:.2f} across it",
                flush=True,
            )
        for task in tasks:
            task.cancel()


def main(model: str = DEFAULT_DRAFTER, swap_model: str = DEFAULT_TARGET, rounds: int = 18, swaps: bool = True) -> None:
    if rounds:
        asyncio.run(throughput(model, rounds))
    for streams, policy in ((16, "priced"), (16, "fixed"), (1, "priced")) if swaps else ():
        asyncio.run(swap_stalls(swap_model, streams, policy))


if __name__ == "__main__":
    typer.run(main)
