"""Serves a head one team's traffic beside a learner, and measures what it learns and what collecting costs.

The team turns the documentation of parameters into JSON. Its prompts are the real docstrings of the installed
transformers, and none is used twice.
"""

import asyncio
import random
import re
import signal
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from matplotlib.figure import Figure

from draftlane import Message, Policy, Request
from draftlane.bench.alternation import balanced_orders
from draftlane.cli.deployment import Deployment, DeploymentOptions, deploy
from draftlane.cli.processes import Child
from draftlane.cli.tables import print_table
from draftlane.coordinator import running
from draftlane.engine.engine import Engine
from draftlane.engine.job import Job
from draftlane.engine.router import EngineOptions
from draftlane.policy import PLAIN
from draftlane.pricing.confidence import ratio_interval
from draftlane.replicas.learner import LearnerOptions
from draftlane.request import Reply, fresh_salt
from draftlane.rpc.transport import Transport

app = typer.Typer(add_completion=False)

_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
_SCOPE = "team"
_TOKENS = 128
_SLICE_TOKENS = 16
_TASK = 'Describe this parameter as a JSON object with the keys "name", "type", "required", "default" and "summary".'
_PARAMETER = re.compile(r"^ +(\w+ \(`[^\n]+\)):\n +([A-Z][^\n]{30,160}?\.)\s", re.MULTILINE)
_Model = Annotated[str, typer.Option(help="The model that the head is for.")]


class _Check(NamedTuple):
    minutes: float
    version: str
    frozen_tokens_a_round: float
    tokens_a_round: float
    speed_ratios: Sequence[float]  # for each prompt


def _team_requests() -> Iterator[Request]:
    spec = find_spec("transformers")
    assert spec
    assert spec.origin
    by_summary = {
        summary: heading
        for path in sorted(Path(spec.origin).parent.rglob("*.py"))
        for heading, summary in _PARAMETER.findall(path.read_text())
    }
    prompts = [f"{_TASK}\n\n{heading}: {summary}" for summary, heading in by_summary.items()]
    random.Random(0).shuffle(prompts)
    for prompt in prompts:
        yield Request([Message("user", prompt)], max_tokens=_TOKENS)
    raise typer.BadParameter(f"the {len(prompts)} prompts have run out")


@asynccontextmanager
async def _services(head: Path, target_model: str, *flags: str) -> AsyncIterator[tuple[Deployment, Child]]:
    with tempfile.TemporaryDirectory() as store:
        arguments = ["learner", f"--model={head}", f"--target-model={target_model}", f"--store={store}", *flags]
        learner = Child("learner", arguments, lambda name, record: _show(record))
        try:
            async with deploy(DeploymentOptions(target_model=target_model, drafter_model=[str(head)])) as at:
                await learner.start()
                yield at, learner
        finally:
            await learner.stop()


def _show(record: dict[str, Any]) -> None:
    if record.get("event") != "ready":
        typer.echo(record, err=True)


@asynccontextmanager
async def _engine(at: Deployment, policy: Policy, learner: Child | None) -> AsyncIterator[Engine]:
    engine = Engine(
        Transport(), EngineOptions(policy=policy, learner=LearnerOptions(learner.address) if learner else None)
    )
    async with running(engine, at.targets, at.drafters):
        await _until_learner(engine, attached=True)
        yield engine


async def _until_learner(engine: Engine, *, attached: bool) -> None:
    while (status := engine.learning_status(lambda scope: True)) and status["attached"] != attached:
        await asyncio.sleep(0.1)


async def _reply(engine: Engine, request: Request, scope: str = "") -> tuple[Reply, float]:
    """Returns the reply, and the seconds from its first token to its last. No prefix is shared."""
    job = engine.submit([Request(request.prompt, max_tokens=request.max_tokens, cache_salt=fresh_salt())], scope=scope)
    try:
        await job.start()
        await job.take()
        began = time.perf_counter()
        await job.take(whole=True)
        return job.lanes[0].reply(), time.perf_counter() - began
    finally:
        job.close()


async def _check(engine: Engine, plain: Engine, learner: Child, requests: Sequence[Request], minutes: float) -> _Check:
    """Decodes each request alone with either head. The learner is frozen meanwhile, so no lane is on trial."""
    assert learner.process
    learner.process.send_signal(signal.SIGSTOP)
    try:
        expected = await asyncio.gather(*(_reply(plain, each) for each in requests))
        await _until_learner(engine, attached=False)
        replies: dict[str, list[tuple[Reply, float]]] = {"": [], _SCOPE: []}
        for index, request in enumerate(requests):
            for scope in sorted(replies, reverse=bool(index % 2)):
                replies[scope].append(await _reply(engine, request, scope))
    finally:
        learner.process.send_signal(signal.SIGCONT)
    for own in replies.values():
        if [reply.token_ids for reply, _ in own] != [reply.token_ids for reply, _ in expected]:
            raise SystemExit("a reply differs from plain decoding")
    frozen, learnt = (
        sum(len(reply.token_ids) - 1 for reply, _ in own) / sum(reply.rounds - 1 for reply, _ in own)
        for own in replies.values()
    )
    ratios = [before / after for (_, before), (_, after) in zip(*replies.values(), strict=True)]
    status = engine.learning_status(lambda scope: True)
    version = next((each["version"][:8] for each in status["scopes"]), "first") if status else "first"
    await _until_learner(engine, attached=True)
    return _Check(minutes, version, frozen, learnt, ratios)


