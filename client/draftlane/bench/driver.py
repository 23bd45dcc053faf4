"""Puts one arm under a cell's load for a block: a turn that starts with no lanes and leaves none."""

import asyncio
import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence

from draftlane.bench.estimate import Work
from draftlane.bench.run import ArmRecord, Exchange, Load
from draftlane.errors import DraftlaneError, InvalidRequestError, OverloadedError
from draftlane.request import Request, fresh_salt
from draftlane_proto.sampling import Sampling

_LEAST_REFILL_TOKENS = 16

Tasks = list[asyncio.Task[object]]


class Driver(ABC):
    def __init__(self, load: Load) -> None:
        self.load = load
        self.run = ArmRecord(load)
        self._salt = fresh_salt()
        self._turn_over = asyncio.Event()
        self._block_ends_at = math.inf  # tokens produced

    @abstractmethod
    async def _send(self, request: Request, exchange: Exchange) -> None:
        """Passes the reply to `_add_tokens` as it comes."""

    async def block(self, first_prompt: int, tokens_a_stream: int) -> None:
        """Keeps every stream busy, from the prompt with this number, until that many tokens are made."""
        run = self.run
        streams = self.load.streams
        self._block_ends_at = run.produced + streams * tokens_a_stream

        def max_tokens() -> int:
            # A late reply will be cut off, and says so, or its catch-up would be priced over tokens it never has.
            tokens_to_go = math.ceil((self._block_ends_at - run.produced) / streams)
            return min(self.load.tokens, max(_LEAST_REFILL_TOKENS, 2 * tokens_to_go))

        run.start_turn()
        async with self._streams(first_prompt, max_tokens) as tasks:
            await self._until_turn_is_over(tasks)
            run.end_turn()

    async def arrivals(self, first_prompt: int, offsets: Sequence[float], patience: float) -> None:
        """Sends a request at each of these seconds, and gives them `patience` after the last.

        The turn's time is the sum of theirs, each from when it was due, so that a sender that falls behind hides none.
        """
        run = self.run
        ended = dict[int, float]()
        run.start_turn()
        start = run.clock()
        exchanges = [self._exchange(number, start + offset) for number, offset in enumerate(offsets, first_prompt)]

        async def send(exchange: Exchange) -> None:
            await asyncio.sleep(exchange.due - run.clock())
            with contextlib.suppress(OverloadedError):  # a refusal counts as a reply that never came
                await self._reply(exchange, self.load.tokens)
                ended[exchange.prompt] = run.clock()

        async with _running(map(send, exchanges)) as tasks:
            done, _ = await asyncio.wait(tasks, timeout=offsets[-1] + patience, return_when=asyncio.FIRST_EXCEPTION)
            await asyncio.gather(*done)
            seconds = sum(ended.get(each.prompt, run.clock()) - each.due for each in exchanges)
            run.end_turn(Work(sum(len(each.tokens) for each in exchanges), 1000 * seconds))
        if not run.turns[-1].tokens:
            raise DraftlaneError(f"no token came at {self.load.request_rate:g} requests a second: lower the rate")

    def _exchange(self, number: int, due: float) -> Exchange:
        self.run.exchanges.append(exchange := Exchange(self.load.prompt_index(number), due))
        return exchange

    def _request(self, index: int, max_tokens: int) -> Request:
        sampling = Sampling(temperature=self.load.temperature, seed=index)
        return self.load.workload.request(index, max_tokens=max_tokens, sampling=sampling, cache_salt=self._salt)

    async def _reply(self, exchange: Exchange, max_tokens: int) -> None:
        try:
            await self._send(self._request(exchange.prompt, max_tokens), exchange)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{self.load.workload.origin(exchange.prompt)}: {error}") from None
        exchange.is_finished = True

    def _add_tokens(self, exchange: Exchange, tokens: Sequence[int]) -> None:
        self.run.add_tokens(exchange, tokens)
        if self.run.produced >= self._block_ends_at:
            self._turn_over.set()

    def _streams(
        self, first_prompt: int, max_tokens: Callable[[], int]
    ) -> contextlib.AbstractAsyncContextManager[Tasks]:
        numbers = itertools.count(first_prompt)

        async def stream() -> None:
            while self.run.produced < self._block_ends_at:
                await self._reply(self._exchange(next(numbers), self.run.clock()), max_tokens())

        return _running(stream() for _ in range(self.load.streams))

    async def _until_turn_is_over(self, streams: Tasks) -> None:
        """Waits for the end of the turn, and raises the error of any stream that fails first."""
        self._turn_over.clear()
        async with _running([self._turn_over.wait()]) as waiting:
            done, _ = await asyncio.wait([*waiting, *streams], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)


@contextlib.asynccontextmanager
async def _running(coroutines: Iterable[Coroutine[None, None, object]]) -> AsyncIterator[Tasks]:
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
