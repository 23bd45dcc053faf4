"""A simulated target's run, with the timing of a real one: each pass is queued while the one before it runs."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from draftlane.protocol import RunReply, Timing
from draftlane_proto.messages import Demand, Verdict, Window
from draftlane_testing.model import FakeModel


class FakeRun:
    is_old = False

    def __init__(
        self, model: FakeModel, take_pass: Callable[[int], Awaitable[Timing]], round_trip_ms: Callable[[], float]
    ) -> None:
        self._model = model
        self._take_pass = take_pass
        self._round_trip_ms = round_trip_ms
        self._requests: list[tuple[Sequence[Window], int, Sequence[str]]] = []
        self._replies: asyncio.Queue[RunReply] = asyncio.Queue()
        self._serving: asyncio.Task[None] | None = None
        self._tokens_left: dict[str, int] = {}  # by key
        self._passes_left = 0
        self._is_first = True
        self._is_closed = False
        self._last_arrival = 0.0

    async def send(
        self, numerics_id: str, windows: Sequence[Window], demand: Demand, passes: int, leaving: Sequence[str]
    ) -> None:
        def arrive() -> None:
            self._requests.append((windows, passes, leaving))
            if not (self._is_closed or (self._serving and not self._serving.done())):
                self._serving = asyncio.create_task(self._serve())

        self._across(arrive)

    async def receive(self) -> RunReply:
        reply = await self._replies.get()
        reply.timing.total_ms += self._round_trip_ms() * self._is_first
        self._is_first = False
        return reply

    def close(self, *, is_quiet: bool) -> None:
        self._is_closed = True
        if self._serving:
            self._serving.cancel()

    def _across(self, arrive: Callable[[], None]) -> None:
        """Delivers a message after half a round trip.

        Each comes a nanosecond after the last, since timers that are due together fire in any order.
        """
        loop = asyncio.get_running_loop()
        self._last_arrival = max(loop.time() + self._round_trip_ms() / 2000, self._last_arrival + 1e-9)
        loop.call_at(self._last_arrival, arrive)

    async def _serve(self) -> None:
        current = self._queue()
        while current:
            (reply, rows) = current
            current = self._queue()
            if rows:
                reply.timing = await self._take_pass(rows)
            reply.is_running = bool(current)
            self._across(partial(self._replies.put_nowait, reply))
            current = current or self._queue()

    def _queue(self) -> tuple[RunReply, int] | None:
        taken = self._requests
        self._requests = []
        windows = [w for each in taken for w in each[0]]
        leaving = {key for each in taken for key in each[2]}
        if taken:
            self._passes_left = taken[-1][1] + bool(taken[-1][1] or windows)
        keys = [key for key, left in self._tokens_left.items() if left and self._passes_left and key not in leaving]
        ahead = list(filter(None, map(self._model.go_on, keys)))
        self._passes_left = max(0, self._passes_left - 1)
        self._tokens_left = {each.lane_key: self._tokens_left[each.lane_key] - 1 for each in ahead}
        self._tokens_left |= {w.entry.key: w.max_length - w.entry.end - 1 for w in windows if w.sample}
        verdicts = [Verdict(tokens=self._model.verify(w.entry, (), (), w.sample)) for w in windows]
        reply = RunReply(
            num_answered=len(taken), verdicts=verdicts, ahead=ahead, is_running=False, timing=Timing(0, 0, 0)
        )
        return (reply, len(ahead) + sum(len(w.entry.tokens) for w in windows)) if taken or ahead else None
