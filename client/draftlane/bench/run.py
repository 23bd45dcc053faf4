"""One arm's run through one cell: keeps every stream busy until the cell's tokens are made."""

import asyncio
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any

from draftlane.bench.workloads import Workload
from draftlane.coordinator import Coordinator
from draftlane.engine.trace import Trace
from draftlane.errors import DraftlaneError, InvalidRequestError
from draftlane.request import Request, fresh_salt
from draftlane_proto.sampling import Sampling

_LEAST_REFILL_TOKENS = 16

Connect = Callable[[Trace], AbstractAsyncContextManager[Coordinator]]


@dataclass(frozen=True)
class Load:
    workload: Workload
    temperature: float
    streams: int
    tokens: int  # a stream
    reply_tokens: int  # the most in one reply


@dataclass
class Run:
    """Only rounds at full width count: every stream decoding, and no prompt in the pass. Holds in the other rounds
    count too, though their tokens do not, because that is where a drafter catches up on a prompt."""

    load: Load
    produced: int = 0
    totals: Counter[str] = field(default_factory=Counter)
    replies: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by prompt index
    first_token_ms: list[float] = field(default_factory=list)
    between_tokens_ms: list[float] = field(default_factory=list)
    predictions: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    _last_round_ended: float = 0.0

    @property
    def tokens_to_go(self) -> int:
        return self.load.streams * self.load.tokens - self.produced

    @property
    def tokens_per_second(self) -> float:
        return 1000 * self.totals["tokens"] / self.totals["ms"]

    def count(self, record: dict[str, Any]) -> None:
        totals, calls = self.totals, {name: record[name] for name in ("step", "hold") if record[name]}
        self.produced += record["tokens"]
        if record["lanes"] == self.load.streams and not record["prompt_rows"]:
            totals.update({name: record[name] for name in ("tokens", "drafted", "accepted", "pricing_ms")})
            network_ms = sum(call["network_ms"] for call in calls.values())
            totals.update(
                {"rounds": 1, "ms": (record["time"] - self._last_round_ended) * 1000, "network_ms": network_ms}
            )
            for name, call in calls.items():
                if call["predicted_ms"]:
                    self.predictions[name].append((call["predicted_ms"], call["actual_ms"]))
        elif record["hold"]:
            totals["ms"] += record["hold"]["actual_ms"]
        self._last_round_ended = record["time"]
        decisions = record["decisions"]
        if offered := sum(bool(decision["offered"]) for decision in decisions):
            kept = sum(bool(decision["kept"]) for decision in decisions)
            totals.update(holds_offered=offered, holds_kept=kept, budget_slots=len(decisions))


async def run_arm(connect: Connect, load: Load, first_prompt: int, on_tokens: Callable[[int], None]) -> Run:
    """`connect` makes a new coordinator, so the arm starts cold: no lanes, no cache and nothing learnt."""
    run, finished = Run(load), asyncio.Event()

    def on_round(record: dict[str, Any]) -> None:
        if not finished.is_set():
            on_tokens(min(record["tokens"], run.tokens_to_go))
            run.count(record)
            if run.tokens_to_go <= 0:
                finished.set()

    async def tokens_of(request: Request) -> AsyncIterator[Sequence[int]]:
        async for chunk in coordinator.stream(request):
            yield chunk.token_ids

    async with connect(on_round) as coordinator:
        return await keep_streams_busy(run, finished, tokens_of, first_prompt)


async def keep_streams_busy(
    run: Run, finished: asyncio.Event, tokens_of: Callable[[Request], AsyncIterator[Sequence[int]]], first_prompt: int
) -> Run:
    load, prompts, clock = run.load, itertools.count(first_prompt), asyncio.get_running_loop().time
    salt = fresh_salt()

    async def one_reply(index: int) -> None:
        # A late reply will be cut off, and says so, or its catch-up would be priced over tokens it never has.
        max_tokens = min(load.reply_tokens, max(_LEAST_REFILL_TOKENS, 2 * math.ceil(run.tokens_to_go / load.streams)))
        sampling, last = Sampling(temperature=load.temperature, seed=index), clock()
        request = Request(load.workload.prompt(index), max_tokens=max_tokens, sampling=sampling, cache_salt=salt)
        async for tokens in tokens_of(request):
            count, gap_ms, last = len(tokens), (clock() - last) * 1000, clock()
            (run.between_tokens_ms if run.replies[index] else run.first_token_ms).extend([gap_ms / count] * count)
            run.replies[index] += tokens

    async def stream() -> None:
        while not finished.is_set():
            index = next(prompts)
            try:
                await one_reply(index)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{load.workload.origin(index)}: {error}") from None

    tasks = [asyncio.create_task(finished.wait()), *(asyncio.create_task(stream()) for _ in range(load.streams))]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if not run.totals["tokens"]:
        raise DraftlaneError(
            f"{load.streams} streams never all decoded at once: raise --tokens, or the target's --max-rows or cache"
        )
    return run
