"""A simulated target with the real lane table, page pool and arbiter, for studying how lanes share a cache."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from draftlane.errors import ServiceUnavailableError
from draftlane.protocol import ServiceInfo, StateReport, Timing, TokenizerFiles
from draftlane.rpc.clients import NeverSentError
from draftlane_host.lane_table import REFUSALS, LaneTable, status_of
from draftlane_proto.messages import Demand, Status, Verdict, Window
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool
from draftlane_target.arbiter import Arbiter
from draftlane_testing.client import BASE_INFO, FakeService
from draftlane_testing.clock import now
from draftlane_testing.model import VOCABULARY, tokenizer_files
from draftlane_testing.world import MACHINES

_MAX_CONTEXT = 4096


def next_token(tokens: Sequence[int], seed: int) -> int:
    return (seed + 7 * tokens[-1] + len(tokens)) % VOCABULARY


@dataclass
class Pass:
    ended: float
    rows: dict[int, int]  # by the first token of each lane's prompt


class PagedTarget(FakeService):
    """Several engines may share one. It verifies no drafts, and does not run ahead."""

    def __init__(self, cache_tokens: int = 65536, pass_ms: Callable[[int], float] = MACHINES["cpu"].pass_ms) -> None:
        self.pass_ms = pass_ms
        self.passes: list[Pass] = []
        self.total_pages = cache_tokens // PAGE_TOKENS
        self.on_pass: Callable[[dict[int, int]], object] = lambda rows: None  # is called as each pass begins
        self.starts = 0
        self._turn = asyncio.Lock()
        self.start()

    def start(self) -> None:
        self.starts += 1
        self.alive = True
        self.arbiter = Arbiter(now)
        self.lanes = LaneTable(PagePool(self.total_pages), _MAX_CONTEXT, VOCABULARY, now, share_prefixes=True)

    def kill(self) -> None:
        self.alive = False

    @property
    def used_pages(self) -> int:
        return self.total_pages - self.lanes.pages.free

    async def info(self) -> ServiceInfo:
        await asyncio.sleep(0.001)
        if not self.alive:
            raise NeverSentError("connection refused")
        return replace(
            BASE_INFO,
            instance_id=str(self.starts),
            max_context=_MAX_CONTEXT,
            page_tokens=PAGE_TOKENS,
            total_pages=self.total_pages,
            shares_prefixes=True,
        )

    def report(self, demand: Demand | None) -> StateReport:
        share = self.arbiter.share_for(demand) if demand else None
        return StateReport(free_pages=self.lanes.pages.free, share=share)

    async def tokenizer(self) -> TokenizerFiles:
        return tokenizer_files()

    async def step(self, numerics_id: str, windows: Sequence[Window], timeout: float) -> tuple[list[Verdict], Timing]:
        sent = now()
        async with self._call():
            began = now()
            verdicts = await self._run_pass(windows)
        return verdicts, Timing(
            (now() - sent) * 1000, queue_ms=(began - sent) * 1000, compute_ms=(now() - began) * 1000
        )

    async def release(self, keys: Sequence[str]) -> None:
        async with self._turn:
            self.lanes.release(keys)

    @asynccontextmanager
    async def _call(self) -> AsyncIterator[None]:
        """Takes the model's turn, and fails as a real call would if the target dies or restarts meanwhile."""
        if not self.alive:
            raise NeverSentError("connection refused")
        starts = self.starts

        def require_same_process() -> None:
            if not self.alive or self.starts != starts:
                raise ServiceUnavailableError("connection reset")

        async with self._turn:
            require_same_process()
            yield
            require_same_process()

    async def _run_pass(self, windows: Sequence[Window]) -> list[Verdict]:
        verdicts = []
        rows = Counter[int]()
        for window in windows:
            try:
                lane, tokens = self.lanes.open(window.entry, logit_rows=int(window.sample))
            except REFUSALS as refusal:
                verdicts.append(Verdict(status_of(refusal)))
                continue
            self.lanes.commit(lane, tokens)
            rows[lane.history.tokens[0]] += len(tokens)
            chosen = [next_token(lane.history.tokens, window.entry.sampling.seed or 0)] if window.sample else []
            verdicts.append(Verdict(Status(cached_tokens=lane.cached_tokens), chosen))
        assert rows.total() <= BASE_INFO.max_rows
        self.on_pass(dict(rows))
        await asyncio.sleep(self.pass_ms(rows.total()) / 1000 if rows.total() else 0.001)
        self.passes.append(Pass(now(), dict(rows)))
        return verdicts
