"""Verifies windows: one pass over all of them, then each lane keeps its drafts up to the first mismatch."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from draftlane_host.lane_table import REFUSALS, CachedLane, LaneTable, status_of
from draftlane_proto.fusion import MAX_FEATURE_BYTES
from draftlane_proto.messages import Leaf, Outcome, Status, TokenLogprobs, Verdict, Window
from draftlane_runtime.backend.interface import Call, Fetched
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from draftlane_target.features import Tapping
from draftlane_target.fusions import Fusions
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
    tapping: Tapping | None = None


class PassTiming(NamedTuple):
    device_ms: float = 0.0
    features_ms: float = 0.0


class Verifier:
    def __init__(self, model: Model, lanes: LaneTable) -> None:
        self._model, self._lanes, self.fusions = model, lanes, Fusions(model, time.monotonic)

    def step(self, windows: Sequence[Window | Status]) -> tuple[list[Verdict], PassTiming]:
        verdicts, batch = self.open(windows)
        # Only now, so that no draft takes the page that another lane's own token needs.
        drafted = [work for work in batch if work.window.drafts and work.window.sample]
        for work in drafted:
            work.drafts = self._fit_drafts(work)
        try:
            for work in drafted:
                work.leaves = self._fit_leaves(work)
            timing = self.commit(batch, *map(self._model.backend.run, self.stage(batch)))
        finally:
            for work in drafted:
                if work.leaves:
                    work.leaves.release()
        return verdicts, timing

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
            if window.fusion_digest:
                batch[-1].tapping = tapping = self._tapping(window)
                verdict.lacks_fusion = not tapping
        return verdicts, batch

    def stage(self, batch: Sequence[Work]) -> list[Call]:
        """The pass, and then any that makes features."""
        runner, sampler = self._model.runner, self._model.sampler
        spans: list[Span] = []
        draws: list[SampleRequest] = []
        row, pass_rows, digested, is_tapped = 0, 0, list[int](), False
        for work in batch:
            window, leaves, first_row = work.window, work.leaves, row
            if not (tokens := [*work.tokens, *work.drafts]):
                continue
            count, entry = 1 + len(work.drafts) if window.sample else 0, window.entry
            first_span = len(spans)
            spans += work.tapping.spans(work.lane) if work.tapping else ()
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
            if tapping := work.tapping:
                tapping.first_row, is_tapped = pass_rows, True
                for span in spans[first_span:]:
                    span.fusion = tapping.fusion
            pass_rows += len(tokens) + (len(leaves.spans) if leaves else 0) + (len(tapping.recompute) if tapping else 0)
            if window.want_digests:
                digested += work.rows
        # Logits go a row at a time, since copying several from a GPU would first allocate there.
        fetch = [sampler.results[:row], *(runner.logits[index] for index in digested)]
        call = runner.inputs.finish([*runner.stage(spans), sampler.stage(draws)], fetch)
        return [call, runner.taps.fusing()] if runner.taps and is_tapped else [call]

    def commit(self, batch: Sequence[Work], fetched: Fetched, fused: Fetched | None = None) -> PassTiming:
        results, *logits = fetched.arrays
        tapped: list[tuple[Work, list[int]]] = []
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
            if work.tapping and work.tokens:
                tapped.append((work, rows))
        return PassTiming(fetched.device_ms, _give_features(tapped, fused) if fused else 0.0)

    def _tapping(self, window: Window) -> Tapping | None:
        if not (fusion := self.fusions.use(window.fusion_digest)):
            return None
        end = 0 if self._model.inexact else min(window.recompute.stop, window.entry.position)
        return Tapping(fusion, range(window.recompute.start, end))

    def _fit_drafts(self, work: Work) -> list[int]:
        drafts = list(takewhile(self._model.runner.config.vocabulary_size.__gt__, work.window.drafts))
        while drafts and not self._lanes.make_room(work.lane, work.window.entry.end + len(drafts)):
            drafts.pop()
        return drafts

    def _fit_leaves(self, work: Work) -> Leaves | None:
        size, window = self._model.runner.config.vocabulary_size, work.window
        leaves = [leaf for leaf in window.leaves if leaf.accepted < len(work.drafts) and leaf.token < size]
        return Leaves(self._lanes.pages, work.lane.pages, work.position, window.entry.end, leaves) if leaves else None


def _give_features(tapped: Sequence[tuple[Work, list[int]]], fused: Fetched) -> float:
    """Each work comes with its accepted rows of logits. Returns the milliseconds that features have taken."""
    started, (vectors,) = time.monotonic(), fused.arrays
    room = MAX_FEATURE_BYTES // vectors[0].nbytes
    for work, rows in sorted(tapped, key=lambda each: len(each[0].tokens)):
        assert work.tapping
        last = len(work.tokens) - 1  # the row of its first logits; those of its drafts and leaves follow
        committed = [*range(last + 1), *(last + row - work.rows.start for row in rows[1:])]
        work.verdict.features = work.tapping.take(vectors, work.position, committed, room)
        room -= sum(len(each.vectors) for each in work.verdict.features) // vectors[0].nbytes
    return fused.device_ms + (time.monotonic() - started) * 1000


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
