"""Scores several continuations of one lane in one pass. A token that they share has one row, and none is padding."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from draftlane_proto.history import common_length
from draftlane_proto.sampling import Sampling
from draftlane_proto.trees import Branch, paths_of
from draftlane_runtime.cache.fork import Fork, fork_page
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable, pages_for
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest


@dataclass
class _Segment:
    """The part of a path that no earlier one has."""

    tokens: Sequence[int]
    position: int
    pages: Fork
    first_row: int
    wanted: set[int] = field(default_factory=set)
    extra_pages: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class Scores:
    logprobs: list[list[float]]  # for each scored token of each branch; NaN where the logits are not finite
    logit_rows: list[list[int]]  # where in the runner's logits each came from


def score_tree(
    model: Model, trunk: Sequence[int], position: int, pages: PageTable, branches: Sequence[Branch], adapter: int
) -> Scores | None:
    """Scores the branches in one pass, or returns None if they do not fit.

    `pages` hold all before `position`, and have room for the trunk, which is written to them. Each path has a page
    table of its own, so it sees only the lane and itself, and its rows are bit for bit those of a lane that had come
    that way alone.
    """
    borrowed = PageTable()
    try:
        paths = paths_of(branches)
        start = position + len(trunk)
        # The first path goes on in the lane's last page. Each other one starts a page where it leaves the one before.
        forks = [len(pages) * PAGE_TOKENS, *(start + shared for _, shared in paths[1:])]
        counts = [pages_for(start + len(path)) - at // PAGE_TOKENS for (path, _), at in zip(paths, forks, strict=True)]
        if not model.pages.resize(borrowed, sum(counts) * PAGE_TOKENS):
            return None
        spare = iter(borrowed)
        segments = list[_Segment]()
        owners: dict[tuple[int, ...], list[_Segment]] = {}  # by path, for each of its positions from `position` on
        along: list[_Segment] = []
        for (path, shared), count in zip(paths, counts, strict=True):
            own = [next(spare) for _ in range(count)]
            if segments:
                segments.append(_fork(model, segments[-1], along, position, start + shared, path[shared:], own))
            else:
                segments.append(_Segment([*trunk, *path], position, Fork(pages, len(pages), own), 0))
            along = owners[path] = along[: segments[-1].position - position] + [segments[-1]] * len(segments[-1].tokens)
        places = [_places(branch, owners, position, start) for branch in branches]
        return _run(model, segments, places, branches, adapter)
    finally:
        model.pages.resize(borrowed, 0)


def _fork(
    model: Model, last: _Segment, along: Sequence[_Segment], first: int, at: int, tokens: Sequence[int], own: list[int]
) -> _Segment:
    for position in fork_page(model.pages, last.pages, own[0], position=at, num_cached=first):
        along[position - first].extra_pages[position].append(own[0])
    return _Segment(tokens, at, last.pages.fork(at // PAGE_TOKENS, own), last.first_row + len(last.tokens))


def _places(
    branch: Branch, owners: dict[tuple[int, ...], list[_Segment]], first: int, start: int
) -> list[tuple[_Segment, int]]:
    """The segment and position of the row that predicts each scored token."""
    stem = branch.tokens[:-1]
    along = owners.get(stem) or next(each for path, each in owners.items() if common_length(path, stem) == len(stem))
    end = start + len(stem)
    places = [(along[position - first], position) for position in range(end - branch.scored, end)]
    for segment, position in places:
        segment.wanted.add(position)
    return places


def _run(
    model: Model,
    segments: list[_Segment],
    places: list[list[tuple[_Segment, int]]],
    branches: Sequence[Branch],
    adapter: int,
) -> Scores:
    spans = [
        Span(each.tokens, each.position, each.pages, 0, sorted(each.wanted), each.extra_pages, adapter=adapter)
        for each in segments
    ]
    order = [(segment.first_row, position) for segment in segments for position in sorted(segment.wanted)]
    row_of = {place: row for row, place in enumerate(order)}
    draws = SampleRequest(Sampling(logprobs=0), len(order), 0, len(order))
    tops = model.sampler.sample([draws], after=model.runner.stage(spans))
    logits = [row.cpu().numpy() for row in model.runner.logits[: len(order)]]

    def logprob(row: int, token: int) -> float:
        """Works out a token's log-probability in the sampler's own fp32 steps."""
        top = tops[row]
        return float(logits[row][token] - logits[row][top.token] + np.float32(top.logprob)) if top else np.nan

    rows = [[row_of[segment.first_row, position] for segment, position in each] for each in places]
    pairs = zip(rows, branches, strict=True)
    return Scores([list(map(logprob, each, branch.tokens[-branch.scored :])) for each, branch in pairs], rows)
