"""Has a cell's arms take turns until the result is known. See the method in docs/load-test.md."""

import asyncio
import itertools
import random
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Literal, TypeVar

from draftlane.bench.direct import DirectDriver
from draftlane.bench.driver import Driver
from draftlane.bench.estimate import Estimate, Evidence, from_blocks, from_slices
from draftlane.bench.run import ArmRecord
from draftlane.bench.verdict import Gate, is_settled
from draftlane.errors import DraftlaneError

Method = Literal["slices", "blocks"]
Turns = AsyncGenerator[None, None]
"""Yields each time that every arm has had a turn."""
Item = TypeVar("Item")

_SLICE_ROUNDS = 2  # a slice is this many rounds of the arm that makes the most tokens in a round
_RUN_PASSES = 16  # the fewest passes in a slice while a target runs ahead, since a run takes a few to stop
_ARRIVAL_BLOCKS = 6  # blocks of arrivals are sized so that this many fill the time allowed
_LEAST_ARRIVALS = 8  # requests in each block
# With less than this, a narrow interval may be luck.
_LEAST_TURNS: dict[Method, int] = {"slices": 40, "blocks": 10}
_LEAST_REPLIES = 8
_ROUNDS_TO_FULL_WIDTH = 3
_LOOK_SPACING = 1.25  # looks are this many times as far into the run as the one before


@dataclass(frozen=True, kw_only=True)
class Stopping:
    max_seconds: float
    gate: Gate | None = None
    rounds: int | None = None  # the most replies of full length for each stream


def balanced_orders(items: Sequence[Item], generator: random.Random) -> Iterator[list[Item]]:
    """Yields orders for the arms' turns.

    Each random order is followed by its reverse, so that neither drift nor a rhythm of the machine favours an arm.
    """
    while True:
        order = generator.sample(items, len(items))
        yield order
        yield order[::-1]


async def in_slices(drivers: Sequence[DirectDriver], generator: random.Random) -> Turns:
    async with AsyncExitStack() as stack:
        for driver in drivers:
            await stack.enter_async_context(driver.resident())
        tokens = 0.0
        all_totals = [driver.run.totals for driver in drivers]
        run_passes = 0
        for order in balanced_orders(drivers, generator):
            tokens_a_round = max(
                totals["tokens"] / max(1, totals["tokens"] - totals["accepted"]) for totals in all_totals
            )
            before = run_passes
            run_passes = sum(totals["passes_run_ahead"] for totals in all_totals)
            least = _RUN_PASSES if run_passes > before else 0
            tokens += drivers[0].load.streams * max(least, round(_SLICE_ROUNDS * max(1.0, tokens_a_round)))
            for driver in order:
                await driver.slice(tokens)
            yield


async def in_blocks(drivers: Sequence[Driver], generator: random.Random, max_seconds: float) -> Turns:
    load = drivers[0].load
    seconds = max_seconds / len(drivers)
    first_prompt = 0
    count = max(_LEAST_ARRIVALS, round(load.request_rate * seconds / _ARRIVAL_BLOCKS)) if load.request_rate else 0
    for order in balanced_orders(drivers, generator):
        before = [len(driver.run.exchanges) for driver in drivers]
        gaps = [generator.expovariate(load.request_rate) for _ in range(count)]
        for driver in order:
            if gaps:
                await driver.arrivals(first_prompt, list(itertools.accumulate(gaps)), patience=seconds)
            else:
                await driver.block(first_prompt, load.tokens)
        first_prompt += max(len(driver.run.exchanges) - known for driver, known in zip(drivers, before, strict=True))
        yield


def evidence_of(run: ArmRecord, plain: ArmRecord, method: Method) -> Evidence:
    """An arm's samples, including those from the cell's earlier runs."""
    if method == "slices":
        return run.earlier + Evidence.of_turns(run.turns, plain.turns, run.replies, least_turns=2)
    return run.earlier + Evidence.of_turns(run.turns, plain.turns)


def estimate(run: ArmRecord, plain: ArmRecord, method: Method) -> Estimate:
    return (from_slices if method == "slices" else from_blocks)(evidence_of(run, plain, method))


async def until_known(
    turns: Turns,
    method: Method,
    stopping: Stopping,
    *,
    plain: ArmRecord,
    tested: Sequence[ArmRecord],
    on_progress: Callable[[float], None] = lambda share: None,
) -> None:
    """Takes turns until the tested arms' speeds are known, or a limit is reached.

    `on_progress` is told what share of the time allowed has passed.
    """
    clock = asyncio.get_running_loop().time
    load = plain.load
    next_look = float(_LEAST_TURNS[method])
    started = clock()
    async with aclosing(turns):
        async for _ in turns:
            share = (clock() - started) / stopping.max_seconds
            on_progress(min(1.0, share))
            rounds = len(plain.turns) if method == "blocks" else plain.produced / (load.streams * load.tokens)
            if load.streams and not plain.totals["rounds"]:
                if rounds >= _ROUNDS_TO_FULL_WIDTH:
                    cause = "raise --tokens, or the target's --max-rows or cache"
                    raise DraftlaneError(f"{load.streams} streams never all decoded at once: {cause}")
                continue
            if share >= 1:
                return
            is_last = stopping.rounds and rounds >= stopping.rounds
            if is_last and all(estimate(run, plain, method).spread for run in tested):
                return
            if len(plain.turns) >= next_look:
                next_look *= _LOOK_SPACING
                # A drafter's catch-up is paid at a reply's start, and repaid by its end.
                has_replies = sum(each.is_finished for each in plain.exchanges) >= max(_LEAST_REPLIES, load.streams)
                if has_replies and all(is_settled(estimate(run, plain, method), stopping.gate) for run in tested):
                    return
