"""The lanes that a target is working on: what was sent for each, and what comes back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftlane.engine.stats import Totals
from draftlane.errors import GenerationError
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.clients import CallFailedError
from draftlane.speculation.plan import Granted, Tap
from draftlane_proto.fusion import Features
from draftlane_proto.messages import Outcome, Verdict, Window


@dataclass(frozen=True)
class Batch:
    rows: dict[Lane, int] = field(default_factory=dict)  # that each lane must have; drafts come on top
    decoding: Sequence[Lane] = ()  # those whose one row is a token of their reply
    windows: dict[Lane, Window] = field(default_factory=dict)  # once it has been sent

    def __bool__(self) -> bool:
        return bool(self.rows)


@dataclass
class Outputs:
    chosen: dict[Lane, Sequence[int]] = field(default_factory=dict)  # by the target
    num_emitted: int = 0  # of those; the others came after the end of a reply
    outcomes: dict[Lane, Outcome] = field(default_factory=dict)  # of the windows
    features: dict[Lane, Sequence[Features]] = field(default_factory=dict)


class InFlight:
    """During a run, a lane may end, move or lose its pages at any time. What comes for it after that is dropped."""

    def __init__(
        self, target: TargetReplica, running: Mapping[Lane, CacheCursor], totals: Mapping[str, Totals]
    ) -> None:
        self._target = target
        self._running = running
        self._totals = totals
        self.rows: dict[Lane, int] = {}  # that have been sent, and not yet answered
        self.ahead: dict[str, tuple[Lane, Window]] = {}  # by key, the lanes in a run, and how each joined it

    @property
    def paused_keys(self) -> list[str]:
        return [key for key, (lane, _) in self.ahead.items() if lane.paused]

    def prepare(self, batch: Batch, granted: Mapping[Lane, Granted], taps: Mapping[Lane, Tap]) -> list[Window]:
        self.rows |= batch.rows
        for lane, rows in batch.rows.items():
            entry = lane.entry(self._running[lane], rows)
            (drafts, leaves) = granted.get(lane, Granted())
            batch.windows[lane] = Window(
                entry,
                entry.end == len(lane.history),
                drafts=drafts,
                leaves=leaves,
                want_digests=lane.request.logits_digests,
                max_length=lane.max_length,
                stops_at_eos=not lane.request.ignore_eos,
            )
            if lane.is_scoring:
                batch.windows[lane].scored = lane.unscored_up_to(entry.end)
                batch.windows[lane].scored_alternatives = lane.request.prompt_logprobs or 0
            if tap := taps.get(lane):
                batch.windows[lane].fusion_digest, batch.windows[lane].recompute = tap
        return list(batch.windows.values())

    def commit(
        self, batch: Batch, verdicts: Sequence[Verdict], ahead: Sequence[Verdict], *, is_running: bool
    ) -> Outputs:
        """`ahead` are for the lanes that were in a run already."""
        outputs = Outputs()
        joined = self.ahead
        self.ahead = {}
        for verdict in ahead:
            if not (member := joined.get(verdict.lane_key)):
                raise CallFailedError(f"the target at {self._target.client.address} ran ahead with a lane of its own")
            self.ahead[verdict.lane_key] = member
            self._commit_ahead(*member, verdict, outputs)
        for (lane, window), verdict in zip(batch.windows.items(), verdicts, strict=True):
            del self.rows[lane]
            self._commit_window(lane, window, verdict, outputs)
            if verdict.tokens:
                self.ahead[window.entry.key] = lane, window
        if not is_running:
            self.ahead = {}
        return outputs

    def forget(self) -> dict[Lane, int]:
        """After a call has failed. Returns how many tokens each lane in it would have had in the cache."""
        sent = {lane: self._running[lane].num_cached + n for lane, n in self.rows.items() if lane in self._running}
        sent |= {lane: len(lane.history) for lane, window in self.ahead.values() if self._cursor_of(lane, window)}
        self.rows = {}
        self.ahead = {}
        return sent

    def _cursor_of(self, lane: Lane, window: Window) -> CacheCursor | None:
        return cursor if (cursor := self._running.get(lane)) and cursor.key == window.entry.key else None

    def _commit_ahead(self, lane: Lane, window: Window, verdict: Verdict, outputs: Outputs) -> None:
        if lane.done or not (cursor := self._cursor_of(lane, window)):
            return
        if verdict.position != len(lane.history.tokens):
            raise CallFailedError(f"the target at {self._target.client.address} ran ahead from another position")
        if _take_tokens(lane, window, verdict, outputs):
            cursor.num_cached = verdict.position
            self._note_cached(lane, cursor)

    def _commit_window(self, lane: Lane, window: Window, verdict: Verdict, outputs: Outputs) -> None:
        if not (cursor := self._cursor_of(lane, window)):
            return
        accepted = lane.output.accepted
        outputs.outcomes[lane] = verdict.status.outcome
        if verdict.scores:
            lane.output.prompt_logprobs.extend(verdict.scores)
        if verdict.status.outcome is Outcome.GRAMMAR_MISSING:
            lane.awaits_grammar = True
            self._target.grammars.put_later(lane, lane.end_wait_for_grammar)
        if count := _take_tokens(lane, window, verdict, outputs):
            drafted = len(window.drafts) + len(window.leaves)
            self._totals[lane.model].add_window(drafted, lane.output.accepted - accepted)
        cursor.acknowledge(window.entry, verdict.status, num_accepted=max(0, count - 1))
        if verdict.lacks_fusion:
            self._target.fusions.note_lack(window.fusion_digest)
        if verdict.features:
            outputs.features[lane] = verdict.features
        if verdict.status.outcome is Outcome.OK:
            self._note_cached(lane, cursor)

    def _note_cached(self, lane: Lane, cursor: CacheCursor) -> None:
        lane.blame.note_success(cursor.num_cached)
        self._target.prefixes.note(lane, cursor)


def _take_tokens(lane: Lane, window: Window, verdict: Verdict, outputs: Outputs) -> int:
    """Returns how many the lane emitted."""
    if verdict.status.outcome is Outcome.INVALID:
        lane.fail(GenerationError(f"the target cannot continue this request: {verdict.status.detail}"))
    if not verdict.tokens:
        return 0
    count = 0 if lane.done else lane.commit(verdict, window)
    outputs.num_emitted += count
    outputs.chosen[lane] = verdict.tokens
    return count
