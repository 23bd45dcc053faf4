"""The lanes that a target is working on: what was sent for each, and what comes back."""

from collections.abc import Mapping, Sequence

from draftlane.engine.stats import Totals
from draftlane.errors import GenerationError
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import CallFailedError
from draftlane.speculation.plan import Batch, Outputs
from draftlane_proto.messages import Outcome, Verdict, Window


class InFlight:
    """During a run, a lane may end, move or lose its pages at any time. What comes for it after that is dropped."""

    def __init__(
        self, target: TargetReplica, running: Mapping[Lane, CacheCursor], totals: Mapping[str, Totals]
    ) -> None:
        self._target = target
        self._running = running
        self._totals = totals
        self.rows: dict[Lane, int] = {}  # the rows that have been sent, and not yet answered
        self.in_run: dict[
            str, tuple[Lane, Window]
        ] = {}  # by key, each lane in a run and the window that it joined with

    @property
    def paused_keys(self) -> list[str]:
        return [key for key, (lane, _) in self.in_run.items() if lane.paused]

    def prepare(self, batch: Batch) -> list[Window]:
        """Makes the batch's windows, with no drafts."""
        for lane, rows in batch.rows.items():
            entry = lane.entry(self._running[lane], rows)
            window = Window(
                entry,
                sample=entry.end == len(lane.history),
                want_digests=lane.request.logits_digests,
                max_length=lane.max_length,
                stops_at_eos=not lane.request.ignore_eos,
            )
            if lane.is_scoring:
                window.scored = lane.unscored_up_to(entry.end)
                window.scored_alternatives = lane.request.prompt_logprobs or 0
            batch.windows[lane] = window
        return list(batch.windows.values())

    def note_sent(self, batch: Batch) -> None:
        self.rows |= batch.rows

    def commit(
        self, batch: Batch, verdicts: Sequence[Verdict], run_verdicts: Sequence[Verdict], *, is_running: bool
    ) -> Outputs:
        """Hands one pass's tokens to their lanes. `run_verdicts` are for the lanes that were in a run already."""
        outputs = Outputs()
        were_in_run = self.in_run
        self.in_run = {}
        for verdict in run_verdicts:
            if verdict.lane_key not in were_in_run:
                raise CallFailedError(f"the target at {self._target.address} ran ahead with a lane of its own")
            lane, window = were_in_run[verdict.lane_key]
            self.in_run[verdict.lane_key] = lane, window
            self._commit_from_run(lane, window, verdict, outputs)
        for (lane, window), verdict in zip(batch.windows.items(), verdicts, strict=True):
            del self.rows[lane]
            self._commit_window(lane, window, verdict, outputs)
            if verdict.tokens:
                self.in_run[window.entry.key] = lane, window
        if not is_running:
            self.in_run = {}
        return outputs

    def forget(self) -> dict[Lane, int]:
        """Drops a call that has failed. Returns how many tokens each lane in it would have had in the cache."""
        sent = {
            lane: self._running[lane].num_cached + rows for lane, rows in self.rows.items() if lane in self._running
        }
        sent |= {lane: len(lane.history) for lane, window in self.in_run.values() if self._cursor_of(lane, window)}
        self.rows = {}
        self.in_run = {}
        return sent

    def _cursor_of(self, lane: Lane, window: Window) -> CacheCursor | None:
        """The cursor that the window was made from, unless the lane has lost its pages since."""
        cursor = self._running.get(lane)
        return cursor if cursor and cursor.key == window.entry.key else None

    def _commit_from_run(self, lane: Lane, window: Window, verdict: Verdict, outputs: Outputs) -> None:
        cursor = self._cursor_of(lane, window)
        if lane.done or not cursor:
            return
        if verdict.position != len(lane.history.tokens):
            raise CallFailedError(f"the target at {self._target.address} ran ahead from another position")
        if _take_tokens(lane, window, verdict, outputs):
            cursor.advance(verdict.position)
            self._note_cached(lane, cursor)

    def _commit_window(self, lane: Lane, window: Window, verdict: Verdict, outputs: Outputs) -> None:
        cursor = self._cursor_of(lane, window)
        if not cursor:
            return
        outputs.verdicts[lane] = verdict
        if verdict.scores:
            lane.output.prompt_logprobs.extend(verdict.scores)
        if verdict.status.outcome is Outcome.GRAMMAR_MISSING:
            lane.awaits_grammar = True
            self._target.grammars.put_later(lane, lane.end_wait_for_grammar)
        elif verdict.status.outcome is Outcome.ADAPTER_MISSING:
            self._target.adapters.supply_again(lane)
        accepted_before = lane.output.accepted
        count = _take_tokens(lane, window, verdict, outputs)
        if count:
            drafted = len(window.drafts) + len(window.leaves)
            self._totals[lane.model].add_window(drafted, lane.output.accepted - accepted_before)
        cursor.acknowledge(window.entry, verdict.status, num_accepted=max(0, count - 1))
        if verdict.status.outcome is Outcome.OK:
            self._note_cached(lane, cursor)

    def _note_cached(self, lane: Lane, cursor: CacheCursor) -> None:
        lane.blame.note_success(cursor.num_cached)
        self._target.prefixes.note(lane, cursor)


def _take_tokens(lane: Lane, window: Window, verdict: Verdict, outputs: Outputs) -> int:
    """Gives the lane the verdict's tokens, and returns how many of them belong to its reply."""
    if verdict.status.outcome is Outcome.INVALID:
        lane.fail(GenerationError(f"the target cannot continue this request: {verdict.status.detail}"))
    if not verdict.tokens:
        return 0
    count = 0 if lane.done else lane.commit(verdict, window)
    outputs.chosen[lane] = verdict.tokens
    outputs.num_emitted += count
    return count