async def _serve(engine: Engine, requests: Iterator[Request], streams: int, until: float) -> int:
    """Sends waves of requests. Each is followed by a pause as long, since the learner has no cores of its own."""
    count = 0
    while (began := time.monotonic()) < until:
        await asyncio.gather(*(_reply(engine, each, _SCOPE) for each in islice(requests, streams)))
        count += streams
        await asyncio.sleep(min(time.monotonic() - began, until - time.monotonic()))
    return count


async def _learn(
    head: Path, target_model: str, minutes: float, checks: int, streams: int, prompts: int
) -> list[_Check]:
    requests = _team_requests()
    found = []
    served = 0
    async with (
        _services(head, target_model) as (at, learner),
        _engine(at, Policy("fixed"), learner) as engine,
        _engine(at, PLAIN, None) as plain,
    ):
        began = time.monotonic()
        for number in range(1, checks + 1):
            served += await _serve(engine, requests, streams, began + 60 * minutes * number / checks)
            count = prompts * (4 if number == checks else 1)
            found.append(
                await _check(engine, plain, learner, list(islice(requests, count)), (time.monotonic() - began) / 60)
            )
            typer.echo(found[-1], err=True)
        status = engine.learning_status(lambda scope: True)
    assert status
    promotions = sum(each["promotions"] for each in status["scopes"])
    print(f"{served} requests gave {status['samples_sent']} samples, and {promotions} versions were promoted.")
    return found


def _with_interval(ratios: Sequence[float]) -> str:
    low, high = ratio_interval(ratios) or (0, 0)
    return f"{statistics.geometric_mean(ratios):.3f} ({low:.3f} to {high:.3f})"


def _plot(checks: Sequence[_Check], path: Path) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    minutes = [0.0, *(each.minutes for each in checks)]
    rounds = [each.tokens_a_round / each.frozen_tokens_a_round for each in checks]
    speeds = [statistics.geometric_mean(each.speed_ratios) for each in checks]
    axes.plot(minutes, [1, *rounds], marker="o", label="Tokens a round")
    axes.plot(minutes, [1, *speeds], marker="s", label="One stream's speed")
    axes.set(xlabel="Minutes of serving", ylabel="Over the frozen head")
    axes.legend()
    figure.savefig(path)


@app.command()
def gain(
    head: Path,
    target_model: _Model = _TARGET,
    minutes: Annotated[float, typer.Option(help="For the traffic, with all the checks but the last.")] = 60,
    checks: int = 6,
    streams: int = 8,
    prompts: Annotated[int, typer.Option(min=2, help="In each check. The last has four times as many.")] = 6,
    plot: Path = Path("learning.svg"),
) -> None:
    """Compares the scope's version with the frozen head now and then, on prompts that neither has seen."""
    found = asyncio.run(_learn(head, target_model, minutes, checks, streams, prompts))
    rows = [
        [
            f"{each.minutes:.0f}",
            each.version,
            f"{each.frozen_tokens_a_round:.2f}",
            f"{each.tokens_a_round:.2f}",
            f"{each.tokens_a_round / each.frozen_tokens_a_round:.2f}",
            _with_interval(each.speed_ratios),
        ]
        for each in found
    ]
    print_table(["minutes", "version", "frozen tokens a round", "learnt", "ratio", "one stream's speed"], rows)
    print("Every reply that was checked equals plain decoding.")
    _plot(found, plot)


async def _advance(engine: Engine, job: Job, tokens: int) -> float:
    """Lets a suspended job go on until each reply has that many tokens. Returns the seconds that it took."""
    began = time.perf_counter()
    job.suspend(False)
    while any(not lane.done and lane.output_length < tokens for lane in job.lanes):
        await job.take()
    job.suspend(True)
    while engine.has_unrecorded_passes:  # they belong to this slice
        await asyncio.sleep(0.001)
    return time.perf_counter() - began


async def _in_slices(wave: Sequence[Request], orders: Iterator[list[Engine]]) -> dict[Engine, float]:
    """Has the engines take short turns at the same requests. Returns the seconds of each, with its prompts."""
    jobs = {}
    with ExitStack() as stack:
        for engine in next(orders):
            requests = [replace(each, cache_salt=fresh_salt()) for each in wave]
            jobs[engine] = stack.enter_context(closing(engine.submit(requests, scope=_SCOPE)))
            jobs[engine].suspend(True)
            await jobs[engine].start()
        seconds = dict.fromkeys(jobs, 0.0)
        for tokens in range(_SLICE_TOKENS, _TOKENS + 1, _SLICE_TOKENS):
            for engine in next(orders):
                seconds[engine] += await _advance(engine, jobs[engine], tokens)
    return seconds


async def _cost(head: Path, target_model: str, pairs: int, streams: int) -> list[list[str]]:
    requests = _team_requests()
    rows = []
    async with _services(head, target_model, f"--session-tokens={2**40}") as (at, learner):
        for name, policy in (("the head drafts", Policy("fixed")), ("no hold", PLAIN)):
            async with _engine(at, policy, learner) as collecting, _engine(at, policy, None) as alone:
                orders = balanced_orders([collecting, alone], random.Random(0))
                ratios = []
                for _ in range(pairs):
                    seconds = await _in_slices(list(islice(requests, streams)), orders)
                    ratios.append(seconds[collecting] / seconds[alone])
                status = collecting.learning_status(lambda scope: True)
                assert status
                rows.append([name, f"{status['samples_sent']} of {pairs * streams}", _with_interval(ratios)])
    return rows


@app.command()
def cost(head: Path, target_model: _Model = _TARGET, pairs: int = 40, streams: int = 1) -> None:
    """Times the same requests with and without a learner, in alternating slices. That learner never trains."""
    rows = asyncio.run(_cost(head, target_model, pairs, streams))
    print_table(["case", "replies sampled", "time over that with no learner"], rows)


if __name__ == "__main__":
    app()
