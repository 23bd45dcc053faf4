"""Decides which of a target's lanes get rows in each pass, and takes in the answers. It alone moves their cursors."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from draftlane.engine.fairness import Fairness
from draftlane.engine.pages import PageQueues
from draftlane.engine.stats import Totals
from draftlane.errors import GenerationError
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import Key
from draftlane.pricing.prefill import PrefillBudget
from draftlane.protocol import Timing
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import CallFailedError
from draftlane.speculation.plan import Granted
from draftlane_proto.messages import Outcome, Verdict, Window

_PREFILL_QUANTUM = 16  # rows of one prompt, before the next has its turn


@dataclass(frozen=True)
class Batch:
    rows: dict[Lane, int] = field(default_factory=dict)  # that each lane must have; drafts come on top
    decoding: Sequence[Lane] = ()  # those whose one row is a token of their reply
    windows: dict[Lane, Window] = field(default_factory=dict)  # once it has been sent

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass(frozen=True)
class Outputs:
    chosen: dict[Lane, Sequence[int]]  # by the target
    num_emitted: int  # of those; the others came after the end of a reply


class Scheduler:
    def __init__(self, target: TargetReplica, totals: Mapping[str, Totals]) -> None:
        self._target, self._totals, self._fairness, self._budget = target, totals, Fairness(), PrefillBudget()
        self._queues = PageQueues(target, self._fairness)
        self.running = self._queues.running
        self._in_flight: dict[Lane, int] = {}  # rows that have been sent, and not yet answered
        self._ahead: dict[str, tuple[Lane, Window]] = {}  # by key, the lanes in a run, and how each joined it
        self._last_ran_alone = False
        self._last_decoded: dict[Lane, int] = {}  # for the lanes of one request to take turns
        self._num_passes = 0
        target.client.demand = lambda: self._queues.demand(self._in_flight, self._num_decoding())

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

    def schedule(self) -> Batch:
        """During a run, it has only the lanes that are yet to join, and the rows that the run leaves."""
        wanted, suspects = self._wanted_rows()
        max_rows, self._num_passes = self._target.info.max_rows, self._num_passes + 1
        if self._ahead or self._in_flight:
            max_rows -= len(self._ahead) + sum(self._in_flight.values())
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
            if not (cursor.key in self._ahead or lane.paused or lane.done):
                rows = batch.rows.get(lane) or self._in_flight.get(lane)
                if rows != lane.num_uncached(cursor) or lane.blame.failed_passes:
                    return False
        return True

    @property
    def is_contended(self) -> bool:
        """Then pages may have to change hands, which needs an exact count, and so a target that stands still."""
        return bool(self.waiting or self._target.client.share.pages_set_aside)

    @property
    def paused_in_run(self) -> list[str]:
        return [key for key, (lane, _) in self._ahead.items() if lane.listener.paused]

    def next_mandatory_rows(self) -> int:
        """About what the next batch will have."""
        uncached = [
            lane.num_uncached(cursor) for lane, cursor in self.running.items() if not (lane.done or lane.paused)
        ]
        single, max_rows = uncached.count(1), self._target.info.max_rows
        return max(1, min(max_rows, single + self._prefill_rows(sum(uncached) - single)))

    def prepare(self, batch: Batch, granted: Mapping[Lane, Granted]) -> list[Window]:
        self._in_flight |= batch.rows
        for lane, rows in batch.rows.items():
            entry, (drafts, leaves) = lane.entry(self.running[lane], rows), granted.get(lane, Granted())
            batch.windows[lane] = Window(
                entry,
                entry.end == len(lane.history),
                drafts=drafts,
                leaves=leaves,
                want_digests=lane.request.logits_digests,
                max_length=lane.max_length,
                stops_at_eos=not lane.request.ignore_eos,
            )
        return list(batch.windows.values())

    async def update(
        self,
        batch: Batch,
        verdicts: Sequence[Verdict],
        timing: Timing,
        ahead: Sequence[Verdict] = (),
        *,
        is_running: bool = False,
    ) -> Outputs:
        """`ahead` are for the lanes that were in a run already. Any lane may have been taken away since it was sent."""
        chosen, num_emitted = self._commit_ahead(ahead)
        answers = {}
        for (lane, window), verdict in zip(batch.windows.items(), verdicts, strict=True):
            self._in_flight.pop(lane, None)
            if (cursor := self.running.get(lane)) and cursor.key == window.entry.key:
                answers[lane] = verdict
        outcomes = {lane: verdict.status.outcome for lane, verdict in answers.items()}
        if rows := len(ahead) + sum(batch.rows[lane] for lane, outcome in outcomes.items() if outcome is Outcome.OK):
            has_prompt_rows = len(batch.decoding) < len(batch.rows)
            self._budget.observe(rows, timing.total_ms - timing.queue_ms, has_prompt_rows=has_prompt_rows)
        for lane, verdict in answers.items():
            num_emitted += self._commit(lane, window := batch.windows[lane], verdict)
            if verdict.tokens:
                chosen[lane] = verdict.tokens
                if is_running:
                    self._ahead[window.entry.key] = lane, window
        if not is_running:
            self._ahead = {}
        self._queues.requeue([lane for lane, outcome in outcomes.items() if outcome is Outcome.DRAINING])
        if refused := {lane: batch.rows[lane] for lane, outcome in outcomes.items() if outcome is Outcome.NO_ROOM}:
            num_preempted = self._queues.make_room(refused)
            self.remove_finished()
            await self._count_preemptions(num_preempted)
            await self._target.client.releases_done()
        if not self._target.client.draining:
            self._queues.admit(may_preempt=False)
        return Outputs(chosen, num_emitted)

    def forget_sent(self) -> dict[Lane, int]:
        """After a call has failed. Returns how many tokens each lane in it would have had in the cache."""
        sent = {lane: self.running[lane].num_cached + n for lane, n in self._in_flight.items() if lane in self.running}
        sent |= {lane: len(lane.history) for lane, _ in self._ahead.values() if lane in self.running}
        self._in_flight, self._ahead = {}, {}
        return sent

    def _commit_ahead(self, verdicts: Sequence[Verdict]) -> tuple[dict[Lane, Sequence[int]], int]:
        chosen, num_emitted, joined, self._ahead = {}, 0, self._ahead, {}
        for verdict in verdicts:
            if not (member := joined.get(verdict.lane_key)):
                raise CallFailedError(f"the target at {self._target.client.address} ran ahead with a lane of its own")
            lane, window = self._ahead[verdict.lane_key] = member
            if lane.done or not (cursor := self.running.get(lane)) or cursor.key != verdict.lane_key:
                continue
            if verdict.position != len(lane.history.tokens):
                raise CallFailedError(f"the target at {self._target.client.address} ran ahead from another position")
            if self._take_tokens(lane, window, verdict):
                chosen[lane], num_emitted, cursor.num_cached = verdict.tokens, num_emitted + 1, verdict.position
                self._note_cached(lane, cursor)
        return chosen, num_emitted

    def _commit(self, lane: Lane, window: Window, verdict: Verdict) -> int:
        """Returns how many tokens the lane emitted."""
        cursor, accepted = self.running[lane], lane.output.accepted
        if count := self._take_tokens(lane, window, verdict):
            self._totals[lane.model].add_window(
                len(window.drafts) + len(window.leaves), lane.output.accepted - accepted
            )
        cursor.acknowledge(window.entry, verdict.status, num_accepted=max(0, count - 1))
        if verdict.status.outcome is Outcome.OK:
            self._note_cached(lane, cursor)
        return count

    @staticmethod
    def _take_tokens(lane: Lane, window: Window, verdict: Verdict) -> int:
        if verdict.status.outcome is Outcome.INVALID:
            lane.fail(GenerationError(f"the target cannot continue this request: {verdict.status.detail}"))
        return lane.commit(verdict, window) if verdict.tokens and not lane.done else 0

    def _note_cached(self, lane: Lane, cursor: CacheCursor) -> None:
        lane.blame.note_success(cursor.num_cached)
        self._target.prefixes.note(lane, cursor)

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
        sent = sum(self._in_flight.values())  # and may share a pass with these
        return max(
            0, self._budget.max_rows(decoding or self._target.client.share.other_decoding_lanes, limit + sent) - sent
        )

    def _wanted_rows(self) -> tuple[dict[Lane, int], dict[Lane, int]]:
        """Of the lanes that can share a pass, and of the suspects. It skips what the target has from other lanes, and
        a lane whose next page an older one is about to compute waits for that."""
        wanted, suspects, prefixes, coming = {}, {}, self._target.prefixes, set[Key]()
        for lane, cursor in self.running.items():
            if cursor.key in self._ahead or lane.paused or lane.done:
                continue
            if lane in self._in_flight:
                coming.update(filter(None, [prefixes.next_page(lane, cursor)]))
                continue
            if lane.num_uncached(cursor) > 1:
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
