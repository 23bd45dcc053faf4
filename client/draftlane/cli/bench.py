"""`draftlane bench`."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from draftlane.bench.calibrate import check_services, measure_costs
from draftlane.bench.matrix import Matrix, OnProgress, Services
from draftlane.bench.provenance import describe_run
from draftlane.bench.relay import Relay
from draftlane.bench.report import Report
from draftlane.bench.run import Load
from draftlane.bench.table import table_of
from draftlane.bench.verdict import Cell, answer, assurance, complaints, differences, load_of, workload_of
from draftlane.cli.admin import ask
from draftlane.cli.bench_options import LoadOptions
from draftlane.cli.calibrate import CALIBRATE_SECONDS
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.keys import ApiKeyFile, KeyOptions
from draftlane.cli.options import parse_url
from draftlane.cli.policy_options import DraftingOptions
from draftlane.cli.progress import counted_progress
from draftlane.cli.tables import print_table, printable
from draftlane.engine.router import EngineOptions
from draftlane.errors import DraftlaneError
from draftlane.replicas.calibration import CostTables
from draftlane.rpc.transport import Transport

RunCell = Callable[[Load, OnProgress], Awaitable[list[Cell]]]


class UndecidedError(DraftlaneError):
    """No cell failed the gate, but not all passed it."""


def bench(
    services: DeploymentOptions,
    drafting: DraftingOptions,
    load: LoadOptions,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for report.json and report.html.")] = Path(
        "bench-report"
    ),
    resume: Annotated[
        bool, Option("--resume", help="Go on with the report in --out. With --gate, add to its undecided cells.")
    ] = False,
    gateway: Annotated[
        str | None, Option(parser=parse_url, metavar="URL", help="Load-test this gateway over HTTP, as it is set up.")
    ] = None,
    model: Annotated[str | None, Option(help="The model to test, if --gateway serves several.")] = None,
    api_key_file: ApiKeyFile = None,
) -> None:
    """Load-test drafting against plain decoding, and write a report with a verdict."""
    services.require_one_target()
    if load.link_delay and services.tls:
        raise BadParameter("--link-delay relays plaintext only, so it cannot go with --tls-ca")
    key = KeyOptions(api_key_file).api_key if gateway else None
    status = {}
    if model and not gateway:
        raise BadParameter("--model chooses among a gateway's models; --target-model starts a target")
    if gateway:
        if services != DeploymentOptions() or drafting != DraftingOptions() or load.link_delay:
            raise BadParameter("--gateway has its own services and policy, so it takes no flag for either")
        status = asyncio.run(ask(gateway, key))
        drafting = DraftingOptions(status["policy"], status["depth"])
        load = replace(load, fixed_depth=0)
    matrix = load.as_matrix(drafting.as_policy())
    if out.exists() and not out.is_dir():
        raise BadParameter(f"{out} is not a folder", param_hint="'--out'")
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out / "report.json", matrix.settings(), load.as_gate(), resume=resume)
    matrix = replace(matrix, earlier=report.cells)
    try:
        if not _loads_to_run(matrix, report):
            report.save()
        elif gateway:
            asyncio.run(_over_http(matrix, report, gateway, key, status, model))
        else:
            asyncio.run(_direct(matrix, report, services, drafting))
    finally:
        if report.cells:
            _show(report, matrix.policy.kind)
    _judge(report.cells, matrix.policy.kind, load.gate)


def _judge(cells: list[Cell], policy: str, gate: float | None) -> None:
    failed = differences(cells)
    undecided = []
    if gate is not None:
        failed = failed + complaints(cells, policy, "fail", gate)
        undecided = complaints(cells, policy, "inconclusive", gate)
    if found := failed or undecided:
        kind = DraftlaneError if failed else UndecidedError
        raise kind(found[0] + (f" (and {len(found) - 1} more)" if found[1:] else ""))


async def _direct(matrix: Matrix, report: Report, deployment: DeploymentOptions, drafting: DraftingOptions) -> None:
    async with AsyncExitStack() as stack:
        at = await stack.enter_async_context(deploy(deployment))
        target, infos = await check_services(at.target, at.drafters, at.tls)
        report.describe(describe_run(target, infos))
        matrix = matrix.suited_to(templated=target.has_chat_template)
        relays = [Relay(address, matrix.link_delay_ms) for address in at.drafters if matrix.link_delay_ms]
        drafters = [(await stack.enter_async_context(relay.running())).address for relay in relays] or at.drafters

        # Measured once, so that every cell starts from the same prices, and none pays for measuring them.
        with counted_progress("calibrating", None):
            tables = CostTables(matrix.policy.max_depth, drafting.stored_calibration(), CALIBRATE_SECONDS)
            calibration = await measure_costs(at.target, drafters, tables, at.tls)
        report.make_way()
        calibration.save(report.path.with_name("calibration.json"))

        names = (f"{info.model} {info.quantization}".strip() for info in infos)
        arms = matrix.arms(list(zip(names, drafters, strict=True)))
        services = Services(
            transport=Transport(at.tls),
            target=at.target,
            infos={at.target: target, **dict(zip(drafters, infos, strict=True))},
            options=EngineOptions(calibration=calibration, trace=stack.enter_context(drafting.tracing())),
        )

        async def run_cell(load: Load, on_progress: OnProgress) -> list[Cell]:
            cells = await matrix.run_directly(load, arms, services, on_progress)
            if load.streams and cells[0]["method"] == "blocks":
                place = printable(f"{workload_of(cells[0])}, {load_of(cells[0])}")
                print(f"{place}: the arms do not fit the cache together, so they alternate in blocks", file=sys.stderr)
            return cells

        await _run_cells(matrix, report, run_cell, asdict(calibration))


async def _over_http(
    matrix: Matrix, report: Report, url: str, key: str | None, status: dict[str, Any], model: str | None
) -> None:
    from draftlane.bench.over_http import HttpDriver, describe_gateway, targets_of
    from draftlane.gateway.client import GatewayClient

    def run_cell(load: Load, on_progress: OnProgress) -> Awaitable[list[Cell]]:
        drivers = [HttpDriver(load, gateway, model, draft=arm is not arms[0]) for arm in arms]
        return matrix.run_in_blocks(arms, drivers, on_progress)

    status = status | {"targets": targets_of(model, status)}
    report.describe(describe_gateway(status, url))
    report.make_way()
    matrix = matrix.suited_to(templated=any(row.get("has_chat_template") for row in status["targets"]))
    arms = matrix.arms([])
    async with GatewayClient.connect(url, key) as gateway:
        await _run_cells(matrix, report, run_cell, None)


def _loads_to_run(matrix: Matrix, report: Report) -> list[Load]:
    loads = matrix.loads
    undecided = filter(report.can_add_to, loads) if matrix.stopping.gate else ()
    return [*(load for load in loads if not report.has(load)), *undecided]


async def _run_cells(matrix: Matrix, report: Report, run_cell: RunCell, calibration: object) -> None:
    loads = _loads_to_run(matrix, report)
    with counted_progress("load test", len(loads)) as advance:
        for load in loads:
            shown = 0.0

            def show(share: float) -> None:
                nonlocal shown
                advance(share - shown)
                shown = share

            cells = await run_cell(load, show)
            report.add(load, cells, calibration, complete=all(each is load or report.has(each) for each in loads))
            show(1.0)


def _show(report: Report, policy: str) -> None:
    from draftlane.bench.page import render_page  # matplotlib is slow to import, and only this needs it

    print_table(*table_of(report.cells))
    page = report.path.with_name("report.html")
    page.write_text(render_page(report.content), encoding="utf-8", errors="replace")
    sentences = [*assurance(report.cells, policy, report.gate), *answer(report.cells, policy)]
    print(f"Times are p50 / p90 / p99. Report: {page}", *map(printable, sentences), sep="\n")
