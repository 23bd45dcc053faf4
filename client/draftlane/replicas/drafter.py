"""One drafter replica.

Whatever the drafter does, its caller gets valid chains or none, and it is taken up again later.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.log import log
from draftlane.pricing.acceptance import DrafterChances
from draftlane.pricing.costs import HoldCosts
from draftlane.protocol import ServiceInfo, Timing
from draftlane.replicas.assignments import Assignment, Assignments
from draftlane.replicas.backfill import Backfill
from draftlane.replicas.calibration import CostTables
from draftlane.replicas.drafter_record import DrafterRecord
from draftlane.replicas.features import FeatureStore
from draftlane.replicas.fusions import FusionRelay
from draftlane.replicas.grammars import GrammarRelay
from draftlane.replicas.head_versions import VersionRelay
from draftlane.replicas.profiler import dummy_hold
from draftlane.replicas.uploads import Delivery, Uploader
from draftlane.rpc.clients import HOLD_TIMEOUT, CallTimedOutError, DrafterClient
from draftlane.tasks import POLL_SECONDS, Backoff, Interrupter, TaskSet, cancel
from draftlane_proto.fusion import Fusion
from draftlane_proto.messages import Ahead, Chain, Hold, Outcome

# A priced hold is late after _LATE_FACTOR times its price, plus _LATE_MS.
_LATE_FACTOR = 3
_LATE_MS = 50
# A hold with no price is late after _LATE_FACTOR times the longest of the latest holds, plus this.
_UNPRICED_LATE_SECONDS = 1.0
_REMEMBERED_HOLDS = 16
# Re-timing keeps an idle drafter computing for at most this share of the time.
_RETIMING_SHARE = 0.002  # if it has become slow
_ROUTINE_RETIMING_SHARE = 0.0002


def require_compatible(drafter: ServiceInfo, target: ServiceInfo) -> None:
    """Raises an error that names the cause if the drafter cannot draft for the target."""
    if cause := drafter.head_misfit(target):
        raise IncompatibleServiceError(f"the head ({drafter.model}) does not suit the target ({target.model}): {cause}")
    if not drafter.shares_tokens_with(target):
        raise IncompatibleServiceError(
            f"the drafter's tokenizer ({drafter.model}) differs from the target's ({target.model}), "
            "so their token ids do not mean the same"
        )
    if min(drafter.max_rows, drafter.max_context, drafter.cache_tokens) < 1:
        raise IncompatibleServiceError(f"the drafter ({drafter.model}) reports no rows, no context or no cache")


@dataclass(frozen=True)
class HoldResult:
    drafter: "DrafterReplica"
    chains: dict[Lane, Chain]
    wasted: list[Lane]  # lanes that were asked for, and got no chain that can be used
    timing: Timing
    catch_up_by_lane: dict[Lane, int]  # tokens

    @property
    def catch_up_tokens(self) -> int:
        return sum(self.catch_up_by_lane.values())

    @property
    def catch_up_ms(self) -> float:
        """The part of the call's time that went on catching up, by the cost tables."""
        token_ms = costs.catch_up_ms if (costs := self.drafter.costs) else 0.0
        return min(self.timing.compute_ms, self.catch_up_tokens * token_ms)


HoldSender = Callable[[], Coroutine[None, None, HoldResult | None]]
"""Sends one Propose. It returns None if that is late or fails, and then no lane gets a draft from it."""


