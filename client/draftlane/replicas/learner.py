"""The learner as one coordinator knows it. No stream waits for it: what it cannot take is dropped."""

import asyncio
import random
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from draftlane.errors import DraftlaneError
from draftlane.lanes.lane import Lane
from draftlane.log import log
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.sample_sink import CollectionLimits
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.learner import LearnerClient
from draftlane.tasks import POLL_SECONDS, TaskSet
from draftlane_proto.fusion import Fusion
from draftlane_proto.samples import Sample
from draftlane_proto.scopes import FIRST_HEAD, Action, LaneResult, ScopeState

DEFAULT_SHARE = 0.015

_MOST_SAMPLE_BYTES = 8 * 2**20  # so that encoding one holds the streams up for only a few milliseconds
_MOST_COLLECTING_BYTES = 64 * 2**20
_MOST_WAITING_BYTES = 32 * 2**20
_MOST_WAITING_RESULTS = 4096
_FLOOR_SHARE = 1 / 8  # of a scope's lanes, for which a coin chooses between its version and the first head


@dataclass(frozen=True)
class LearnerOptions:
    address: str
    share: float = DEFAULT_SHARE  # of each target's time, for collecting


class Pairing(NamedTuple):
    """A lane's version. See LaneResult in learner.proto."""

    version: str
    rival: str | None = None


class _Waiting(NamedTuple):
    scope: str
    sample: Sample
    fusion_digest: str
    began: float


class LearnerReplica:
    def __init__(self, client: LearnerClient, share: float, drafters: Iterable[DrafterReplica]) -> None:
        """`drafters` is iterated again and again, and must give all that are attached at that time."""
        self.address = client.address
        self.limits = CollectionLimits(share=share, sample_bytes=_MOST_SAMPLE_BYTES, total_bytes=_MOST_COLLECTING_BYTES)
        self.fault: DraftlaneError | None = DraftlaneError("it has not answered yet")
        self.scopes: Mapping[str, ScopeState] = {}  # as it last gave them, which holds while it is away
        self.samples_sent = 0
        self.samples_dropped = 0
        self._client = client
        self._drafters = drafters
        self._head_digest = ""
        self._samples: deque[_Waiting] = deque()
        self._has_samples = asyncio.Event()
        self._results: deque[LaneResult] = deque(maxlen=_MOST_WAITING_RESULTS)
        self._syncing = asyncio.Lock()
        self._draws = random.Random()
        self._tasks = TaskSet()
        self._tasks.start(self._follow())
        self._tasks.start(self._send_samples())

    @property
    def why_unused(self) -> str | None:
        if self.fault:
            return str(self.fault)
        return None if any(map(self.teaches, self._drafters)) else "no drafter serves the head that it trains"

    def teaches(self, drafter: DrafterReplica) -> bool:
        return bool(self._head_digest and drafter.info and drafter.info.head_digest == self._head_digest)

    def pair(self, scope: str, drafter: DrafterReplica) -> Pairing:
        """Chooses the version for a new lane. One that the drafter lacks is sent to it, for later lanes."""
        state = self.scopes.get(scope)
        if not (state and drafter.versions.supply(state.version, self._client)):
            return Pairing(FIRST_HEAD)
        if self.fault or state.is_pinned:
            return Pairing(state.version)
        if state.version and self._draws.random() < _FLOOR_SHARE:
            other = FIRST_HEAD
        elif state.candidate and drafter.versions.supply(state.candidate, self._client):
            other = state.candidate
        else:
            return Pairing(state.version)
        return Pairing(state.version, other) if self._draws.random() < 0.5 else Pairing(other, state.version)

    def report(self, result: LaneResult) -> None:
        self._results.append(result)

    def fusion_for(self, lane: Lane, target: TargetReplica, drafters: Iterable[DrafterReplica]) -> Fusion | None:
        state = self.scopes.get(lane.scope)
        if not (lane.scope and lane.request.draft) or self.fault or (state and state.is_pinned):
            return None
        for head in filter(self.teaches, drafters):
            head.send_fusion(target.fusions)
            if head.fusion and target.fusions.has(head.fusion):
                return head.fusion
        return None

    def put(self, lane: Lane, sample: Sample, *, fusion: Fusion, began: float) -> None:
        waiting_bytes = sum(each.sample.size_bytes for each in self._samples)
        if self.fault or waiting_bytes + sample.size_bytes > _MOST_WAITING_BYTES:
            self.samples_dropped += 1
        else:
            self._samples.append(_Waiting(lane.scope, sample, fusion.digest, began))
            self._has_samples.set()

    async def command(self, scope: str, action: Action, version: str) -> None:
        """Returns once this coordinator and its drafters follow the outcome. Others do within a second or two."""
        await self._client.command(scope, action, version)
        await self._sync()

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._client.close()

    async def _follow(self) -> None:
        last_cause = ""
        while True:
            try:
                if self.fault:
                    await self._client.info()  # which names the cause, if this is some other service
                await self._sync()
                last_cause = ""
            except DraftlaneError as error:
                if str(error) != last_cause:
                    log.warning("learning is off until the learner is back", cause=(last_cause := str(error)))
                self.fault = error
                self.samples_dropped += len(self._samples)
                self._samples.clear()
            await asyncio.sleep(POLL_SECONDS)

    async def _sync(self) -> None:
        async with self._syncing:
            # Before the call, so that a version which the learner makes meanwhile is never taken for one that has gone.
            held = {drafter: drafter.versions.held for drafter in self._drafters}
            results = list(self._results)
            self._results.clear()
            self._head_digest, states = await self._client.sync(results)
            self.scopes = {state.name: state for state in states}
            if self.fault:
                log.info("learner attached", address=self.address)
            self.fault = None
            kept = {digest for state in states for digest in state.versions}
            for drafter in list(filter(self.teaches, self._drafters)):
                if not drafter.fault:
                    await drafter.versions.keep_only(kept, among=held.get(drafter, frozenset()))

    async def _send_samples(self) -> None:
        while True:
            await self._has_samples.wait()
            self._has_samples.clear()
            while self._samples:
                await self._send(self._samples.popleft())

    async def _send(self, waiting: _Waiting) -> None:
        age_seconds = asyncio.get_running_loop().time() - waiting.began
        try:
            await self._client.put_sample(waiting.scope, waiting.sample, waiting.fusion_digest, age_seconds)
            self.samples_sent += 1
        except DraftlaneError as error:
            self.samples_dropped += 1
            log.debug("sample dropped", cause=str(error))
