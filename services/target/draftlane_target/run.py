"""A run: passes that follow each other without a request for each. See StepStream in target.proto."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from draftlane_host.lane_table import AdapterMissingError, LaneTable
from draftlane_proto.messages import Status, Verdict, Window
from draftlane_runtime.backend.interface import Fetched
from draftlane_runtime.model import Model
from draftlane_runtime.runner import sampled_in
from draftlane_target.staging import Wait, launch
from draftlane_target.verifier import PassTiming, Verifier
from draftlane_target.work import Work

_SHARING_PASSES = 16  # for this many passes after another caller's, only one of ours is queued at a time


@dataclass(slots=True)
class Pass:
    verdicts: list[Verdict]  # for the windows that it took
    batch: list[Work]
    waits: list[Wait]
    is_committed: bool = False

    @property
    def ahead(self) -> list[Verdict]:
        return [work.verdict for work in self.batch if work.verdict.lane_key]


class Run:
    """The passes of one run. Every method must be called in the model's turn.

    A pass is queued while the one before it runs, and the device hands each lane's token from one to the other.
    """

    def __init__(self, model: Model, lanes: LaneTable, verifier: Verifier) -> None:
        self._model = model
        self._lanes = lanes
        self._verifier = verifier
        self._last: Pass | None = None
        self._num_calls = 0
        self._sharing_passes = 0

    @property
    def can_queue_early(self) -> bool:
        """Whether the next pass can be queued before the last is committed.

        It cannot after another caller's pass, which would have replaced the last one's tokens on the device, and would
        wait for both of ours. Nor can it under a grammar, since a mask needs the token before it on the host.
        """
        if self._last and any(work.matcher for work in self._last.batch):
            return False
        return self._model.runner.inputs.num_calls == self._num_calls and not self._sharing_passes

    def queue(self, windows: Sequence[Window | Status], *, rows: int, leaving: Container[str]) -> Pass | None:
        """Queues a pass over the windows and up to `rows` of the run's lanes. Returns None if there are neither."""
        verdicts, batch = self._verifier.open(windows)
        if last := self._last:
            for work in last.batch:
                if rows and work.window.entry.key not in leaving and (more := self._successor(work, last.is_committed)):
                    work.successor = more
                    rows -= 1
                    batch.append(more)
        if not (batch or verdicts):
            self._last = None
            return None
        inputs = self._model.runner.inputs
        is_shared = last and inputs.num_calls != self._num_calls
        self._sharing_passes = _SHARING_PASSES if is_shared else max(0, self._sharing_passes - 1)
        self._last = Pass(verdicts, batch, launch(self._model, batch, self._model.backend.submit))
        self._num_calls = inputs.num_calls
        return self._last

    def commit(self, done: Pass, fetched: Sequence[Fetched]) -> PassTiming:
        """Gives the lanes a pass's tokens.

        A lane that has ended may have a row in the next pass already, which is then ignored.
        """
        timing = self._verifier.commit(done.batch, *fetched)
        done.is_committed = True
        for work in done.batch:
            if following := work.successor:
                following.tokens = list(work.verdict.tokens)
                if self._has_ended(work):
                    following.version = -1
                    following.verdict.lane_key = ""
        return timing

    def _has_ended(self, work: Work) -> bool:
        tokens = work.verdict.tokens
        is_eos = work.window.stops_at_eos and tokens and tokens[0] in self._model.vocabulary.eos_token_ids
        return bool(is_eos) or not tokens or work.version != work.lane.version

    def _successor(self, work: Work, is_committed: bool) -> Work | None:
        window = work.window
        lane = work.lane
        position = work.position + len(work.tokens)
        if not window.sample or work.version != lane.version or (is_committed and self._has_ended(work)):
            return None
        try:
            adapter = self._verifier.adapters.place_for(window.entry)
        except AdapterMissingError:
            return None
        if 0 < window.max_length <= position + 1 or not self._lanes.make_room(lane, position + 1):
            return None
        token = work.verdict.tokens[0] if is_committed else sampled_in(work.rows.start)
        verdict = Verdict(Status(), lane_key=window.entry.key, position=position + 1)
        window = replace(window, scored=(), choices=0) if window.scored or window.choices else window
        return Work(window, verdict, lane, work.version, position, [token], adapter, matcher=work.matcher)