class DrafterReplica:
    """The connection to one replica. Every target's engine loop may use it, each for its own lanes."""

    def __init__(
        self,
        client: DrafterClient,
        vet: Callable[[ServiceInfo], None],
        tables: CostTables | None,
        features: FeatureStore,
        *,
        hold_timeout: float | None = None,
    ) -> None:
        """`vet` raises if no target can use the drafter.

        Without `tables` nothing is priced, so its costs are not measured. `hold_timeout` is as in EngineOptions.
        """
        self.address = client.address
        self.info: ServiceInfo | None = None
        self.costs: HoldCosts | None = None
        self.fault: DraftlaneError | None = DraftlaneError("it is being checked and timed")
        self.listed = True  # in DNS
        self.assignments = Assignments(client.release, features)
        self._records: dict[str, DrafterRecord] = {}  # by model
        self._client = client
        self._vet = vet
        self._tables = tables
        self._hold_timeout = hold_timeout
        self._loss = Interrupter()
        self._backfill = Backfill(client, self._loss)
        self._uploader = Uploader(self._loss)
        self._grammars = GrammarRelay(client, self._uploader)
        self.versions = VersionRelay(client, self._uploader)
        self._hold_seconds: deque[float] = deque(maxlen=_REMEMBERED_HOLDS)  # of the latest unpriced holds
        self._pause = Backoff(0.1)  # grows while its holds keep failing, so that it stalls streams ever more rarely
        self._late_calls = TaskSet()
        self._background: asyncio.Task[None] | None = None
        self._health = asyncio.create_task(self._poll_health())
        self._holding: set[asyncio.Future[None]] = set()
        self._relays: WeakSet[FusionRelay] = WeakSet()
        self._last_call = 0.0

    @property
    def ready(self) -> bool:
        """Whether it can take a hold now. A hold would queue behind a late one, or behind attaching or timing."""
        return not self.fault and not self._late_calls and (self._background is None or self._background.done())

    @property
    def can_overlap(self) -> bool:
        return bool(self.info and self.info.drafts_ahead) and self.ready

    def shares_device_with(self, target: ServiceInfo) -> bool:
        """Whether this drafter would slow the target by working during its passes."""
        return bool(self.info and target.device_id and self.info.device_id == target.device_id)

    @property
    def skips_forced_text(self) -> bool:
        """Whether its chains begin with the text that a lane's grammar forces, at no cost to their depth."""
        return bool(self.info and self.info.grammar_engine and not self.info.fusion)

    @property
    def fusion(self) -> Fusion | None:
        return self.info.fusion if self.info else None

    def suits(self, target: ServiceInfo) -> bool:
        return bool(self.info and self.info.suits(target))

    def record_with(self, model: str) -> DrafterRecord:
        if model not in self._records:
            self._records[model] = DrafterRecord(may_have_gaps=bool(self.fusion))
        return self._records[model]

    async def attach(self) -> None:
        """Checks the drafter, and times it if it is a new instance. Raises if it cannot be used."""
        try:
            info = await self._client.info()
            self._vet(info)
            if not self.info or info.instance_id != self.info.instance_id:
                self.costs = HoldCosts(await self._tables.for_drafter(self._client, info)) if self._tables else None
                self._records = {}
                self.assignments.reset(info)
        except DraftlaneError as error:
            if isinstance(error, IncompatibleServiceError) and str(error) != str(self.fault) and self._background:
                log.warning("the drafter is refused", cause=str(error))
            self.fault = error
            raise
        self.info = info
        self.fault = None
        self.versions.note_held(info.head_versions)
        self._last_call = asyncio.get_running_loop().time()
        self._loss.reset()
        log.info("drafter attached", address=self.address, model=info.model)

    def keep_trying(self, *, quietly: bool = False) -> None:
        """Tries to attach the drafter in the background, until that works."""
        if not quietly:
            log.warning("drafting is off until the drafter is back", cause=str(self.fault))
        self._in_background(self._reattach())

    def _suspend(self, cause: DraftlaneError) -> None:
        if not self.fault:
            self.fault = cause
            self._loss.interrupt(ServiceUnavailableError(str(cause)))
            self.keep_trying()

    async def _poll_health(self) -> None:
        """Calls Info every second, so that a drafter which gets no holds is still seen to go or to be replaced."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                if self.ready and self.info:
                    info = await self._client.info()
                    self._vet(info)
                    if info.instance_id != self.info.instance_id:
                        raise DraftlaneError(f"the drafter at {self.address} has been replaced")
                    self.versions.note_held(info.head_versions)
            except DraftlaneError as error:
                self._suspend(error)

    def retime_if_idle(self) -> None:
        """Times a small hold outside the rounds, if the drafter has had no call for a while.

        Only calls keep prices true, and a drafter that was once too slow would never get another.
        """
        if self.ready and self.costs:
            is_too_slow = any(record.too_slow for record in self._records.values())
            share = _RETIMING_SHARE if self.costs.has_risen or is_too_slow else _ROUTINE_RETIMING_SHARE
            interval = max(1.0, self.costs.table.compute(1, 1) / 1000 / share)
            if asyncio.get_running_loop().time() - self._last_call > interval:
                self._in_background(self._retime())

    def chances_for(self, lane: Lane, *, has_gaps: bool = False) -> DrafterChances:
        return self.record_with(lane.model).chances_for(lane, has_gaps=has_gaps)

    def unassign(self, assignments: Sequence[Assignment]) -> None:
        if self.info and self.info.learns and not self.fault:
            for each in assignments:
                if each.lane.done:
                    self._backfill.send(each.lane, each.cursor or CacheCursor(), self.info)
                    each.cursor = None
        self.assignments.remove(assignments)

    def send_fusion(self, relay: FusionRelay) -> asyncio.Task[Delivery] | None:
        """Has the relay send this head's fusion to its target. Returns the upload, if one is in progress."""
        if not self.fusion or self.fault:
            return None
        self._relays.add(relay)
        return relay.send(self.fusion, self._client)

    def send_grammar(self, assignment: Assignment, *, again: bool = False) -> None:
        """Sends the lane's grammar once, and `again` whenever the drafter says that it lacks it.

        If the drafter refuses the grammar, it drafts for the lane without one.
        """
        if not (self.info and self.info.grammar_engine and assignment.lane.grammar):
            return

        def note_answer(refusal: DraftlaneError | None) -> None:
            assignment.grammar_state = "refused" if refusal else "sent"

        if assignment.grammar_state == "unsent" or (again and assignment.grammar_state == "sent"):
            assignment.grammar_state = "sending"
            self._grammars.put_later(assignment.lane, note_answer)

    def hold(
        self,
        depths: Mapping[Assignment, int],
        *,
        min_chance: float,
        price_ms: float | None,
        vocabulary_size: int,
        guessing: Mapping[Assignment, Ahead] | None = None,
        is_shadow: bool = False,
    ) -> HoldSender:
        """Makes one Propose from the lanes as they are now, and returns what sends it.

        A chain ends early once its chance falls under `min_chance`. `guessing` makes it an overlapped call. No price
        is learnt from a shadow hold, so the drafter still counts as idle.
        """

        def stated_min_chance(each: Assignment) -> float:
            return self.chances_for(each.lane, has_gaps=each.has_gaps).raw_confidence(min_chance)

        is_usable = self.info and not self.fault
        holds, catch_up = (
            self.assignments.fill_call(depths, stated_min_chance, guessing or {}) if is_usable else ({}, {})
        )
        if self.costs and price_ms is not None:
            price_ms += sum(catch_up.values()) * self.costs.catch_up_ms
        return partial(self._send_holds, holds, catch_up, price_ms, vocabulary_size, is_shadow=is_shadow)

    async def _send_holds(
        self,
        holds: dict[Assignment, Hold],
        catch_up: dict[Lane, int],
        price_ms: float | None,
        vocabulary_size: int,
        *,
        is_shadow: bool,
    ) -> HoldResult | None:
        if self.fault or not holds:
            return None
        answer = await self._propose_in_time(list(holds.values()), price_ms)
        if not is_shadow:
            self._last_call = asyncio.get_running_loop().time()
        if not answer or self.fault:  # meanwhile it may have been closed, or have failed another target's round
            return None
        chains, timing = answer
        self._pause.reset()
        for each, chain in zip(holds, chains, strict=True):
            if chain.lacks_grammar:
                self.send_grammar(each, again=True)
        valid = {
            each.lane: chain
            for (each, hold), chain in zip(holds.items(), chains, strict=True)
            if self.assignments.accept(each, hold, chain, vocabulary_size)
        }
        wasted = [
            each.lane for each, hold in holds.items() if hold.depth and not (each.lane in valid or each.lane.done)
        ]
        return HoldResult(self, chains=valid, wasted=wasted, timing=timing, catch_up_by_lane=catch_up)

    async def _propose_in_time(self, holds: list[Hold], price_ms: float | None) -> tuple[list[Chain], Timing] | None:
        """Makes the call with a deadline that follows from its price. A late call raises that price."""
        timeout = self._hold_timeout or HOLD_TIMEOUT
        if self.costs and price_ms is not None:
            timeout = (_LATE_FACTOR * price_ms + _LATE_MS) / 1000
        finished = asyncio.get_running_loop().create_future()
        self._holding.add(finished)
        try:
            if price_ms is None and not self._hold_timeout:
                return await self._propose_unpriced(holds)
            return await self._propose(holds, timeout)
        except DraftlaneError as error:
            if not (isinstance(error, CallTimedOutError) and self.costs and price_ms is not None):
                self._suspend(error)
            elif self.ready:
                self.costs.observe_timeout(timeout * 1000 - price_ms)
                self._in_background(self._retime(after_pause=True))
            return None
        finally:
            self._holding.remove(finished)
            finished.set_result(None)

    async def _propose(self, holds: list[Hold], timeout: float) -> tuple[list[Chain], Timing]:
        assert self.info
        async with self._loss.scope():
            return await self._client.propose(self.info.instance_id, holds, timeout)

    async def _propose_unpriced(self, holds: list[Hold]) -> tuple[list[Chain], Timing] | None:
        """Makes a call that has no price, and returns None if it takes much longer than recent holds.

        The call then goes on outside the rounds, in case the drafter is only slow.
        """
        patience = _UNPRICED_LATE_SECONDS + _LATE_FACTOR * max(self._hold_seconds, default=0)
        call = asyncio.create_task(self._propose(holds, HOLD_TIMEOUT))
        try:
            await asyncio.wait([call], timeout=patience)
        except asyncio.CancelledError:
            call.cancel()
            raise
        if not call.done():
            self._late_calls.keep(call)
            call.add_done_callback(self._end_late_call)
            return None
        chains, timing = call.result()
        self._hold_seconds.append(timing.total_ms / 1000)
        return chains, timing

    def _end_late_call(self, call: asyncio.Task[tuple[list[Chain], Timing]]) -> None:
        if call.cancelled():
            return
        try:
            _, timing = call.result()
        except DraftlaneError as error:
            self._suspend(error)
        else:
            self._hold_seconds.append(timing.total_ms / 1000)

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        if self._background and self._background is not asyncio.current_task():
            self._background.cancel()
        self._background = asyncio.create_task(work)

    async def _back_off(self) -> None:
        await asyncio.sleep(self._pause.seconds)
        self._pause.grow()

    async def _reattach(self) -> None:
        await self._back_off()
        retrying = AsyncRetrying(retry=retry_if_exception_type(DraftlaneError), wait=wait_exponential(0.1, max=2))
        await retrying(self.attach)

    async def _retime(self, *, after_pause: bool = False) -> None:
        if after_pause:
            await self._back_off()
        cursor = CacheCursor()
        try:
            (chain,), timing = await self._propose([dummy_hold(cursor, self.fusion, 1)], HOLD_TIMEOUT)
        except DraftlaneError as error:
            self._suspend(error)
        else:
            if self.costs and chain.status.outcome is Outcome.OK:
                self.costs.observe_idle(timing)
        finally:
            self._last_call = asyncio.get_running_loop().time()
            self._client.release([cursor.key])

    async def close(self) -> None:
        """Closes the client once the holds in flight have ended.

        Closing it sooner would cancel the rounds that wait for them.
        """
        await cancel(self._health, self._background)
        self.fault = DraftlaneError("it has been removed")
        if self._holding:
            await asyncio.wait(self._holding)
        await cancel(self._background)
        await self._late_calls.cancel()
        for relay in list(self._relays):
            await relay.forget(self._client)
        self.assignments.release(self.assignments)
        await self._backfill.close()
        await self._uploader.close()
        await self._client.close()
