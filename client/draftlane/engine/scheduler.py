"""Decides which of a target's lanes get rows in each pass, and acts on the answers."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from draftlane.engine.fairness import Fairness
from draftlane.engine.in_flight import Batch, InFlight, Outputs
from draftlane.engine.pages import PageQueues
from draftlane.engine.stats import Totals
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import Key
from draftlane.pricing.prefill import PrefillBudget
from draftlane.protocol import Timing
from draftlane.replicas.target import TargetReplica
from draftlane.tasks import RETRY_SECONDS
from draftlane.turns import Owner, Turns
from draftlane_proto.messages import Outcome, Verdict

_PREFILL_QUANTUM = 16  # rows of one prompt, before the next has its turn


class Scheduler:
    def __init__(self, target: TargetReplica, totals: Mapping[str, Totals]) -> None:
        self._target = target
        self._totals = totals
        self._fairness = Fairness()
        self._budget = PrefillBudget()
        self._queues = PageQueues(target, self._fairness)
        self.running = self._queues.running
        self.in_flight = InFlight(target, self.running, totals)
        self._last_ran_alone = False
        self._last_decoded: dict[Lane, int] = {}  # for the lanes of one request to take turns
        self._num_passes = 0
        self._visitors = Turns()
        self._lanes_had_a_pass = asyncio.Event()
        target.client.demand = lambda: self._queues.demand(self.in_flight.rows, self._num_decoding())

    def __len__(self) -> int:
        return len(self.running) + len(self._queues.waiting)

    @property
    def waiting(self) -> Sequence[Lane]:
        return self._queues.waiting

    @property
    def lanes(self) -> list[Lane]:
        return [*self.running, *self.waiting]

    @property
    def num_active(self) -> int:
        """The lanes that have been in a pass, as far as one pass has room for them. The others count as waiting."""
        started = sum(cursor.num_cached > 0 and not (lane.done or lane.paused) for lane, cursor in self.running.items())
        return min(self._target.info.max_rows, started)

    def add(self, lane: Lane) -> None:
        self._queues.add(lane)

    def remove(self, lanes: Iterable[Lane]) -> None:
        self._queues.remove(lanes := list(lanes))
        for lane in lanes:
            self._last_decoded.pop(lane, None)

    def remove_finished(self) -> None:
        self.remove(lane for lane in self.lanes if lane.done)

    async def admit(self, *, may_preempt: bool) -> None:
        """Gives pages to the waiting lanes whose turn it is, taking them from any that hold more than their share."""
        client = self._target.client
        self._queues.admit(may_preempt=False)
        if may_preempt and (self._queues.blocked or client.share.pages_set_aside):
            await client.releases_done(timeout=1)
            await self._count_preemptions(self._queues.admit(may_preempt=not client.is_releasing))

    @contextmanager
    def lending(self, pages: int) -> Iterator[None]:
        """Admits no lane into these pages meanwhile."""
        self._queues.lent_pages += pages
        try:
            yield
        finally:
            self._queues.lent_pages -= pages

    @property
    def rows_for_a_visitor(self) -> int:
        """How many rows a pass that is not for the lanes may have: as many as a prompt would get beside them."""
        decoding = self._num_decoding() or self._target.client.share.other_decoding_lanes
        return self._budget.max_rows(decoding, self._target.info.max_rows)

    @asynccontextmanager
    async def visitors_turn(self, owner: Owner) -> AsyncIterator[None]:
        """For one pass that is not for the lanes. Its owners take turns, and the lanes get a pass between any two."""
        async with self._visitors.take(owner):
            while not self._lanes_had_a_pass.is_set() and any(not (lane.paused or lane.done) for lane in self.running):
                with suppress(TimeoutError):  # the lanes may end without one
                    async with asyncio.timeout(RETRY_SECONDS):
                        await self._lanes_had_a_pass.wait()
            try:
                yield
            finally:
                self._lanes_had_a_pass.clear()

    def note_visitors_pass(self, rows: int, timing: Timing) -> None:
        self._budget.observe(rows, timing.total_ms - timing.queue_ms, has_prompt_rows=True)

    def schedule(self) -> Batch:
        """During a run, it has only the lanes that are yet to join, and the rows that the run leaves."""
        wanted, suspects = self._wanted_rows()
        max_rows = self._target.info.max_rows
        self._num_passes += 1
        if self.in_flight.ahead or self.in_flight.rows:
            max_rows -= len(self.in_flight.ahead) + sum(self.in_flight.rows.values())
            if suspects or not wanted or max_rows <= 0:
                return Batch()
        # Alone, a suspect can harm no other lane, and takes no other's blame. The others get every second pass.
        self._last_ran_alone = bool(suspects) and not (wanted and self._last_ran_alone)
        if self._last_ran_alone:
            (lane,) = self._fairness.share_rows(suspects, 1, "prefill", 1)
            rows = {lane: min(suspects[lane], self._prefill_rows(max_rows))}
        else:
            single = [lane for lane in wanted if lane.num_uncached(self.running[lane]) == 1]
            single.sort(key=lambda lane: self._last_decoded.get(lane, 0))
            prompts = {lane: count for lane, count in wanted.items() if lane.num_uncached(self.running[lane]) > 1}
            # Prompts can always have a quarter of the pass, or a full house of decoding lanes would starve them.
            room = max_rows - min(sum(prompts.values()), self._prefill_rows(max(1, max_rows // 4)))
            rows = self._fairness.share_rows(dict.fromkeys(single, 1), room, "decode", 1)
            self._last_decoded |= dict.fromkeys(rows, self._num_passes)
            room = self._prefill_rows(max_rows - len(rows))
            rows |= self._fairness.share_rows(prompts, room, "prefill", _PREFILL_QUANTUM)
        return Batch(rows, [lane for lane in rows if lane.output_length and lane.num_uncached(self.running[lane]) == 1])

    def is_complete(self, batch: Batch) -> bool:
        """Whether, after it, every lane needs only a row a pass, so that a run would keep none waiting."""
        for lane, cursor in self.running.items():
            if not (cursor.key in self.in_flight.ahead or lane.paused or lane.done):
                rows = batch.rows.get(lane) or self.in_flight.rows.get(lane)
                if rows != lane.num_uncached(cursor) or lane.blame.failed_passes:
                    return False
        return True

    @property
    def is_contended(self) -> bool:
        """Then pages may have to change hands, which needs an exact count, and so a target that stands still."""
        client = self._target.client
        return bool(self._queues.blocked) or client.share.pages_set_aside > client.free_pages

    def next_mandatory_rows(self) -> int:
        """About what the next batch will have."""
        uncached = [
            lane.num_uncached(cursor) for lane, cursor in self.running.items() if not (lane.done or lane.paused)
        ]
        single = uncached.count(1)
        max_rows = self._target.info.max_rows
        return max(1, min(max_rows, single + self._prefill_rows(sum(uncached) - single)))

    async def update(
        self,
        batch: Batch,
        verdicts: Sequence[Verdict],
        timing: Timing,
        ahead: Sequence[Verdict] = (),
        *,
        is_running: bool = False,
    ) -> Outputs:
        outputs = self.in_flight.commit(batch, verdicts, ahead, is_running=is_running)
        outcomes = outputs.outcomes
        self._lanes_had_a_pass.set()
        if rows := len(ahead) + sum(batch.rows[lane] for lane, outcome in outcomes.items() if outcome is Outcome.OK):
            has_prompt_rows = len(batch.decoding) < len(batch.rows)
            self._budget.observe(rows, timing.total_ms - timing.queue_ms, has_prompt_rows=has_prompt_rows)
        self._queues.requeue([lane for lane, outcome in outcomes.items() if outcome is Outcome.DRAINING])
        if refused := {lane: batch.rows[lane] for lane, outcome in outcomes.items() if outcome is Outcome.NO_ROOM}:
            num_preempted = self._queues.make_room(refused)
            self.remove_finished()
            await self._count_preemptions(num_preempted)
            await self._target.client.releases_done()
        if not self._target.client.draining:
            self._queues.admit(may_preempt=False)
        return outputs

    async def _count_preemptions(self, count: int) -> None:
        if count:
            self._totals[self._target.model].preemptions += count
            await self._target.client.releases_done()

    def _num_decoding(self) -> int:
        return sum([lane.output.rounds > 0 and not (lane.done or lane.paused) for lane in self.running])

    def _prefill_rows(self, limit: int) -> int:
        """Another coordinator's lanes wait for our passes too."""
        if not limit:
            return 0
        decoding = sum(
            [
                lane.num_uncached(cursor) == 1 and not (lane.done or lane.paused)
                for lane, cursor in self.running.items()
                if lane.output.rounds
            ]
        )
        sent = sum(self.in_flight.rows.values())  # and may share a pass with these
        return max(
            0, self._budget.max_rows(decoding or self._target.client.share.other_decoding_lanes, limit + sent) - sent
        )

    def _wanted_rows(self) -> tuple[dict[Lane, int], dict[Lane, int]]:
        """Of the lanes that can share a pass, and of the suspects. It skips what the target has from other lanes, and
        a lane whose next page an older one is about to compute waits for that."""
        wanted = {}
        suspects = {}
        prefixes = self._target.prefixes
        coming = set[Key]()
        for lane, cursor in self.running.items():
            if cursor.key in self.in_flight.ahead or lane.paused or lane.done:
                continue
            if lane in self.in_flight.rows:
                coming.update(filter(None, [prefixes.next_page(lane, cursor)]))
                continue
            if lane.num_uncached(cursor) > 1 and not lane.is_scoring:
                cursor.assume_cached(prefixes.held_for(lane))
                if page := prefixes.next_page(lane, cursor):
                    if page in coming:
                        continue
                    coming.add(page)
            if not lane.blame.failed_passes:
                wanted[lane] = lane.num_uncached(cursor)
            elif cursor.num_cached < lane.blame.num_proven:
                wanted[lane] = lane.blame.num_proven - cursor.num_cached
            else:
                suspects[lane] = lane.num_uncached(cursor)
        return wanted, suspects
