"""How busy plain decoding through a gateway keeps a target whose pass takes 6 ms, with running ahead and without.

The rival is a bare loop of passes over the same model, of which only the device's time counts.
"""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import aiohttp
import torch
import typer
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gateway_cost import serving
from benchmarks.random_models import write_model
from draftlane.bench.relay import Relay
from draftlane.cli.options import parse_streams
from draftlane.cli.processes import Child
from draftlane.pricing.confidence import ratio_interval
from draftlane_proto.sampling import Sampling
from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.model import Model, ModelOptions
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from draftlane_testing.simulated_device import PASS_MS

_ROUND_TRIP_MS = 2
_FIRST_TOKEN = 300


def bare_rate(model: Model, tokens: int) -> float:
    """Passes a second."""
    pages = PageTable()
    token = _FIRST_TOKEN
    before = model.backend.busy_ms
    model.pages.resize(pages, tokens)
    for position in range(tokens):
        launches = model.runner.stage([Span([token], position, pages, 1)])
        (choice,) = model.sampler.sample([SampleRequest(Sampling(), position + 1, 1)], launches)
        token = choice.token if choice else 0
    model.pages.resize(pages, 0)
    return 1000 * tokens / (model.backend.busy_ms - before)


async def _stream(session: aiohttp.ClientSession, url: str, tokens: int) -> None:
    """Reads one stream. It counts events and parses none, since it shares the cores."""
    body = {"prompt": [_FIRST_TOKEN], "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    async with session.post(f"{url}/v1/completions", json=body) as response:
        *events, last, _, _ = (await response.read()).split(b"\n\n")
    if len(events) + 1 != tokens or json.loads(last.removeprefix(b"data: "))["choices"][0]["finish_reason"] != "length":
        raise RuntimeError(f"a reply of {len(events) + 1} events ended with {last!r}")


async def _busy_seconds(session: aiohttp.ClientSession, address: str) -> float:
    async with session.get(f"http://{address}/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    return next(each.samples[0].value for each in families if each.name == "draftlane_service_compute_seconds")


async def measure(folder: str, widths: Sequence[int], *, simulated: bool, tokens: int, rounds: int) -> None:
    """Each figure is over whole requests, from before the first is sent until the last has ended."""
    model = load_model(folder, ModelOptions(device="cpu", threads=1))
    ready = dict[str, Any]()
    flags = [f"--model={folder}", "--device=cpu", "--threads=1", "--metrics-listen=127.0.0.1:0"]
    module, flags = ("draftlane_testing.simulated_device", flags) if simulated else ("draftlane", ["target", *flags])
    target = Child("target", flags, lambda _, record: ready.update(record), module=module)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(target.stop)
        await target.start()
        address = target.address
        if simulated:
            address = (await stack.enter_async_context(Relay(address, _ROUND_TRIP_MS).running())).address
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        gateways = {
            switch: await stack.enter_async_context(serving(f"--target={address}", f"--run-ahead={switch}"))
            for switch in ("auto", "off")
        }
        for width in widths:
            found: dict[str, list[tuple[float, float]]] = {switch: [] for switch in gateways}
            for gateway in gateways.values():
                await _stream(session, gateway.url, 16)
            for number in range(rounds):
                bare = 1000 / PASS_MS if simulated else await asyncio.to_thread(bare_rate, model, tokens)
                for switch in list(gateways)[:: -1 if number % 2 else 1]:
                    busy = await _busy_seconds(session, ready["metrics_address"])
                    started = time.perf_counter()
                    await asyncio.gather(*(_stream(session, gateways[switch].url, tokens) for _ in range(width)))
                    seconds = time.perf_counter() - started
                    busy = await _busy_seconds(session, ready["metrics_address"]) - busy
                    found[switch].append((tokens / seconds / bare, busy / seconds))
            name = f"{'simulated' if simulated else 'real':9} {1000 / bare:7.1f} {width:7}"
            print(name, *(_describe(*zip(*each, strict=True)) for each in found.values()), flush=True)


def _describe(ratios: Sequence[float], shares: Sequence[float]) -> str:
    low, high = ratio_interval(ratios) or (0, 0)
    return f"  {statistics.geometric_mean(ratios):.3f} ({low:.3f} to {high:.3f}) {statistics.mean(shares):6.1%}"


def main(streams: str = "1,4,16,64", tokens: int = 512, rounds: int = 8, real: bool = True) -> None:
    print(f"{'':28}{'by default':32}with --run-ahead off")
    print("device    pass ms streams", *[f"  {'over a bare loop':22} {'busy':>6}"] * 2)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "60M", torch.bfloat16, "cpu")
        if real:
            asyncio.run(measure(folder, [1], simulated=False, tokens=tokens, rounds=rounds))
        asyncio.run(measure(folder, parse_streams(streams), simulated=True, tokens=tokens, rounds=max(2, rounds // 2)))


if __name__ == "__main__":
    typer.run(main)
