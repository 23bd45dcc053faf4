"""The coordinator's side of a run, in which the target decodes by itself.

The coordinator takes the tokens as they come, and sends a request only to change the lanes or to renew the run.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from draftlane.engine.scheduler import Scheduler
from draftlane.protocol import RunReply
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import CallFailedError
from draftlane.speculation.plan import Batch, Observation, Outputs, Plan

_MOST_UNANSWERED = 8  # each request renews the allowance, so this also bounds how far behind the coordinator can fall
_CONTENDED_PASSES = 8  # the length of a run while lanes wait for pages


class RunFollower:
    def __init__(self, target: TargetReplica, scheduler: Scheduler, wake: Callable[[], None], timeout: float) -> None:
        """`wake` is called when there is a reply to take."""
        self._target = target
        self._scheduler = scheduler
        self._wake = wake
        self._stream = target.client.open_run(timeout)
        self._clock = asyncio.get_running_loop().time
        self._unanswered: deque[Batch] = deque()
        self._replies: deque[RunReply] = deque()
        self._reader: asyncio.Task[None] | None = None
        self._num_unread = 0  # requests whose answer the reader has yet to see
        self._leaving: set[str] = set()
        self._last_ended = self._clock()
        self._num_replies = 0
        self._since_answer = 0  # passes since the target last answered a request
        self._is_running = False
        self._is_ending = False
        self._is_short = False  # lanes were waiting for pages when it started

    @property
    def is_over(self) -> bool:
        return not (self._is_running or self._unanswered)

    @property
    def has_reply(self) -> bool:
        """Whether a reply is waiting. Once all have been taken, this raises any error that ended the stream."""
        if not self._replies and self._reader and self._reader.done():
            self._reader.result()
        return bool(self._replies)

    async def start(self, batch: Batch, passes: int) -> None:
        self._is_short = self._scheduler.is_contended
        await self._send(batch, _CONTENDED_PASSES if self._is_short else passes)

    async def steer(self, passes: int, *, takes_lanes: bool = True) -> None:
        """Sends any lanes that are to join or leave, and renews the run. If `passes` is 0, it ends the run.

        A short run is left to end by itself, unless lanes are to join or leave.
        """
        scheduler = self._scheduler
        if self._is_ending or len(self._unanswered) >= _MOST_UNANSWERED:
            return
        batch = scheduler.schedule() if takes_lanes else Batch()
        paused = scheduler.in_flight.paused_keys
        has_news = bool(batch) or not self._leaving.issuperset(paused)
        can_go_on = passes and not self._stream.is_old and scheduler.is_complete(batch)
        must_end = has_news if self._is_short else scheduler.is_contended
        self._is_ending = must_end or not can_go_on
        needs_renewal = not (self._is_short or self._unanswered) and 2 * self._since_answer >= passes
        if has_news or self._is_ending or needs_renewal:
            await self._send(batch, 0 if self._is_ending else passes, paused)
        self._leaving = set(paused)

    async def take(self) -> tuple[Observation, Outputs]:
        """Commits the next reply."""
        reply = self._replies.popleft()
        batch = Batch()
        batches = [self._unanswered.popleft() for _ in range(min(reply.num_answered, len(self._unanswered)))]
        if batches:
            batch = Batch(
                {lane: rows for each in batches for lane, rows in each.rows.items()},
                [lane for each in batches for lane in each.decoding],
                {lane: window for each in batches for lane, window in each.windows.items()},
            )
        if len(batches) != reply.num_answered or len(batch.windows) != len(reply.verdicts):
            raise CallFailedError(f"the target at {self._target.address} answered for other lanes than were sent")
        self._since_answer = 0 if batches else self._since_answer + 1
        self._is_running = reply.is_running
        outputs = await self._scheduler.update(
            batch, reply.verdicts, reply.timing, reply.ahead, is_running=reply.is_running
        )
        started = self._last_ended
        self._last_ended = self._clock()
        self._num_replies += 1
        seen = Observation(
            decoding_lanes=len(batch.decoding) + len(reply.ahead),
            prompt_rows=sum(batch.rows.values()) - len(batch.decoding),
            drafted=0,
            accepted=0,
            step=reply.timing,
            plan=Plan(),
            holds=(),
            wall_ms=(self._last_ended - started) * 1000,
            ran_ahead=self._num_replies > 1,
            is_in_run=True,
        )
        return seen, outputs

    def close(self) -> None:
        if self._reader and not self._reader.cancel() and not self._reader.cancelled():
            self._reader.exception()  # or asyncio would log it
        self._stream.close(is_quiet=self.is_over)

    async def _send(self, batch: Batch, passes: int, leaving: Sequence[str] = ()) -> None:
        windows = self._scheduler.in_flight.prepare(batch)
        self._scheduler.in_flight.note_sent(batch)
        self._unanswered.append(batch)
        self._num_unread += 1
        await self._stream.send(self._target.info.numerics_id, windows, self._scheduler.demand(), passes, leaving)
        needs_reader = not self._reader or (self._reader.done() and not self._reader.exception())
        if self._num_unread and needs_reader:
            self._reader = asyncio.create_task(self._read())

    async def _read(self) -> None:
        """Reads replies in a task of its own, so that an engine which has fallen behind finds several at once."""
        try:
            while True:
                reply = await self._stream.receive()
                self._replies.append(reply)
                self._num_unread -= reply.num_answered
                if not reply.is_running and self._num_unread <= 0:
                    return
                self._wake()
        finally:
            self._wake()
