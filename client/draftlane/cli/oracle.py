"""`draftlane oracle`."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from draftlane.bench.calibrate import check_services
from draftlane.bench.extraction import json_workload, tools_workload
from draftlane.bench.oracle import FORMAT_VERSION, count_replies, run_oracle
from draftlane.bench.provenance import describe_run
from draftlane.bench.workloads import Workload, built_in_workloads
from draftlane.cli.bench_options import parse_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.options import parse_output_file, parse_streams
from draftlane.cli.progress import counted_progress
from draftlane.cli.tables import print_table
from draftlane.coordinator import running
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.errors import DraftlaneError
from draftlane.policy import Policy, Switch
from draftlane.rpc.target import STEP_TIMEOUT
from draftlane.rpc.transport import Transport
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_proto.stored import move_aside, write_stored


def oracle(
    services: DeploymentOptions,
    tokens: Annotated[int, Option(min=3, help="The most tokens in each reply.")] = 64,
    streams: Annotated[str, Option(help="The numbers of concurrent streams to try.")] = "1,4,8,16",
    workload: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="The workloads: code, chat, json or tools. [default: all that the target serves]"),
    ] = None,
    depth: Annotated[int, Option(min=1, max=MAX_DEPTH, help="The number of drafts in each round.")] = 4,
    overlap: Annotated[Literal["on", "off"], Option(help="Draft during passes.")] = "off",
    run_ahead: Annotated[Switch, Option(help="Let the target decode without waiting for each call.")] = "auto",
    out: Annotated[Path, Option(parser=parse_output_file, metavar="FILE", help="Where to write the receipt.")] = Path(
        "oracle.json"
    ),
) -> None:
    """Check that drafting and batching change no token and no logit, and write a receipt."""
    services.require_one_target()
    if services.drafter_count != 1:
        raise BadParameter("the oracle needs a drafter, and only one: give --drafter or --drafter-model")
    receipt = asyncio.run(
        _run(
            services,
            parse_workloads(workload, _all_workloads()),
            tokens,
            parse_streams(streams),
            Policy("fixed", depth, overlap=overlap, trees="on", run_ahead=run_ahead),
        )
    )
    move_aside(out)
    write_stored(out, "oracle", FORMAT_VERSION, receipt)

    columns = "cell", "kind", "rounds", "drafted", "accepted", "equal"
    print_table(columns, ([str(row[name]) for name in columns] for row in receipt["oracles"]))
    summary = receipt["summary"]
    print(f"{summary['cells']} cells, {summary['oracles']} comparisons, {summary['exactness_failures']} not equal")
    if not summary["any_draft_rejected"]:
        print("No draft was ever rejected, so rollback was not tested.")
    if receipt["metadata"]["inexact"]:
        print("The target failed its own check of row invariance, and runs with --allow-inexact.")
    print(f"Receipt: {out}")
    if not summary["passed"]:
        raise DraftlaneError(summary["failures"][0])


def _all_workloads() -> list[Workload]:
    return [*built_in_workloads(), json_workload(), tools_workload()]


async def _run(
    services: DeploymentOptions, named: list[Workload], tokens: int, streams: list[int], policy: Policy
) -> dict[str, Any]:
    async with deploy(services) as at:
        target, drafters = await check_services(at.target, at.drafters, at.tls)
        is_served = {"json": target.grammar_engine, "tools": target.grammar_engine and target.has_chat_template}
        chosen = named or [each for each in _all_workloads() if is_served.get(each.name, True)]
        workloads = [replace(each, templated=target.has_chat_template) for each in chosen]
        metadata = describe_run(target, drafters) | {"tokens": tokens, "streams": streams, "depth": policy.depth}
        metadata["overlap"] = policy.overlap == "on" and drafters[0].drafts_ahead
        metadata["passes_run_ahead"] = 0

        def count(record: dict[str, Any]) -> None:
            metadata["passes_run_ahead"] += record["ran_ahead"]

        # A round that went on without its drafts would test nothing, so the drafter gets as long as the target.
        engine = Engine(Transport(at.tls), EngineOptions(policy=policy, trace=count, hold_timeout=STEP_TIMEOUT))
        async with running(engine, [at.target], at.drafters) as coordinator:
            with counted_progress("oracle", count_replies(workloads, streams)) as advance:
                findings = await run_oracle(
                    coordinator, workloads, streams, tokens, lambda: advance(1), drafter_learns=drafters[0].learns
                )
    return findings.receipt(metadata, at.lifecycle)
