"""Verifies windows: one pass over all of them, then each lane keeps its drafts up to the first mismatch."""

import hashlib
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from numpy.typing import NDArray

from draftlane_host.grammars.compiled import GrammarMissingError
from draftlane_host.grammars.store import Grammars
from draftlane_host.lane_table import REFUSALS, CachedLane, LaneTable, status_of
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.fusion import MAX_FEATURE_BYTES
from draftlane_proto.messages import Outcome, Status, TokenLogprobs, Verdict, Window
from draftlane_proto.sampling import MAX_TOP_LOGPROBS, Sampling
from draftlane_runtime.backend.interface import Call, Fetched
from draftlane_runtime.model import Model
from draftlane_runtime.taps import vectors_by_fusion
from draftlane_target.adapters import Adapters
from draftlane_target.deferred import DeferredFeatures
from draftlane_target.features import Tapping
from draftlane_target.fusions import Fusions
from draftlane_target.leaves import Leaves
from draftlane_target.prompt_cost import PromptCost
from draftlane_target.staging import Wait, launch, scoring
from draftlane_target.tiers.pacing import LatestPass
from draftlane_target.work import Work

_NO_TOKEN = "the model's logits are not finite, or no token is allowed"


class PassTiming(NamedTuple):
    device_ms: float = 0.0
    features_ms: float = 0.0


