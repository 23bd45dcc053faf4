"""One greedy stream at a fixed depth against our own plain decoding, through both services, alternating by prompt."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

import typer

from draftlane import Coordinator, Policy, Request
from draftlane.bench.workloads import Workload, built_in_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.inputs.prompts import read_workload
from draftlane.request import fresh_salt


@dataclass
class Totals:
    seconds: float = 0.0
    decode_seconds: float = 0.0  # after the first token; the drafter reads the prompt within this
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0

    async def add(self, coordinator: Coordinator, request: Request) -> tuple[int, ...]:
        started = time.perf_counter()
        timed = [(time.perf_counter(), chunk.reply) async for chunk in coordinator.stream(request)]
        (reply,) = [reply for _, reply in timed if reply]
        self.seconds += timed[-1][0] - started
        self.decode_seconds += timed[-1][0] - timed[0][0]
        self.tokens += len(reply.token_ids)
        self.drafted += reply.drafted
        self.accepted += reply.accepted
        return reply.token_ids


async def measure(workloads: list[Workload], prompts: int, tokens: int, depth: int) -> None:
    async with (
        deploy(DeploymentOptions()) as at,
        Coordinator.connect(at.target, at.drafter, policy=Policy("fixed", depth)) as coordinator,
    ):
        for workload in workloads:
            totals = {False: Totals(), True: Totals()}
            for index in range(prompts):
                order = (False, True) if index % 2 else (True, False)
                requests = [
                    Request(workload.prompt(index), max_tokens=tokens, draft=draft, cache_salt=fresh_salt())
                    for draft in order
                ]
                if len({await totals[request.draft].add(coordinator, request) for request in requests}) > 1:
                    raise SystemExit(f"{workload.name} prompt {index}: drafting changed the tokens")
            plain = totals[False]
            drafted = totals[True]
            print(
                f"{workload.name}: {plain.tokens} tokens, all equal; {drafted.accepted} of {drafted.drafted} accepted"
            )
            print(
                f"  tokens/s: {plain.tokens / plain.seconds:.2f} plain, {drafted.tokens / drafted.seconds:.2f} drafted"
            )
            whole = plain.seconds / drafted.seconds
            decoding = plain.decode_seconds / drafted.decode_seconds
            print(f"  speed-up: {whole:.2f}x whole, {decoding:.2f}x after the first token", flush=True)


def main(file: list[Path] | None = None, prompts: int = 16, tokens: int = 96, depth: int = 4) -> None:
    workloads = [read_workload(path) for path in file] if file else built_in_workloads()
    asyncio.run(measure(workloads, prompts, tokens, depth))


if __name__ == "__main__":
    typer.run(main)
