"""Targets on a fake clock, with the real lane table, page pool and arbiter, behind real engines."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from benchmarks.fake_model import VOCABULARY, tokenizer_files
from benchmarks.simulation import MACHINES, FakeTransport
from draftlane import Policy, Request, Sampling
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.errors import ServiceUnavailableError
from draftlane.protocol import ServiceInfo, Timing
from draftlane.rpc.clients import NeverSentError
from draftlane_host.lane_table import REFUSALS, LaneTable, status_of
from draftlane_proto.messages import Demand, Share, Status, Verdict
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool
from draftlane_target.arbiter import Arbiter

MAX_ROWS = 256


def now():
    return asyncio.get_running_loop().time()


def next_token(tokens, seed):
    return (seed + 7 * tokens[-1] + len(tokens)) % VOCABULARY


def plain_reply(prompt, length, seed):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens, seed))
    return tokens[len(prompt) :]


@dataclass
class Pass:
    ended: float
    rows: dict  # by the first token of each lane's prompt


class Target:
    def __init__(self, cache_tokens=65536, pass_ms=MACHINES["cpu"].pass_ms):
        self.pass_ms = pass_ms
        self.passes = []
        self.total_pages = cache_tokens // PAGE_TOKENS
        self.on_pass = lambda rows: None  # as each begins
        self.turn = asyncio.Lock()
        self.starts = 0
        self.start()

    def start(self):
        self.starts += 1
        self.alive = True
        self.arbiter = Arbiter(now)
        self.lanes = LaneTable(PagePool(self.total_pages), 4096, VOCABULARY, now, share_prefixes=True)

    def kill(self):
        self.alive = False

    @property
    def used_pages(self):
        return self.total_pages - self.lanes.pages.free

    @asynccontextmanager
    async def call(self):
        if not self.alive:
            raise NeverSentError("connection refused")
        starts = self.starts

        def check():
            if not self.alive or self.starts != starts:
                raise ServiceUnavailableError("connection reset")

        async with self.turn:
            check()
            yield
            check()

    async def run_pass(self, windows):
        verdicts = []
        rows = {}
        for window in windows:
            try:
                lane, tokens = self.lanes.open(window.entry, logit_rows=int(window.sample))
            except REFUSALS as refusal:
                verdicts.append(Verdict(status_of(refusal)))
                continue
            self.lanes.commit(lane, tokens)
            first = lane.history.tokens[0]
            rows[first] = rows.get(first, 0) + len(tokens)
            chosen = [next_token(lane.history.tokens, window.entry.sampling.seed)] if window.sample else []
            verdicts.append(Verdict(Status(cached_tokens=lane.cached_tokens), chosen))
        assert sum(rows.values()) <= MAX_ROWS
        self.on_pass(rows)
        await asyncio.sleep(self.pass_ms(sum(rows.values())) / 1000 if any(rows.values()) else 0.001)
        self.passes.append(Pass(now(), rows))
        return verdicts


class Client:
    """One engine's view of a target, as TargetClient gives it."""

    def __init__(self, address, target):
        self.address = address
        self._target = target
        self._releases = set()
        self.free_pages = 0
        self.draining = False
        self.share = Share()
        self.demand = Demand

    def _hear(self, demand):
        self.free_pages = self._target.lanes.pages.free
        self.share = self._target.arbiter.share_for(demand)

    async def info(self):
        await asyncio.sleep(0.001)
        if not self._target.alive:
            raise NeverSentError("connection refused")
        self._hear(self.demand())
        names = dict.fromkeys(("model", "revision", "tokenizer_fingerprint", "numerics_id", "hardware"), "simulated")
        sizes = {"vocabulary_size": VOCABULARY, "max_context": 4096, "max_rows": MAX_ROWS, "page_tokens": PAGE_TOKENS}
        own = {"instance_id": str(self._target.starts), "total_pages": self._target.total_pages}
        return ServiceInfo(**names, **sizes, **own, shares_prefixes=True)

    async def tokenizer(self):
        return tokenizer_files()

    async def step(self, numerics_id, windows, timeout):
        sent = now()
        demand = self.demand()
        async with self._target.call():
            began = now()
            verdicts = await self._target.run_pass(windows)
        self._hear(demand)
        return verdicts, Timing((now() - sent) * 1000, (began - sent) * 1000, (now() - began) * 1000)

    def release(self, keys):
        async def send():
            async with self._target.turn:
                self._target.lanes.release(keys)
                self.free_pages = self._target.lanes.pages.free

        self._releases.add(task := asyncio.create_task(send()))
        task.add_done_callback(self._releases.discard)

    @property
    def is_releasing(self):
        return bool(self._releases)

    async def releases_done(self, timeout=None):
        if self._releases:
            await asyncio.wait(self._releases, timeout=timeout)

    async def close(self):
        await self.releases_done()


@asynccontextmanager
async def engine_on(*targets):
    clients = {str(index): Client(str(index), target) for index, target in enumerate(targets)}
    engine = Engine(FakeTransport(clients), EngineOptions(policy=Policy("fixed")))
    try:
        await engine.start(list(clients), [], strict=True)
        yield engine
    finally:
        await engine.close()


@dataclass
class Stream:
    """One request, known in a target's passes by `first`. It checks its own tokens."""

    first: int
    prompt_tokens: int
    max_tokens: int
    choices: int = 1
    key: str = ""
    tenant: str = ""
    priority: int = 0
    began: float = 0.0
    arrivals: list = field(default_factory=list)

    async def run(self, engine):
        prompt = [self.first % VOCABULARY, *(token % VOCABULARY for token in range(1, self.prompt_tokens))]
        terms = {"max_tokens": self.max_tokens, "sampling": Sampling(temperature=1, seed=self.first)}
        requests = [Request(prompt, **terms, choice=index, priority=self.priority) for index in range(self.choices)]
        self.began = now()
        job = engine.submit(requests, key=self.key, tenant=self.tenant)
        try:
            await job.start()
            while await job.take():
                self.arrivals.append(now())
            expected = [plain_reply(prompt, self.max_tokens, lane.sampling.seed) for lane in job.lanes]
            assert [list(lane.reply().token_ids) for lane in job.lanes] == expected
        finally:
            job.close()
        return self

    def start(self, engine):
        return asyncio.create_task(self.run(engine))


async def until(condition):
    async with asyncio.timeout(3600):
        while not condition():
            await asyncio.sleep(0.05)
