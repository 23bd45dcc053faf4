"""Requests that begin together, run under one numerics id, and end together if one of them fails."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from draftlane.engine.router import Router
from draftlane.errors import IncompatibleServiceError, InvalidReplyError, ModelNotFoundError
from draftlane.lanes.adapter import Adapter
from draftlane.lanes.lane import Blame, Lane, Listener
from draftlane.request import Request
from draftlane.turns import Owner, Standing
from draftlane_proto.telemetry import current_traceparent

_MOST_STARTS = 3


class TokenRange(NamedTuple):
    """A range of tokens in the reply to the request whose index is `choice`."""

    choice: int
    start: int
    end: int


class JobObserver:
    """Hears of a job's progress as it is made, however slowly the caller takes it."""

    def on_start(self) -> None:
        """The job is starting, or starting again. Any lanes from an earlier start are gone."""

    def on_prompt(self, num_tokens: int) -> None:
        """Lanes are about to be made for this many tokens. Raising refuses the job."""

    def on_tokens(self, lane: Lane, count: int) -> None:
        """A round has added `count` tokens to the lane."""


class Job(Listener):
    """Until its caller has taken a token, a job begins again if no target is left for its numerics id."""

    def __init__(
        self,
        router: Router,
        requests: Sequence[Request],
        *,
        model: str | None,
        sender: Owner,
        standing: Standing,
        scope: str,
        observer: JobObserver | None,
        max_backlog: int | None,
    ) -> None:
        """The job's lanes pause while more than `max_backlog` tokens wait to be taken."""
        self.lanes: list[Lane] = []
        self.model = model  # once it has started, an adapter's parent
        self.adapter: Adapter | None = None  # the version that it started with
        self.unanswered = len(requests)
        self.owner = (sender.key, sender.tenant, secrets.token_hex(8))
        self.traceparent = current_traceparent()
        self.sender = sender
        self.standing = standing
        self._scope = scope
        self._router = router
        self._requests = requests
        self._observer = observer or JobObserver()
        self._choices: dict[Lane, int] = {}
        self._backlog = 0
        self._max_backlog = max_backlog
        self._untaken_from: dict[int, int] = {}  # by choice, the first token that the caller has not taken
        self._unchecked: list[Lane] = []  # lanes that have finished, and whose last tokens must wait for a check
        self._error: BaseException | None = None
        self._changed = asyncio.Event()
        self._starts_left = _MOST_STARTS
        self._is_suspended = False

    @property
    def unfinished(self) -> int:
        return 0 if self._error else self.unanswered

    @property
    def served_name(self) -> str | None:
        """What its reply calls the model."""
        return self.adapter.name if self.adapter else self.model

    async def start(self) -> None:
        """Checks the requests, makes their lanes, and gives each lane a target."""
        failed_passes = [lane.blame.failed_passes for lane in self.lanes] or [0] * len(self._requests)
        self.unanswered = len(self._requests)
        self._error = None
        self._untaken_from = {}
        self.lanes = []
        self.paused = self._is_suspended
        self._backlog = 0
        self._unchecked = []
        self._starts_left -= 1
        self._observer.on_start()
        async with self._router.passage(self._is_wanted):
            if loop := await self._router.choose_loop(self.model, self._is_wanted):
                await self._make_lanes(loop.target.model, failed_passes)

    def _is_wanted(self) -> bool:
        return not self._error

    async def _make_lanes(self, model: str, failed_passes: Sequence[int]) -> None:
        self.adapter = self.adapter or self._router.adapters.find(self.model)
        self.model = model  # even if none was named, it begins again on no other
        loop = self._router.loop_for(model, self.adapter, self._requests[0].system_fingerprint)
        factory = replace(loop.target.lane_factory, adapter=self.adapter)
        lanes = await factory.open(self._requests, self._router.workers, self.sender, self._observer.on_prompt)
        if self._error:  # its time ran out meanwhile
            return
        self.lanes = lanes
        self._choices = {lane: index for index, lane in enumerate(lanes)}
        self.may_restart = self._starts_left > 0
        for lane, count in zip(lanes, failed_passes, strict=True):
            lane.blame = Blame(failed_passes=count, suspect_until=lane.prompt_length if count else 0)
            lane.listener = self
            lane.scope = self._scope
        for lane in {lane.grammar.digest: lane for lane in lanes if lane.grammar}.values():
            await loop.target.grammars.put(lane)
        for lane in lanes:
            self._router.place(lane)

    async def take(self, *, whole: bool = False) -> list[TokenRange]:
        """Waits for new tokens, or with `whole` for all of them. An empty list means that the job is over."""
        while True:
            error = self._error
            if isinstance(error, IncompatibleServiceError) and self._starts_left:
                try:
                    await self.start()
                except ModelNotFoundError:
                    raise error from None
            elif self._unchecked:
                await self._check(self._unchecked[-1])
            elif self._untaken_from and not (whole and self.unanswered):
                return self._take_backlog()
            elif error:
                raise error
            elif not self.unanswered:
                return []
            else:
                self._changed.clear()
                await self._changed.wait()

    def suspend(self, suspended: bool) -> None:
        """Pauses or resumes the job.

        Its paused lanes get no rows, and keep their pages only while no other lane wants those.
        """
        self._is_suspended = suspended
        self._update_paused()

    def fail(self, error: BaseException) -> None:
        if self.unanswered and not self._error:
            self._error = error
            self._changed.set()
        for lane in self.lanes:
            lane.cancel()

    def close(self) -> None:
        """Cancels the lanes and drops every reference, since an error's traceback may keep the job alive until a full
        collection.
        """
        for lane in self.lanes:
            lane.cancel()
        self.lanes = []
        self._choices = {}
        self._requests = ()
        self._error = None
        self._unchecked = []

    async def _check(self, lane: Lane) -> None:
        try:
            await self._router.checker.require_valid(self.sender, lane.output.checks)
        except InvalidReplyError as error:
            self.fail(error)
            raise
        self._unchecked.remove(lane)

    def _take_backlog(self) -> list[TokenRange]:
        ranges = [
            TokenRange(index, start, self.lanes[index].output_length) for index, start in self._untaken_from.items()
        ]
        self._untaken_from = {}
        self._backlog = 0
        self._starts_left = 0
        self.may_restart = False
        self._update_paused()
        return ranges

    def on_error(self, error: BaseException) -> None:
        self.fail(error)

    def on_tokens(self, lane: Lane, count: int) -> None:
        self._untaken_from.setdefault(self._choices[lane], lane.output_length - count)
        self._backlog += count
        if lane.output.finish_reason:
            self.unanswered -= 1
        if lane.output.checks:
            self._unchecked.append(lane)
        self._changed.set()
        self._update_paused()
        self._observer.on_tokens(lane, count)

    def _update_paused(self) -> None:
        paused = self._is_suspended or (self._max_backlog is not None and self._backlog > self._max_backlog)
        if paused != self.paused:
            self.paused = paused
            for lane in self.lanes:
                lane.wake()
