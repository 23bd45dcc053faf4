"""The int8 drafter against the 16-bit one, and the suffix drafter against plain decoding."""

import asyncio
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import typer

from benchmarks.timing import median_ratio
from draftlane import Coordinator, Policy, Reply, Request, Sampling
from draftlane.bench.workloads import Workload, built_in_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.inputs.prompts import read_workload
from draftlane.lanes.cursor import CacheCursor
from draftlane.policy import PLAIN
from draftlane.replicas.profiler import dummy_entry
from draftlane.request import fresh_salt
from draftlane.rpc.clients import DrafterClient
from draftlane_proto.messages import Hold

_TURNS = ("plain", "new", "seen"), ("new", "seen", "plain")


async def hold_costs(addresses: Sequence[str], rounds: int = 25) -> None:
    """Times holds as the coordinator sees them, with the call included."""
    clients = list(map(DrafterClient, addresses))
    instances = [(await client.info()).instance_id for client in clients]
    for lanes in (1, 4, 8, 16):
        times = defaultdict(list)
        cursors = [CacheCursor() for _ in range(lanes)]
        for _ in range(rounds):
            for client, instance in zip(clients, instances, strict=True):
                _, timing = await client.propose(instance, [Hold(dummy_entry(cursor), 4) for cursor in cursors], 10)
                times[client].append(timing.total_ms)
        wide, narrow = times.values()
        print(
            f"a hold of 4 for {lanes} lanes: int8 {median_ratio(narrow, wide):.2f} of {statistics.median(wide):.1f} ms"
        )
    await asyncio.gather(*(client.close() for client in clients))


async def int8(workloads: Sequence[Workload], prompts: int, tokens: int) -> None:
    """Acceptance is drafts accepted over drafts tested, on the same replies."""
    async with deploy(DeploymentOptions(drafter_kind=["model", "int8"])) as at:
        await hold_costs(at.drafters)
        for workload, temperature in ((workload, each) for workload in workloads for each in (0, 1)):
            settings = [Sampling(temperature=temperature, seed=index) for index in range(prompts)]
            requests = [Request(workload.prompt(i), max_tokens=tokens, sampling=s) for i, s in enumerate(settings)]
            runs: list[list[Reply]] = []
            for drafter in at.drafters:
                async with Coordinator.connect(at.target, drafter, policy=Policy("fixed", 1)) as coordinator:
                    runs.append(await asyncio.gather(*map(coordinator.generate, requests)))
            if len({tuple(reply.token_ids for reply in run) for run in runs}) > 1:
                raise SystemExit("the drafter changed the tokens")
            tested = [sum(reply.accepted + reply.rejected for reply in run) for run in runs]
            wide, narrow = (sum(reply.accepted for reply in run) / n for run, n in zip(runs, tested, strict=True))
            print(
                f"{workload.name}, T = {temperature}: 16-bit {wide:.3f}, int8 {narrow:.3f}, of {tested[0]}", flush=True
            )


async def suffix(workloads: Sequence[Workload], prompts: int, tokens: int) -> None:
    """One greedy stream, priced, timed from the first token. The drafter keeps all earlier replies, as in service."""
    async with deploy(DeploymentOptions(drafter_kind=["suffix"])) as at, AsyncExitStack() as stack:
        plain = await stack.enter_async_context(Coordinator.connect(at.target, policy=PLAIN))
        priced = await stack.enter_async_context(Coordinator.connect(at.target, at.drafter))
        for workload in workloads:
            seconds = defaultdict[str, float](float)
            salt = fresh_salt()
            requests = [Request(workload.prompt(index), max_tokens=tokens, cache_salt=salt) for index in range(prompts)]
            turns = [(arm, i) for i in range(prompts) for arm in _TURNS[i % 2]]
            replies = Counter[tuple[int, ...]]()
            for arm, index in turns:
                stream = (plain if arm == "plain" else priced).stream(requests[index])
                timed = [(time.perf_counter(), chunk.token_ids) async for chunk in stream]
                seconds[arm] += timed[-1][0] - timed[0][0]
                replies[index, *(token for _, chunk in timed for token in chunk)] += 1
            if len(replies) > prompts:
                raise SystemExit("the drafter changed the tokens")
            new, seen = (seconds["plain"] / seconds[arm] for arm in ("new", "seen"))
            print(f"{workload.name}, suffix over plain: {new:.2f} on new replies, {seen:.2f} on seen ones", flush=True)


def main(kind: str, file: list[Path] | None = None, prompts: int = 8, tokens: int = 96) -> None:
    """KIND is int8 or suffix."""
    workloads = [read_workload(path) for path in file] if file else built_in_workloads()
    asyncio.run({"int8": int8, "suffix": suffix}[kind](workloads, prompts, tokens))


if __name__ == "__main__":
    typer.run(main)
