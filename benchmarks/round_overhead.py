"""What the coordinator itself costs a round: pricing alone, and everything but the services' compute."""

import asyncio
import statistics
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import typer

from draftlane import Coordinator, Request
from draftlane.bench.workloads import Workload, built_in_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.services import DEFAULT_TARGET
from draftlane_testing.clock import simulate
from draftlane_testing.model import workload
from draftlane_testing.world import MACHINES, World


async def full_width_rounds(
    connect: Callable[..., AbstractAsyncContextManager[Coordinator]], prompts: Workload, lanes: int, tokens: int
) -> list[dict[str, Any]]:
    rounds: list[dict[str, Any]] = []
    async with connect(trace=rounds.append) as coordinator:
        requests = [Request(prompts.prompt(lane), max_tokens=tokens, ignore_eos=True) for lane in range(lanes)]
        await asyncio.gather(*map(coordinator.generate, requests))
    return [each for each in rounds if each["lanes"] == lanes and not each["prompt_rows"]]


def beyond_compute_ms(record: dict[str, Any]) -> float:
    return float(record["wall_ms"] - sum(record[call]["compute_ms"] for call in ("step", "hold") if record[call]))


def report_pricing() -> None:
    """Real processor time, over fake services with room for every lane to draft, which is pricing's most work."""
    prompts = workload()
    for lanes in (1, 4, 16, 40, 80, 160):
        world = World(MACHINES["gpu"], 0.9, round_trip_ms=20, max_rows=2048 if lanes > 16 else 256)
        rounds = simulate(full_width_rounds(world.connect, prompts, lanes, 400))
        cost = statistics.median(each["pricing_ms"] for each in rounds)
        drafts = statistics.mean(each["drafted"] for each in rounds)
        print(f"pricing, {lanes:3} lanes: {cost:.3f} ms a round ({drafts / lanes:.1f} drafts a lane)")


async def report_rounds(model: str) -> None:
    async with deploy(DeploymentOptions(target_model=model)) as at:
        for lanes in (1, 4, 16):
            rounds = await full_width_rounds(
                partial(Coordinator.connect, at.target, at.drafter), built_in_workloads()[1], lanes, 32
            )
            added = list(map(beyond_compute_ms, rounds))
            held = statistics.mean(bool(each["hold"]) for each in rounds)
            pricing = [each["pricing_ms"] for each in rounds]
            print(
                f"real services, {lanes:2} lanes: {statistics.median(added):.2f} ms a round beyond their compute, "
                f"{statistics.median(pricing):.2f} of it pricing; {held:.0%} of rounds held"
            )


def main(target_model: str = DEFAULT_TARGET) -> None:
    report_pricing()
    asyncio.run(report_rounds(target_model))


if __name__ == "__main__":
    typer.run(main)
