"""What the head from `benchmarks.train_head` makes when it is served, to set beside that recipe's own evaluation."""

import asyncio
import shutil
import tempfile
from pathlib import Path

import typer
from safetensors.torch import load_file, save_file

from benchmarks.train_head.evaluation import Acceptance
from benchmarks.train_head.model import BLOCK
from benchmarks.train_head.prompts import EVALUATED_TOKENS, TARGET, unseen_prompts
from draftlane import Coordinator, Message, Policy, Request
from draftlane.cli.deployment import DeploymentOptions, deploy


async def _report(heads: dict[str, Path]) -> None:
    async with deploy(DeploymentOptions(target_model=TARGET, drafter_model=list(map(str, heads.values())))) as at:
        for name, prompts in unseen_prompts().items():
            requests = [Request([Message("user", prompt)], max_tokens=EVALUATED_TOKENS) for prompt in prompts]
            for label, address in zip(heads, at.drafters, strict=True):
                async with Coordinator.connect(at.target, address, policy=Policy("fixed", BLOCK)) as coordinator:
                    replies = await asyncio.gather(*map(coordinator.generate, requests))
                found = Acceptance(
                    rounds=sum(reply.rounds - 1 for reply in replies),
                    accepted=sum(reply.accepted for reply in replies),
                    rejected=sum(reply.rejected for reply in replies),
                )
                print(f"{name}{label}: {found}", flush=True)


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as zeroed:
        shutil.copy(folder / "config.json", zeroed)
        tensors = load_file(folder / "model.safetensors")
        save_file(tensors | {"fc.weight": tensors["fc.weight"] * 0}, Path(zeroed, "model.safetensors"))
        asyncio.run(_report({"": folder, ", features zeroed": Path(zeroed)}))


if __name__ == "__main__":
    typer.run(main)
