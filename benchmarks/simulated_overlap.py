"""Drafting during passes against the sequential loop, over real sockets and a relay, with services that only sleep."""

import asyncio
import os
import statistics
import tempfile
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.fake_model import workload
from benchmarks.sleeping_services import ACCEPTANCE, DRAFT_MS, PASS_MS
from draftlane import Policy
from draftlane.bench.calibrate import measure_costs
from draftlane.bench.matrix import Arm, direct_runner
from draftlane.bench.relay import Relay
from draftlane.bench.run import Load
from draftlane.bench.summary import ratio_interval
from draftlane.cli.options import parse_streams
from draftlane.cli.processes import Child
from draftlane.replicas.calibration import CostTables

_CALIBRATE_SECONDS = 1.5


async def _cell(target: str, drafter: str, calibration: Path, load: Load, rounds: int) -> str:
    arms = [Arm(mode, Policy(overlap=mode), drafter) for mode in ("off", "auto")]
    records: list[dict[str, Any]] = []
    runner, rates = direct_runner(target, None, calibration, records.append), {arm.name: list[float]() for arm in arms}
    for number in range(rounds):
        for arm in arms[:: -1 if number % 2 else 1]:
            run = await runner(arm, load, 2 * number * load.streams, lambda _: None)
            rates[arm.name].append(run.tokens_per_second)
    ratios = [ours / base for ours, base in zip(rates["auto"], rates["off"], strict=True)]
    low, high = ratio_interval(ratios) or (0, 0)
    calls = [record["overlap"] for record in records if record["overlap"]]
    bought = len(calls) / sum(record["arm"] == "auto" for record in records)
    hits = sum(call["hits"] for call in calls) / max(1, sum(call["lanes"] for call in calls))
    speeds = f"{statistics.geometric_mean(rates['off']):10.0f} {statistics.geometric_mean(ratios):8.3f}"
    return f"{speeds} ({low:.3f} to {high:.3f}) {bought:7.0%} {hits:5.0%}"


async def _run(
    streams: list[int], round_trips: list[float], tokens: int, rounds: int, runners_up: float, both: bool
) -> None:
    async with AsyncExitStack() as stack:
        relays, prompts = [], workload()
        for role in ("target", "drafter"):
            child = Child(role, [role, f"--runners-up={runners_up}"], lambda *_: None, "benchmarks.sleeping_services")
            stack.push_async_callback(child.stop)
            await child.start()
            relays.append(Relay(child.address, 0))
            if role == "drafter" or both:
                await stack.enter_async_context(relays[-1].running())
            else:
                relays[-1].address = child.address
        target, drafter = (relay.address for relay in relays)
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "calibration.json")
        print("round trip  streams  sequential  overlap  95% interval      bought  hits")
        for round_trip_ms, width in product(round_trips, streams):
            if width == streams[0]:
                for relay in relays:
                    relay.round_trip_ms = round_trip_ms
                tables = CostTables(Policy().max_depth, None, _CALIBRATE_SECONDS)
                (await measure_costs(target, [drafter], tables, None)).save(file)
            figures = await _cell(target, drafter, file, Load(prompts, 0.0, width, tokens, tokens), rounds)
            print(f"{round_trip_ms:10g} {width:8} {figures}", flush=True)


def main(
    streams: str = "1,4,8,16",
    round_trip: Annotated[list[float] | None, typer.Option(metavar="MS", help="[default: 0, 5, 20 and 50]")] = None,
    tokens: Annotated[int, typer.Option(min=64, max=2048)] = 384,
    rounds: Annotated[int, typer.Option(min=2, max=16)] = 3,
    runners_up: Annotated[float, typer.Option(min=0, max=1, help="Scales how often later choices are right.")] = 1.0,
    both_links: Annotated[bool, typer.Option("--both-links", help="Delay the target's link too.")] = False,
) -> None:
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # for the children
    print(f"Simulated: a {PASS_MS} ms pass, {DRAFT_MS} ms a draft, acceptance {ACCEPTANCE}.")
    asyncio.run(_run(parse_streams(streams), round_trip or [0, 5, 20, 50], tokens, rounds, runners_up, both_links))


if __name__ == "__main__":
    typer.run(main)
