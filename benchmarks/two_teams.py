"""One API key does everything that could hurt the others, all at once, while another key sends short requests.

Rounds of that alternate with rounds of a harmless load, which has as many clients and bodies as large. In both, one of
two targets and the drafter freeze as the round begins.
"""

import asyncio
import io
import itertools
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import typer

from benchmarks.capped_gateway import MEMORY_CAP_BYTES, capped_gateway, save_model
from benchmarks.hostile_clients import CHAT, COMPLETIONS, HELLO
from draftlane import Coordinator, Question, Request
from draftlane.cli.processes import Child
from draftlane.cli.tables import print_table
from draftlane.policy import PLAIN

_KEYS = {"batch": "batch-key", "other": "other-key"}
_RESPONSES = "/v1/responses"
_TEMPLATE = (  # whose calls are in a tagged format
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call><function={{ call.function.name }}><parameter=>{% endfor %}"
    "{% endfor %}"
)
_SHORT = {"prompt": "Hi", "max_tokens": 8, "ignore_eos": True}
_ORDINARY = {"messages": [{"role": "user", "content": " a b" * 50}], "max_tokens": 8, "ignore_eos": True}
_OTHERS_REQUESTS = {
    "a short chat": _ORDINARY,
    "the same in 20 KB, under a schema": _ORDINARY
    | {"metadata": {"note": "x" * 20_000}, "structured_outputs": {"json": {"type": "string"}}},
}


@dataclass(frozen=True)
class Load:
    """What some clients send, each again when it has its answer."""

    clients: int
    path: str
    body: dict[str, Any]
    harmless: dict[str, Any]  # it is padded to the size of `body`
    harmless_clients: int = 0  # if fewer, so that they fit the queue
    patience_seconds: float | None = None  # after which they hang up


def _held_to(max_tokens: int, **output: object) -> Load:
    plain = {"prompt": "Hi", "max_tokens": max_tokens, "ignore_eos": True}
    return Load(1, COMPLETIONS, plain | {"structured_outputs": output}, plain)


def _loads() -> list[Load]:
    calls = [{"type": "function_call", "call_id": str(n), "name": "f", "arguments": "{}"} for n in range(4096)]
    properties = {f"p{n}": {"$ref": "#/$defs/d"} for n in range(20_000)}
    parameters = {"type": "object", "$defs": {"d": {"const": "x" * 120_000}}, "properties": properties}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    numbers = {"format": {"type": "text", "schema": {"examples": [1] * 10**6}}}
    response = {"input": "Hi", "max_output_tokens": 16}
    forced = "start: /[0-9]{{60}}/ c{{{}}}\nc: /(ab ){{1000}}/"
    return [
        _held_to(1500, json={"type": "string", "maxLength": 10_000}),
        _held_to(51, regex="[0-9]{50}a{NUMBER}"),
        *(_held_to(64, grammar=forced.format(count)) for count in (2000, 9000)),
        Load(8, COMPLETIONS, _SHORT | {"structured_outputs": {"regex": "[a-z]{9}"}}, _SHORT),
        Load(1000, COMPLETIONS, _SHORT, _SHORT, harmless_clients=256),
        Load(7, COMPLETIONS, _SHORT | {"n": 128}, _SHORT | {"n": 128}, harmless_clients=2),
        Load(10, _RESPONSES, {"input": calls}, response, patience_seconds=1),
        Load(1, CHAT, {"messages": HELLO, "tools": tools, "tool_choice": "required"}, _ORDINARY),
        Load(23, _RESPONSES, response | {"text": numbers}, response),
    ]


@dataclass
class Findings:
    seconds: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in _OTHERS_REQUESTS})
    statuses: Counter[str] = field(default_factory=Counter)  # of the first key
    gateway_mib: float = 0.0
    target_mib: float = 0.0


