"""Drafting during passes against the sequential loop, over real sockets and a relay, with services that only sleep."""

import asyncio
import math
import os
import random
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from draftlane import Policy
from draftlane.bench.alternation import Stopping, estimate, in_blocks, until_known
from draftlane.bench.calibrate import measure_costs
from draftlane.bench.direct import DirectDriver
from draftlane.bench.estimate import total
from draftlane.bench.relay import Relay
from draftlane.bench.run import Load
from draftlane.cli.options import parse_streams
from draftlane.cli.processes import Child
from draftlane.engine.router import EngineOptions
from draftlane.replicas.calibration import Calibration, CostTables
from draftlane.rpc.transport import Transport
from draftlane_testing.model import workload
from draftlane_testing.sleeping_services import ACCEPTANCE, DRAFT_MS, PASS_MS

_CALIBRATE_SECONDS = 1.5


async def _cell(target: str, drafter: str, calibration: Calibration, load: Load, rounds: int) -> str:
    records: list[dict[str, Any]] = []
    sequential, overlapped = (
        DirectDriver(load, Transport(None), EngineOptions(policy=policy, calibration=calibration, trace=trace))
        for policy, trace in ((Policy(overlap="off"), None), (Policy(), records.append))
    )
    async with sequential.connected(target, drafter), overlapped.connected(target, drafter):
        turns = in_blocks([sequential, overlapped], random.Random(), math.inf)
        stopping = Stopping(max_seconds=math.inf, rounds=rounds)
        await until_known(turns, "blocks", stopping, plain=sequential.run, tested=[overlapped.run])
    found = estimate(overlapped.run, sequential.run, "blocks")
    base = total(sequential.run.turns)
    low, high = found.interval() or (0, 0)
    calls = [record["overlap"] for record in records if record["overlap"]]
    hits = sum(call["hits"] for call in calls) / max(1, sum(call["lanes"] for call in calls))
    speeds = f"{1000 * (base.tokens - base.untimed) / base.ms:10.0f} {found.ratio:8.3f}"
    return f"{speeds} ({low:.3f} to {high:.3f}) {len(calls) / len(records):7.0%} {hits:5.0%}"


async def _run(
    streams: list[int], round_trips: list[float], tokens: int, rounds: int, runners_up: float, both: bool
) -> None:
    async with AsyncExitStack() as stack:
        relays = []
        prompts = workload()
        for role in ("target", "drafter"):
            child = Child(
                role, [role, f"--runners-up={runners_up}"], lambda *_: None, "draftlane_testing.sleeping_services"
            )
            stack.push_async_callback(child.stop)
            await child.start()
            relays.append(Relay(child.address, 0))
            if role == "drafter" or both:
                await stack.enter_async_context(relays[-1].running())
            else:
                relays[-1].address = child.address
        target, drafter = (relay.address for relay in relays)
        print("round trip  streams  sequential  overlap  95% interval      bought  hits")
        for round_trip_ms, width in product(round_trips, streams):
            if width == streams[0]:
                for relay in relays:
                    relay.round_trip_ms = round_trip_ms
                tables = CostTables(Policy().max_depth, None, _CALIBRATE_SECONDS)
                calibration = await measure_costs(target, [drafter], tables, None)
            figures = await _cell(target, drafter, calibration, Load(prompts, 0.0, tokens, streams=width), rounds)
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
