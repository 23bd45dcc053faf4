"""`draftlane bench`."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from draftlane.bench.calibrate import check_services, measure_costs
from draftlane.bench.matrix import Arm, Matrix, Report, Runner, direct_runner, run_cell
from draftlane.bench.provenance import describe_run
from draftlane.bench.relay import Relay
from draftlane.bench.run import Load, Run
from draftlane.bench.summary import failures
from draftlane.bench.table import HEADINGS, table_row
from draftlane.bench.workloads import built_in_workloads
from draftlane.cli.admin import ask
from draftlane.cli.calibrate import CALIBRATE_SECONDS
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.inputs.prompts import read_workloads
from draftlane.cli.keys import ApiKeyFile, KeyOptions
from draftlane.cli.options import parse_streams, parse_url
from draftlane.cli.policy_options import DraftingOptions
from draftlane.cli.progress import counted_progress
from draftlane.cli.tables import print_table
from draftlane.errors import DraftlaneError
from draftlane.policy import PLAIN
from draftlane.replicas.calibration import CostTables
from draftlane_proto.sampling import MAX_DEPTH, Sampling, check_range


def bench(
    services: DeploymentOptions,
    drafting: DraftingOptions,
    streams: Annotated[str | None, Option(help="Concurrent streams. [default: 1,4,8,16]")] = None,
    tokens: Annotated[int | None, Option(min=2, help="Tokens a stream in each run. [default: 512]")] = None,
    rounds: Annotated[int | None, Option(min=1, help="Runs of each arm in each cell. [default: 3]")] = None,
    temperature: Annotated[list[float] | None, Option(help="May be repeated. [default: 0 and 1]")] = None,
    prompts: Annotated[
        list[Path] | None, Option(metavar="FILE", help="In place of the built-in. May be repeated.")
    ] = None,
    fixed_depth: Annotated[int, Option(min=0, max=MAX_DEPTH, help="Of the fixed arm; 0 leaves it out.")] = 4,
    link_delay: Annotated[float, Option(metavar="MS", help="Added to the drafter's round trip.")] = 0,
    gate: Annotated[
        float | None, Option(metavar="RATIO", help="Fail if --policy is slower than this, beyond noise.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Default to 1 and 4 streams, 32 tokens, 2 rounds, greedy.")] = False,
    out: Annotated[Path, Option(metavar="DIR", help="For report.json and report.html.")] = Path("bench-report"),
    resume: Annotated[bool, Option("--resume", help="Keep the finished cells of the report in --out.")] = False,
    gateway: Annotated[
        str | None, Option(parser=parse_url, metavar="URL", help="Load-test this gateway over HTTP, as it is set up.")
    ] = None,
    model: Annotated[str | None, Option(help="With --gateway: which model, if it serves several.")] = None,
    api_key_file: ApiKeyFile = None,
) -> None:
    """Load-test drafting against plain decoding, and write a report."""
    check_range("--link-delay", link_delay, 0, 4000)
    check_range("--gate", gate or 0, 0)
    services.require_one_target()
    if link_delay and services.tls:
        raise BadParameter("--link-delay relays plaintext only, so it cannot go with --tls-ca")
    key, status = KeyOptions(api_key_file).api_key if gateway else None, {}
    if model and not gateway:
        raise BadParameter("--model chooses among a gateway's models; --target-model starts a target")
    if gateway:
        if services != DeploymentOptions() or drafting != DraftingOptions() or link_delay:
            raise BadParameter("--gateway has its own services and policy, so it takes no flag for either")
        status = asyncio.run(ask(gateway, key))
        drafting, fixed_depth = DraftingOptions(status["policy"], status["depth"]), 0
    temperatures = [Sampling(temperature=each).temperature for each in temperature or ([0.0] if quick else [0.0, 1.0])]
    matrix = Matrix(
        workloads=read_workloads(prompts) if prompts else built_in_workloads(),
        temperatures=sorted(set(temperatures)),
        streams=parse_streams(streams or ("1,4" if quick else "1,4,8,16")),
        tokens=tokens or (32 if quick else 512),
        rounds=rounds or (2 if quick else 3),
        policy=drafting.as_policy(),
        fixed_depth=fixed_depth,
        link_delay_ms=link_delay,
    )
    if out.exists() and not out.is_dir():
        raise BadParameter(f"{out} is not a folder", param_hint="'--out'")
    out.mkdir(parents=True, exist_ok=True)
    report = Report(out / "report.json", matrix.settings(), resume=resume)
    try:
        if not report.content["complete"]:
            asyncio.run(
                _over_http(matrix, report, gateway, key, status, model)
                if gateway
                else _direct(matrix, report, services, drafting)
            )
    finally:
        if report.cells:
            _show(report)
    if found := failures(report.cells, matrix.policy.kind, gate):
        raise DraftlaneError(found[0] + (f" (and {len(found) - 1} more)" if found[1:] else ""))


async def _direct(matrix: Matrix, report: Report, services: DeploymentOptions, drafting: DraftingOptions) -> None:
    async with AsyncExitStack() as stack:
        at = await stack.enter_async_context(deploy(services))
        target, infos = await check_services(at.target, at.drafters, at.tls)
        report.describe(describe_run(target, infos))
        matrix = matrix.suited_to(templated=target.has_chat_template)
        relays = [Relay(address, matrix.link_delay_ms) for address in at.drafters if matrix.link_delay_ms]
        drafters = [(await stack.enter_async_context(relay.running())).address for relay in relays] or at.drafters

        # Measured once, so that every run starts from the same prices, and none pays for measuring them.
        with counted_progress("calibrating", None):
            tables = CostTables(matrix.policy.max_depth, drafting.stored_calibration(), CALIBRATE_SECONDS)
            calibration = await measure_costs(at.target, drafters, tables, at.tls)
        report.make_way()
        calibration.save(calibration_file := report.path.with_name("calibration.json"))

        names = (f"{info.model} {info.quantization}".strip() for info in infos)
        arms = matrix.arms(list(zip(names, drafters, strict=True)))
        runner = direct_runner(at.target, at.tls, calibration_file, stack.enter_context(drafting.tracing()))
        await _run_cells(matrix, report, runner, arms, asdict(calibration))


async def _over_http(
    matrix: Matrix, report: Report, url: str, key: str | None, status: dict[str, Any], model: str | None
) -> None:
    from draftlane.bench.over_http import describe_gateway, run_http_arm, targets_of
    from draftlane.gateway.client import GatewayClient

    def runner(arm: Arm, load: Load, first_prompt: int, on_tokens: Callable[[int], None]) -> Awaitable[Run]:
        return run_http_arm(gateway, load, first_prompt, on_tokens, draft=arm.policy is not PLAIN, model=model)

    status = status | {"targets": targets_of(model, status)}
    report.describe(describe_gateway(status, url))
    report.make_way()
    matrix = matrix.suited_to(templated=any(row.get("has_chat_template") for row in status["targets"]))
    async with GatewayClient.connect(url, key) as gateway:
        await _run_cells(matrix, report, runner, matrix.arms([]), None)


async def _run_cells(matrix: Matrix, report: Report, runner: Runner, arms: list[Arm], calibration: object) -> None:
    loads = [load for load in matrix.loads if not report.has(load)]
    # A run takes about as long as the square root of its streams, which keeps the time left steady.
    work = sum(math.sqrt(load.streams) for load in loads) * matrix.tokens * matrix.rounds * len(arms)
    with counted_progress("load test", work) as advance:
        for load in loads:
            on_tokens = partial(_advance, advance, 1 / math.sqrt(load.streams))
            cells = await run_cell(runner, arms, load, matrix.rounds, on_tokens)
            report.update(cells=report.cells + cells, calibration=calibration, complete=load is loads[-1])


def _advance(advance: Callable[[float], None], weight: float, tokens: int) -> None:
    advance(weight * tokens)


def _show(report: Report) -> None:
    from draftlane.bench.page import render_page  # matplotlib is slow to import, and only this needs it

    print_table(HEADINGS, map(table_row, report.cells))
    page = report.path.with_name("report.html")
    page.write_text(render_page(report.content), encoding="utf-8", errors="replace")
    print(f"Times are median / p99. Report: {page}")
