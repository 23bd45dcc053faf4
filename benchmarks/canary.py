"""`swap-drafter --if-better` on real models, under streams whose every reply is compared with plain decoding's."""

import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import typer

from benchmarks import useless_drafter
from benchmarks.gateway_cost import events, serving
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.services import DEFAULT_DRAFTER
from draftlane.gateway.client import GatewayClient

_LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PROMPTS = 16


async def _reply(gateway: GatewayClient, index: int, **fields: object) -> list[int]:
    found: list[Any] = [event async for event in events(gateway, index, return_token_ids=True, **fields)]
    return [token for event in found for token in event["choices"][0]["token_ids"]]


async def _run(useless: Path, streams: int, tokens: int, deadline: float) -> None:
    names = {"a useless drafter": str(useless), "the 135M": DEFAULT_DRAFTER, "the 360M": _LARGER}
    async with (
        deploy(DeploymentOptions(drafter_model=list(names.values()))) as at,
        serving(f"--target={at.target}", f"--drafter={at.drafters[0]}") as gateway,
    ):
        addresses = dict(zip(names, at.drafters, strict=True))
        numbers = itertools.count()
        equal = []
        plain = await asyncio.gather(*(_reply(gateway, n, max_tokens=tokens, draft=False) for n in range(_PROMPTS)))

        async def stream() -> None:
            for index in (number % _PROMPTS for number in numbers):
                equal.append(await _reply(gateway, index, max_tokens=tokens) == plain[index])

        tasks = [asyncio.create_task(stream()) for _ in range(streams)]
        print(f"{streams} streams, starting with a useless drafter.")
        for name in ("the 135M", "the 360M", "a useless drafter"):
            flags = ("--if-better", f"--deadline={deadline}", f"--gateway={gateway.url}")
            started = time.monotonic()
            command = sys.executable, "-m", "draftlane", "swap-drafter", addresses[name], *flags
            pipe = asyncio.subprocess.PIPE
            process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
            out, error = await process.communicate()
            print(f"To {name}: exit {process.returncode} after {time.monotonic() - started:.0f} s")
            print(*(f"  {line}" for line in (out or error).decode().splitlines()[-3:]), sep="\n", flush=True)
        if not all(task.cancel() for task in tasks):
            await asyncio.gather(*(task for task in tasks if task.done()))
        print(f"{sum(equal)} of {len(equal)} replies equal plain decoding's.")


def main(streams: int = 2, tokens: int = 48, deadline: float = 150) -> None:
    with tempfile.TemporaryDirectory() as folder:
        useless_drafter.main(useless := Path(folder, "useless"))
        asyncio.run(_run(useless, streams, tokens, deadline))


if __name__ == "__main__":
    typer.run(main)
