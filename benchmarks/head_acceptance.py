"""What a head from `draftlane train-head` makes when it is served under the fixed policy, beside its own report."""

import asyncio
import json
from pathlib import Path

import typer

from draftlane import Coordinator, Policy, Request
from draftlane.bench.workloads import built_in_workloads
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.inputs.prompts import read_workload
from draftlane.cli.tables import print_table
from draftlane.request import Reply, fresh_salt

_BUILT_IN_TOKENS = 128


def _row(name: str, replies: list[Reply]) -> list[str]:
    """A reply's first token is left out, since no draft can help it."""
    tokens = sum(len(reply.token_ids) - 1 for reply in replies)
    rounds = sum(reply.rounds - 1 for reply in replies)
    accepted = sum(reply.accepted for reply in replies)
    tested = accepted + sum(reply.rejected for reply in replies)
    return [name, str(len(replies)), f"{tokens / rounds:.3f}", f"{accepted / tested:.3f}"]


async def _serve(folder: Path, kept_back_tokens: int) -> None:
    report = json.loads((folder / "training.json").read_text())
    workloads = [(each, _BUILT_IN_TOKENS) for each in built_in_workloads()]
    workloads.append((read_workload(folder / "work/kept-back.jsonl"), kept_back_tokens))
    served = {}
    async with (
        deploy(DeploymentOptions(target_model=report["target_model"], drafter_model=[str(folder)])) as at,
        Coordinator.connect(at.target, at.drafter, policy=Policy("fixed", report["depth"])) as coordinator,
    ):
        for workload, tokens in workloads:
            requests = [Request(each, max_tokens=tokens, cache_salt=fresh_salt()) for each in workload.conversations]
            served[workload.name] = list(await asyncio.gather(*map(coordinator.generate, requests)))
    own = [str(report["kept_back_replies"]), f"{report['tokens_a_round']:.3f}", f"{report['acceptance']:.3f}"]
    rows = [
        _row("built-in code", served["code"]),
        _row("built-in chat", served["chat"]),
        _row("built-in, both", served["code"] + served["chat"]),
        _row("kept back", served["kept-back"]),
        ["kept back, as reported", *own],
    ]
    print_table(["prompts", "replies", "tokens a round", "acceptance"], rows)


def main(folder: Path, max_tokens: int = typer.Option(256, help="As `train-head` was given it.")) -> None:
    asyncio.run(_serve(folder, max_tokens))


if __name__ == "__main__":
    typer.run(main)
