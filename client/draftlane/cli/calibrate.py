"""`draftlane calibrate`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option

from draftlane.bench.calibrate import check_services, measure_costs
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.options import parse_output_file, parse_streams
from draftlane.cli.progress import counted_progress
from draftlane.cli.tables import print_table
from draftlane.policy import Policy
from draftlane.pricing.costs import HoldCosts, HoldTable, PassCosts, PassTable
from draftlane.pricing.outlook import break_even, padding_waste, speed_up
from draftlane.pricing.prices import Prices
from draftlane.pricing.run_ahead import is_worthwhile
from draftlane.protocol import ServiceInfo
from draftlane.replicas.calibration import Calibration, CostTables
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_proto.stored import move_aside

CALIBRATE_SECONDS = 15.0
_ACCEPTANCES = (0.5, 0.7, 0.9)


def calibrate(
    services: DeploymentOptions,
    out: Annotated[
        Path | None,
        Option(parser=parse_output_file, metavar="FILE", help="Save the costs, for use with --calibration."),
    ] = None,
    streams: Annotated[str, Option(help="The numbers of streams to give an outlook for.")] = "1,4,8,16",
    depth: Annotated[int, Option(min=1, max=MAX_DEPTH, help="The most drafts a round.")] = Policy().max_depth,
) -> None:
    """Measure what passes and holds cost, and show whether a drafter will pay."""
    widths = parse_streams(streams)
    calibration, info = asyncio.run(_measure(services, depth))
    if out:
        move_aside(out)
        calibration.save(out)
    target = calibration.target
    print(f"F, a pass of {target.subject.model} on {target.subject.hardware}")
    _print_passes(target.table)
    print(f"\nO, the rest of a round: {calibration.overhead_ms:.2f} ms")
    pass_ms = (costs := PassCosts(target.table)).current(info.max_rows)
    max_rows = info.max_rows
    runs_ahead = info.runs_ahead and is_worthwhile(costs.call_ms + calibration.overhead_ms, pass_ms[1] - costs.call_ms)
    for drafter in calibration.drafters:
        print(f"\nH, a hold of {drafter.subject.model} on {drafter.subject.hardware}")
        _print_holds(drafter.table)
        widths = [width for width in widths if width <= max_rows] or [max_rows]
        print("\nProjected from these costs, for a drafter whose drafts are each accepted at the given rate:")
        hold_ms = HoldCosts(drafter.table).current(widths[-1], depth)
        call_ms = costs.call_ms if runs_ahead else None
        prices = Prices(pass_ms, hold_ms, calibration.overhead_ms, call_ms=call_ms, host_ms=costs.host_ms)
        _print_outlook(prices, widths, depth)


async def _measure(services: DeploymentOptions, depth: int) -> tuple[Calibration, ServiceInfo]:
    services.require_one_target()
    async with deploy(services) as at:
        target, _ = await check_services(at.target, at.drafters, at.tls)
        with counted_progress("calibrating", None):
            tables = CostTables(depth, seconds=CALIBRATE_SECONDS)
            return await measure_costs(at.target, at.drafters, tables, at.tls), target


def _split(compute_ms: float, table: PassTable | HoldTable) -> list[str]:
    parts = compute_ms, table.queue_ms, table.network_ms
    return [f"{ms:.2f}" for ms in (sum(parts), *parts)]


def _print_passes(table: PassTable) -> None:
    rows = [[str(rows), *_split(ms, table)] for rows, ms in table.compute_ms.items()]
    print_table(["rows", "total ms", "compute", "queue", "network"], rows)


def _print_holds(table: HoldTable) -> None:
    points = [(lanes, depth, ms) for lanes, by_depth in table.compute_ms.items() for depth, ms in by_depth.items()]
    rows = [[str(lanes), str(depth), *_split(ms, table)] for lanes, depth, ms in points]
    print_table(["lanes", "depth", "total ms", "compute", "queue", "network"], rows)
    print(f"Catching up: {table.catch_up_ms:.2f} ms a token")


def _print_outlook(prices: Prices, widths: list[int], depth: int) -> None:
    rows = []
    for lanes in widths:
        least = break_even(prices, lanes, depth)
        gains = [f"{speed_up(prices, lanes, acceptance, depth):.2f}x" for acceptance in _ACCEPTANCES]
        rows.append(
            [
                str(lanes),
                "never" if least is None else f"{least:.2f}",
                *gains,
                f"{padding_waste(prices, lanes, depth):.0%}",
            ]
        )
    print_table(["streams", "break-even acceptance", *(f"at {each}" for each in _ACCEPTANCES), "padding waste"], rows)
