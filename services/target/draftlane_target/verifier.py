"""Verifies windows: one pass over all of them, then each lane keeps its drafts up to the first mismatch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from draftlane_host.lane_table import REFUSALS, CachedLane, LaneTable, status_of
from draftlane_proto.messages import Leaf, Outcome, Status, TokenLogprobs, Verdict, Window
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import Choice, SampleRequest
from draftlane_target.leaves import Leaves


@dataclass
class _Work:
    window: Window
    verdict: Verdict
    lane: CachedLane
    tokens: list[int]  # those of the entry that are not yet cached
    drafts: list[int] = field(default_factory=list)
    leaves: Leaves | None = None

    @property
    def logit_rows(self) -> int:
        return 1 + len(self.drafts) if self.window.sample else 0

    @property
    def spans(self) -> list[Span]:
        extra_pages, others = (self.leaves.extra_pages, self.leaves.spans) if self.leaves else ({}, [])
        lane = self.lane
        return [
            Span(self.tokens + self.drafts, len(lane.history), lane.pages, self.logit_rows, (), extra_pages),
            *others,
        ]

    @property
    def draws(self) -> list[SampleRequest]:
        entry, seen = self.window.entry, self.lane.history.tokens + self.tokens + self.drafts
        draws = [SampleRequest(entry.sampling, seen, entry.prompt_length, self.logit_rows)] if self.logit_rows else []
        for span in self.leaves.spans if self.leaves else ():
            draws.append(SampleRequest(entry.sampling, [*seen[: span.position], *span.tokens], entry.prompt_length))
        return draws


class Verifier:
    def __init__(self, model: Model, lanes: LaneTable) -> None:
        self._model, self._lanes = model, lanes

    def step(self, windows: Sequence[Window]) -> list[Verdict]:
        verdicts = [Verdict() for _ in windows]
        batch = []
        for window, verdict in zip(windows, verdicts, strict=True):
            try:
                batch.append(_Work(window, verdict, *self._lanes.open(window.entry, needs_logits=window.sample)))
            except REFUSALS as refusal:
                verdict.status = status_of(refusal)
        # Only now, so that no draft takes the page that another lane's own token needs.
        for work in batch:
            work.drafts = self._fit_drafts(work)
        try:
            for work in batch:
                work.leaves = self._fit_leaves(work)
            self._verify(batch)
        finally:
            for work in batch:
                if work.leaves:
                    work.leaves.release()
        return verdicts

    def _verify(self, batch: Sequence[_Work]) -> None:
        launches = self._model.runner.stage([span for work in batch for span in work.spans if span.tokens])
        choices, first = self._model.sampler.sample([each for work in batch for each in work.draws], launches), 0
        for work in batch:
            rows = self._commit(work, choices, first)
            if work.window.want_digests:
                # A row at a time, since copying several from a GPU would first allocate there.
                logits = self._model.runner.logits
                work.verdict.digests = [hashlib.sha256(logits[row].cpu().numpy().data).hexdigest() for row in rows]
            first += work.logit_rows + (len(work.leaves.spans) if work.leaves else 0)

    def _fit_drafts(self, work: _Work) -> list[int]:
        vocabulary_size = self._model.runner.config.vocabulary_size
        drafts = (
            list(takewhile(lambda token: token < vocabulary_size, work.window.drafts)) if work.window.sample else []
        )
        while drafts and not self._lanes.make_room(work.lane, work.window.entry.end + len(drafts)):
            drafts.pop()
        return drafts

    def _fit_leaves(self, work: _Work) -> Leaves | None:
        size, lane = self._model.runner.config.vocabulary_size, work.lane
        leaves = [leaf for leaf in work.window.leaves if leaf.accepted < len(work.drafts) and leaf.token < size]
        return (
            Leaves(self._lanes.pages, lane.pages, len(lane.history), work.window.entry.end, leaves) if leaves else None
        )

    def _commit(self, work: _Work, choices: Sequence[Choice | None], first: int) -> list[int]:
        """The window's rows of logits start at `first`. Returns those that its tokens came from.

        A bad row after the first only ends the window: it fails the lane once it is the pending row, as it would have
        with no drafts.
        """
        chosen, rows, verdict = list[Choice](), [], work.verdict
        for row, draft in zip(range(first, first + work.logit_rows), [*work.drafts, None], strict=False):
            if not (choice := choices[row]):
                break
            chosen.append(choice)
            rows.append(row)
            if choice.token != draft:
                if work.leaves and (leaf := Leaf(row - first, choice.token)) in work.leaves.leaves:
                    leaf_row = first + work.logit_rows + work.leaves.graft(leaf)
                    if after := choices[leaf_row]:
                        chosen.append(after)
                        rows.append(leaf_row)
                break
        if work.logit_rows and not chosen:
            verdict.status = Status(Outcome.INVALID, detail="the model's logits are not finite, or no token is allowed")
        verdict.tokens = tokens = [choice.token for choice in chosen]
        if work.window.entry.sampling.logprobs is not None:
            verdict.logprobs = [TokenLogprobs(choice.logprob, choice.top) for choice in chosen]
        self._lanes.commit(work.lane, work.tokens + tokens[:-1])
        verdict.status.cached_tokens = work.lane.cached_tokens
        return rows