def _send_as_the_other_key(url: str, seconds: float) -> dict[str, list[float]]:
    """Sends the other key's requests, in a process of its own. Any status but 200 raises."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    times: dict[str, list[float]] = {name: [] for name in _OTHERS_REQUESTS}
    ends_at = time.monotonic() + seconds
    while time.monotonic() < ends_at:
        for name, body in _OTHERS_REQUESTS.items():
            started = time.monotonic()
            headers = {"Authorization": f"Bearer {_KEYS['other']}"}
            opener.open(urllib.request.Request(url + CHAT, json.dumps(body).encode(), headers)).read()
            times[name].append(time.monotonic() - started)
    return times


async def _keep_sending(http: aiohttp.ClientSession, load: Load, body: bytes, statuses: Counter[str]) -> None:
    """Where the body says NUMBER, each request has another, so that no grammar is met twice."""
    has_number = b"NUMBER" in body
    for number in itertools.count(120_000):
        data = io.BytesIO(body.replace(b"NUMBER", b"%d" % number) if has_number else body)
        try:
            async with asyncio.timeout(load.patience_seconds), http.post(load.path, data=data) as response:
                await response.read()
        except TimeoutError:
            statuses["hung up"] += 1
            continue
        statuses[str(response.status)] += 1
        await asyncio.sleep(0 if response.ok else 1)


def _clients(http: aiohttp.ClientSession, statuses: Counter[str], *, is_hostile: bool) -> list[Awaitable[None]]:
    clients: list[Awaitable[None]] = []
    for number, load in enumerate(_loads()):
        tenant = {"user": str(number)}  # or the flood would keep the others from having their effect
        body = json.dumps(load.body | tenant, separators=(",", ":")).encode()
        body = body if is_hostile else json.dumps(load.harmless | tenant).encode().ljust(len(body))
        count = load.clients if is_hostile else load.harmless_clients or load.clients
        clients += (_keep_sending(http, load, body, statuses) for _ in range(count))
    return clients


async def _keep_reading_a_long_text(target: str, *, is_hostile: bool) -> None:
    """Keeps a long text in the target. The gateway has no route for `decide`, so this has a coordinator of its own."""
    async with Coordinator.connect(target, policy=PLAIN) as coordinator:
        for salt in map(str, itertools.count()):
            if is_hostile:
                await coordinator.decide(" a b" * 3000, [Question("?", ["yes", "no"])], raw=True, cache_salt=salt)
            else:
                await coordinator.generate(Request(" a b" * 3000, max_tokens=1, cache_salt=salt))


def _mib_with_children(process: psutil.Process) -> float:
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):  # it has just ended
            total += each.memory_full_info().pss
    return total / 2**20


async def _watch_memory(measure: Callable[[], float], findings: Findings) -> None:
    while True:
        findings.target_mib = max(findings.target_mib, await asyncio.to_thread(measure))
        if findings.target_mib * 2**20 > MEMORY_CAP_BYTES:
            raise MemoryError("the target and its grammars' workers have grown by over 1 GiB")
        await asyncio.sleep(0.25)


async def _round(
    services: list[Child], added_mib: Callable[[], float], findings: Findings, seconds: float, *, is_hostile: bool
) -> None:
    target, frozen_target, drafter = services
    flags = f"--target={frozen_target.address}", f"--drafter={drafter.address}", "--policy=fixed"
    async with AsyncExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        gateway = await stack.enter_async_context(capped_gateway(target.address, *flags, keys=_KEYS))
        await asyncio.wrap_future(pool.submit(_send_as_the_other_key, gateway.url, 1))
        for process in map(_process_of, (frozen_target, drafter)):
            process.suspend()
            stack.callback(process.resume)
        work = _clients(gateway.sender.http, findings.statuses, is_hostile=is_hostile)
        work += _keep_reading_a_long_text(target.address, is_hostile=is_hostile), _watch_memory(added_mib, findings)
        tasks: list[asyncio.Future[Any]] = list(map(asyncio.ensure_future, work))
        tasks.append(asyncio.wrap_future(pool.submit(_send_as_the_other_key, gateway.url, seconds)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            times = done.pop().result()  # only the other key ends without an error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for name, own in times.items():
            findings.seconds[name] += own
        findings.gateway_mib = max(findings.gateway_mib, gateway.peak_mib)
    if dead := [each.name for each in services if each.process and each.process.returncode is not None]:
        raise RuntimeError(f"the {dead[0]} has died")


def _process_of(child: Child) -> psutil.Process:
    assert child.process
    return psutil.Process(child.process.pid)


async def _run(folder: str, rounds: int, seconds: float) -> dict[bool, Findings]:
    async with AsyncExitStack() as stack:
        services = []
        for role in ("target", "target", "drafter"):
            services.append(Child(role, [role, f"--model={folder}", f"--kv-cache-size={2**25}"], lambda *_: None))
            stack.push_async_callback(services[-1].stop)
            await services[-1].start()
        target = _process_of(services[0])
        cap = target.memory_info().data + MEMORY_CAP_BYTES
        target.rlimit(resource.RLIMIT_DATA, (cap, cap))
        start_mib = _mib_with_children(target)
        findings = {False: Findings(), True: Findings()}
        for is_hostile in itertools.islice(itertools.cycle((False, True, True, False)), 2 * rounds):
            await _round(
                services,
                lambda: _mib_with_children(target) - start_mib,
                findings[is_hostile],
                seconds,
                is_hostile=is_hostile,
            )
        return findings


def _show(harmless: Findings, hostile: Findings) -> None:
    rows = []
    summaries: dict[str, Callable[[list[float]], float]] = {"median": statistics.median, "longest": max}
    for name, (statistic, summary) in itertools.product(_OTHERS_REQUESTS, summaries.items()):
        usual, beside = (summary(each.seconds[name]) for each in (harmless, hostile))
        rows.append([name, statistic, f"{usual:.2f}", f"{beside:.2f}", f"{beside / usual:.2f}"])
    print_table(("the other key's request", "", "harmless, s", "hostile, s", "ratio"), rows)
    for name, found in (("Harmless", harmless), ("Hostile", hostile)):
        statuses = ", ".join(f"{count} x {status}" for status, count in sorted(found.statuses.items()))
        print(f"{name}: the first key got {statuses}, and the other {sum(map(len, found.seconds.values()))} x 200.")
        print(f"  The gateway peaked at {found.gateway_mib:.0f} MiB, and the target added {found.target_mib:.0f} MiB.")


def main(rounds: int = 2, seconds: float = 60) -> None:
    """Compares a hostile load with a harmless one.

    It fails if a process dies or outgrows its cap, or if the other key is refused.
    """
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        Path(folder, "chat_template.jinja").write_text(_TEMPLATE)
        findings = asyncio.run(_run(folder, rounds, seconds))
    _show(findings[False], findings[True])


if __name__ == "__main__":
    typer.run(main)
