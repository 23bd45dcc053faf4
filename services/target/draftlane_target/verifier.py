"""Verifies windows: one pass over all of them, then each lane keeps its drafts up to the first mismatch."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from draftlane_host.lane_table import REFUSALS, CachedLane, LaneTable, status_of
from draftlane_proto.messages import Leaf, Outcome, Status, TokenLogprobs, Verdict, Window
from draftlane_runtime.backend.interface import Call, Fetched
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from draftlane_target.leaves import Leaves


@dataclass(slots=True)
class Work:
    """One lane's part in a pass."""

    window: Window
    verdict: Verdict
    lane: CachedLane
    version: int  # the lane's. If that has changed when the pass ends, the lane keeps nothing of it.
    position: int
    tokens: list[int]  # those that are not yet cached
    drafts: Sequence[int] = ()
    leaves: Leaves | None = None
    rows: range = range(0)  # of logits, once it is staged: its own, and then its leaves'
    successor: "Work | None" = None  # in the next pass, if that is queued already


class Verifier:
    def __init__(self, model: Model, lanes: LaneTable) -> None:
        self._model, self._lanes = model, lanes

    def step(self, windows: Sequence[Window | Status]) -> tuple[list[Verdict], float]:
        """Also returns the device's milliseconds."""
        verdicts, batch = self.open(windows)
        # Only now, so that no draft takes the page that another lane's own token needs.
        drafted = [work for work in batch if work.window.drafts and work.window.sample]
        for work in drafted:
            work.drafts = self._fit_drafts(work)
        try:
            for work in drafted:
                work.leaves = self._fit_leaves(work)
            self.commit(batch, fetched := self._model.backend.run(self.stage(batch)))
        finally:
            for work in drafted:
                if work.leaves:
                    work.leaves.release()
        return verdicts, fetched.device_ms

    def open(self, windows: Sequence[Window | Status]) -> tuple[list[Verdict], list[Work]]:
        """A verdict for each, and the work that will fill in those that are not refusals."""
        verdicts, batch = [], []
        for window in windows:
            if isinstance(window, Status):
                verdicts.append(Verdict(window))
                continue
            try:
                lane, tokens = self._lanes.open(window.entry, needs_logits=window.sample)
            except REFUSALS as refusal:
                verdicts.append(Verdict(status_of(refusal)))
                continue
            verdicts.append(verdict := Verdict(Status()))
            batch.append(Work(window, verdict, lane, lane.version, lane.committed, tokens))
        return verdicts, batch

    def stage(self, batch: Sequence[Work]) -> Call:
        runner, sampler = self._model.runner, self._model.sampler
        spans: list[Span] = []
        draws: list[SampleRequest] = []
        row, digested = 0, list[int]()
        for work in batch:
            window, leaves, first_row = work.window, work.leaves, row
            if not (tokens := [*work.tokens, *work.drafts]):
                continue
            count, entry = 1 + len(work.drafts) if window.sample else 0, window.entry
            spans.append(
                Span(tokens, work.position, work.lane.pages, count, (), leaves.extra_pages if leaves else None)
            )
            if count:
                draws.append(SampleRequest(entry.sampling, work.position + len(tokens), entry.prompt_length, count))
                row += count
            if leaves:
                spans += leaves.spans
                draws += [
                    SampleRequest(entry.sampling, span.position + 1, entry.prompt_length) for span in leaves.spans
                ]
                row += len(leaves.spans)
            work.rows = range(first_row, row)
            if window.want_digests:
                digested += work.rows
        # Logits go a row at a time, since copying several from a GPU would first allocate there.
        fetch = [sampler.results[:row], *(runner.logits[index] for index in digested)]
        return runner.inputs.finish([*runner.stage(spans), sampler.stage(draws)], fetch)

    def commit(self, batch: Sequence[Work], fetched: Fetched) -> None:
        results, *logits = fetched.arrays
        sampled, unread_logits = results[:, 0].tolist(), iter(logits)
        for work in batch:
            window, verdict, lane = work.window, work.verdict, work.lane
            rows = list(_accepted_rows(work, sampled)) if work.drafts else [r for r in work.rows if sampled[r] >= 0]
            verdict.tokens = tokens = [sampled[row] for row in rows]
            if work.rows and not tokens:
                verdict.status = Status(
                    Outcome.INVALID, detail="the model's logits are not finite, or no token is allowed"
                )
            if (sampling := window.entry.sampling).logprobs is not None:
                choices = (self._model.sampler.choice(results, row, sampling) for row in rows)
                verdict.logprobs = [TokenLogprobs(choice.logprob, choice.top) for choice in choices if choice]
            if window.want_digests:
                by_row = dict(zip(work.rows, unread_logits, strict=False))
                verdict.digests = [hashlib.sha256(by_row[row].data).hexdigest() for row in rows]
            if lane.version == work.version:
                self._lanes.commit(lane, work.tokens + tokens[:-1], spare=bool(work.successor))
            verdict.status.cached_tokens = lane.cached_tokens

    def _fit_drafts(self, work: Work) -> list[int]:
        drafts = list(takewhile(self._model.runner.config.vocabulary_size.__gt__, work.window.drafts))
        while drafts and not self._lanes.make_room(work.lane, work.window.entry.end + len(drafts)):
            drafts.pop()
        return drafts

    def _fit_leaves(self, work: Work) -> Leaves | None:
        size, window = self._model.runner.config.vocabulary_size, work.window
        leaves = [leaf for leaf in window.leaves if leaf.accepted < len(work.drafts) and leaf.token < size]
        return Leaves(self._lanes.pages, work.lane.pages, work.position, window.entry.end, leaves) if leaves else None


def _accepted_rows(work: Work, sampled: Sequence[int]) -> Iterator[int]:
    """The rows of logits that the lane's new tokens come from. If one is a leaf's, the lane takes the leaf's page.

    A bad row after the first only ends the window: it fails the lane once it is the pending row, as it would have with
    no drafts.
    """
    for accepted, (row, draft) in enumerate(zip(work.rows, [*work.drafts, None], strict=False)):
        if (token := sampled[row]) < 0:
            return
        yield row
        if token != draft:
            if work.leaves and (leaf := Leaf(accepted, token)) in work.leaves.leaves:
                leaf_row = work.rows[1 + len(work.drafts) + work.leaves.graft(leaf)]
                if sampled[leaf_row] >= 0:
                    yield leaf_row
            return