class Verifier:
    def __init__(self, model: Model, lanes: LaneTable, grammars: Grammars, adapters: Adapters) -> None:
        self.adapters = adapters
        self._model = model
        self._lanes = lanes
        self._grammars = grammars
        self.fusions = Fusions(model, time.monotonic)
        self.deferred = DeferredFeatures(time.monotonic)
        self.prompt_cost = PromptCost()
        self.latest_pass = LatestPass()

    def step(self, windows: Sequence[Window | Status]) -> tuple[list[Verdict], PassTiming]:
        verdicts, batch = self.open(windows)
        # Only now, so that no draft takes the page that another lane's own token needs.
        drafted = [work for work in batch if work.window.drafts and work.window.sample]
        for work in drafted:
            work.drafts = self._fit_drafts(work)
        try:
            for work in drafted:
                work.leaves = self._fit_leaves(work)
            timing = self.commit(batch, *[wait() for wait in launch(self._model, batch, self._run)])
        finally:
            for work in drafted:
                if work.leaves:
                    work.leaves.release()
        return verdicts, timing

    def open(self, windows: Sequence[Window | Status]) -> tuple[list[Verdict], list[Work]]:
        """Opens each window's lane.

        Returns a verdict for each window, and the work that will fill in those that are not refusals.
        """
        verdicts = []
        batch = []
        for window in windows:
            if isinstance(window, Status):
                verdicts.append(Verdict(window))
                continue
            try:
                work = self._open(window)
                batch.append(work)
                verdicts.append(work.verdict)
            except REFUSALS as refusal:
                verdicts.append(Verdict(status_of(refusal)))
        return verdicts, batch

    def commit(self, batch: Sequence[Work], fetched: Fetched, fused: Fetched | None = None) -> PassTiming:
        results, *logits = fetched.arrays
        tapped: list[tuple[Work, list[int]]] = []
        sampled = results[:, 0].tolist()
        unread_logits = iter(logits)
        for work in batch:
            window = work.window
            verdict = work.verdict
            lane = work.lane
            rows = list(work.accepted_rows(sampled)) if work.drafts else [r for r in work.rows if sampled[r] >= 0]
            if window.scored:
                scored = range(work.rows.start - len(window.scored), work.rows.start)
                verdict.scores = self._logprobs(results, scored, scoring(window.scored_alternatives))
            if (work.rows and not rows) or len(verdict.scores) < len(window.scored):
                rows = []
                verdict.status = (work.masks and work.masks.refusal) or Status(Outcome.INVALID, detail=_NO_TOKEN)
            verdict.tokens = tokens = [sampled[row] for row in rows]
            if (sampling := window.entry.sampling).logprobs is not None:
                verdict.logprobs = self._logprobs(results, rows, sampling)
            if window.choices and rows:
                verdict.choices = self._model.sampler.top_choices(results, rows, window.choices)
            if window.want_digests:
                by_row = dict(zip(work.rows, unread_logits, strict=False))
                verdict.digests = [hashlib.sha256(by_row[row].data).hexdigest() for row in rows]
            if lane.version == work.version:
                self._lanes.commit(lane, work.tokens + tokens[:-1], spare=bool(work.successor))
                if work.matcher and tokens:
                    work.matcher.commit(tokens)
                    verdict.forced = work.matcher.outlook().forced
            verdict.status.cached_tokens = lane.cached_tokens
            if work.tapping and work.tokens:
                tapped.append((work, rows))
        num_rows = sum([len(work.tokens) for work in batch])
        self.prompt_cost.observe(rows=num_rows, lanes=len(batch), device_ms=fetched.device_ms)
        self.latest_pass.observe(device_ms=fetched.device_ms)
        return PassTiming(fetched.device_ms, _give_features(tapped, fused, self.deferred) if fused else 0.0)

    def _open(self, window: Window) -> Work:
        entry = window.entry
        logit_rows = len(window.scored) + window.sample
        if window.scored:
            scoring(window.scored_alternatives)
            if logit_rows > len(entry.tokens) or max(window.scored) >= self._lanes.vocabulary_size:
                raise InvalidRequestError("each scored token needs a row of its own, and must be in the vocabulary")
        if window.choices > min(MAX_TOP_LOGPROBS, self._lanes.vocabulary_size):
            raise InvalidRequestError(f"a window may ask for at most {MAX_TOP_LOGPROBS} choices")
        adapter = self.adapters.place_for(entry)
        lane, tokens = self._lanes.open(entry, logit_rows=logit_rows)
        work = Work(window, Verdict(Status()), lane, lane.version, lane.committed, tokens, adapter)
        if entry.grammar_digest:
            lane.matcher = self._grammars.follow(lane.matcher, entry, lane.history.tokens, tokens)
            if not lane.matcher:
                raise GrammarMissingError
            work.matcher = lane.matcher if window.sample else None
        if window.fusion_digest:
            work.tapping = self._tapping(window, lane)
            work.verdict.lacks_fusion = not work.tapping
        return work

    def _run(self, call: Call) -> Wait:
        fetched = self._model.backend.run(call)
        return lambda: fetched

    def _logprobs(self, results: NDArray[Any], rows: Sequence[int], sampling: Sampling) -> list[TokenLogprobs]:
        choices = (self._model.sampler.choice(results, row, sampling) for row in rows)
        return [TokenLogprobs(choice.logprob, choice.top) for choice in choices if choice]

    def _tapping(self, window: Window, lane: CachedLane) -> Tapping | None:
        if not (fusion := self.fusions.use(window.fusion_digest)):
            return None
        end = 0 if self._model.inexact or lane.pages.first_held else min(window.recompute.stop, window.entry.position)
        return Tapping(fusion, range(window.recompute.start, end))

    def _fit_drafts(self, work: Work) -> list[int]:
        drafts = list(takewhile(self._model.runner.config.vocabulary_size.__gt__, work.window.drafts))
        while drafts and not self._lanes.make_room(work.lane, work.window.entry.end + len(drafts)):
            drafts.pop()
        return drafts

    def _fit_leaves(self, work: Work) -> Leaves | None:
        size = self._model.runner.config.vocabulary_size
        window = work.window
        leaves = [leaf for leaf in window.leaves if leaf.accepted < len(work.drafts) and leaf.token < size]
        return Leaves(self._lanes.pages, work.lane.pages, work.position, window.entry.end, leaves) if leaves else None


def _give_features(tapped: Sequence[tuple[Work, list[int]]], fused: Fetched, deferred: DeferredFeatures) -> float:
    """Adds features to the verdicts, and returns the milliseconds that features have taken.

    Each work comes with its accepted rows.
    """
    started = time.monotonic()
    by_fusion = vectors_by_fusion(fused.arrays, {work.tapping.fusion for work, _ in tapped if work.tapping})
    room_bytes = MAX_FEATURE_BYTES
    for work, rows in sorted(tapped, key=lambda each: len(each[0].tokens)):
        assert work.tapping
        last = len(work.tokens) - 1  # the row of its first logits; those of its drafts and leaves follow
        committed = [*range(last + 1), *[last + row - work.rows.start for row in rows[1:]]]
        vectors = by_fusion[work.tapping.fusion]
        features = work.tapping.take(vectors, work.position, committed, room_bytes // vectors[0].nbytes)
        if features and work.window.defers_features:
            work.verdict.features_ticket = deferred.keep(features)
        else:
            work.verdict.features = features
            room_bytes -= sum([len(each.vectors) for each in features])
    return fused.device_ms + (time.monotonic() - started) * 1000
