"""Sends a gateway the most that its limits let a client send, and measures what that costs another client's stream.

The target is a tiny random model with the default pair's tokenizer and context, so that the waits are the gateway's.
"""

import asyncio
import json
import multiprocessing
import statistics
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import aiohttp
import typer

from benchmarks.capped_gateway import capped_gateway, save_model
from benchmarks.hostile_clients import CHAT, COMPLETIONS, HELLO, INPUTS, Sender
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.tables import print_table


def _stand_by(url: str, longest_wait: Any) -> None:
    """Reads streams in a process of its own, and times the wait for each token from the one before, across requests
    too.
    """
    body = json.dumps({"prompt": "Hello", "max_tokens": 8000, "ignore_eos": True, "stream": True}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    last = None
    while True:
        for line in opener.open(url + COMPLETIONS, body):
            if line.startswith(b'data: {"id"'):
                now = time.monotonic()
                longest_wait.value = max(longest_wait.value, now - (last or now), 1e-9)
                last = now


async def _beside_a_stream(target: str, name: str, inputs: list[Callable[[Sender], Awaitable[list[int]]]]) -> list[str]:
    context = multiprocessing.get_context("spawn")
    async with capped_gateway(target, "--trace=/dev/full") as gateway:
        longest_wait = context.Value("d", 0.0)
        (bystander := context.Process(target=_stand_by, args=(gateway.url, longest_wait))).start()
        try:
            while not longest_wait.value and bystander.is_alive():
                await asyncio.sleep(0.05)
            started = time.monotonic()
            answers = await asyncio.gather(*(each(gateway.sender) for each in inputs))
            seconds = time.monotonic() - started
            statuses = Counter(code for each in answers for code in each)
            await asyncio.sleep(1)  # a wait is known only once it ends
            wait = f"{longest_wait.value:.2f}" if bystander.is_alive() else "failed"
        finally:
            bystander.kill()
        replies = ", ".join(f"{count} x {code}" for code, count in sorted(statuses.items()))
        return [name, replies, f"{seconds:.2f}", f"{gateway.peak_mib:.0f}", wait]


async def _ratio(first: Callable[[], Awaitable[object]], second: Callable[[], Awaitable[object]], rounds: int) -> str:
    times: dict[object, list[float]] = {first: [], second: []}
    for number in range(rounds):
        for arm in (first, second)[:: -1 if number % 2 else 1]:
            started = time.monotonic()
            await arm()
            times[arm].append(time.monotonic() - started)
    return f"{statistics.median(a / b for a, b in zip(*times.values(), strict=True)):.2f}"


async def _ratios(target: str) -> None:
    async with (
        capped_gateway(target) as gateway,
        aiohttp.ClientSession(gateway.url, headers={"Connection": "close"}) as new,
    ):
        wide = {"messages": HELLO, "n": 128, "max_tokens": 20, "ignore_eos": True, "temperature": 0}
        stops = {"stop": [f" {letter}" * 128 for letter in "abcdefghijklmnop"]}
        post = gateway.sender.post
        short = {"prompt": "Hi", "max_tokens": 1}
        ratio = await _ratio(partial(post, CHAT, wide | stops), partial(post, CHAT, wide), 20)
        print(f"n = 128 with 16 stop strings of 256 characters, over none: {ratio}")
        ratio = await _ratio(partial(post, COMPLETIONS, short), partial(Sender(new, "").post, COMPLETIONS, short), 40)
        print(f"A request on a kept connection, over one on a new connection: {ratio}")


def _loads(scale: int) -> dict[str, list[dict[str, Any]]]:
    chat = {"messages": HELLO, "max_tokens": 64, "ignore_eos": True}
    logprobs = {"logprobs": True, "top_logprobs": 20}
    return {
        "16 streams": [chat | {"stream": True}] * 16 * scale,
        "8 prompts of 750 tokens": [chat | {"messages": [{"role": "user", "content": " a b" * 375 * scale}]}] * 8,
        "12 choices with 20 alternatives": [chat | logprobs | {"n": 12 * scale}],
        "8 replies of 200 tokens with 20 alternatives": [chat | logprobs | {"max_tokens": 200 * scale}] * 8,
    }


async def _growth(target: str, name: str) -> list[str]:
    found = []
    for scale in (1, 10):
        async with capped_gateway(target) as gateway:
            gateway.reset_peak()
            cpu_seconds = gateway.cpu_seconds
            mib = gateway.peak_mib
            statuses = await asyncio.gather(*(gateway.sender.post(CHAT, body) for body in _loads(scale)[name]))
            assert set(statuses) == {200}, statuses
            found += [f"{gateway.cpu_seconds - cpu_seconds:.2f}", f"{gateway.peak_mib - mib:.1f}"]
    return [name, *found]


async def _run(folder: str, parts: list[str]) -> None:
    async with deploy(DeploymentOptions(target_model=folder, no_drafter=True, kv_cache_size=2**28)) as at:
        cases = {name: [each] for name, each in INPUTS.items() if "each" in parts or name in parts}
        cases |= {"all at once": list(INPUTS.values())} if "together" in parts else {}
        if rows := [await _beside_a_stream(at.target, name, inputs) for name, inputs in cases.items()]:
            print_table(("input", "statuses", "seconds", "gateway's peak MiB", "bystander's longest wait, s"), rows)
        if "ratios" in parts:
            await _ratios(at.target)
        if "growth" in parts:
            rows = [await _growth(at.target, name) for name in _loads(1)]
            print_table(("load", "gateway CPU s", "added MiB", "at ten times: CPU s", "added MiB"), rows)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help="each, together, ratios, growth, or an input.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        asyncio.run(_run(folder, parts or ["each", "together", "ratios", "growth"]))


if __name__ == "__main__":
    typer.run(main)
