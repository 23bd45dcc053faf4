"""Several fields over one prefix: does packing their branches into a tree change anything, and what does it save?"""

import secrets
import statistics
import time
from collections.abc import Sequence

import numpy as np

from draftlane_host.lane_table import LaneTable, NoRoomError
from draftlane_host.model_service import lanes_for
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.messages import Entry
from draftlane_proto.trees import Branch, count_rows, paths_of
from draftlane_runtime.cache.fork import Fork
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from draftlane_target.probes.answers import Answer, changes, copy_rows, describe_changes, reading
from draftlane_target.probes.finding import Finding
from draftlane_target.probes.texts import Texts
from draftlane_target.scorer import score

_FIELDS = 4
_REPEATS = 15
_RESAMPLES = 2000

Pass = tuple[list[list[int]], int]
"""The rows of logits behind each branch's scored tokens, and how many rows were computed."""


def _packed(model: Model, lanes: LaneTable, entry: Entry, branches: Sequence[Branch]) -> Pass:
    return score(model, lanes, entry, branches)[0].logit_rows, len(entry.tokens) + count_rows(branches)


def _padded(model: Model, lanes: LaneTable, entry: Entry, branches: Sequence[Branch]) -> Pass:
    """Scores the branches as a padded batch, with a lane for each path.

    It shares the prefix too, and has no needless logits.
    """
    lane, first = lanes.open(entry)
    paths = [path for path, _ in paths_of(branches)]
    index = entry.position // PAGE_TOKENS
    borrowed = PageTable()
    width = len(first) + max(map(len, paths))
    if len(paths) * width > model.runner.max_rows:
        raise DraftlaneError("this tokenizer makes the padded batch too large for one pass")
    homes = [next(p for p in paths if p[: len(b.tokens) - 1] == b.tokens[:-1]) for b in branches]
    ends = [entry.end + len(branch.tokens) - 1 for branch in branches]
    places = [
        [(home, at) for at in range(end - b.scored, end)] for home, end, b in zip(homes, ends, branches, strict=True)
    ]
    order = sorted({place for own in places for place in own})
    spans = []
    for path in paths:
        if not model.pages.resize(own := PageTable(), entry.position % PAGE_TOKENS + width):
            raise NoRoomError
        borrowed += own
        model.pages.copy(lane.pages[index], own[0])
        tokens = [*first, *path, *[0] * width][:width]
        wanted = [at for home, at in order if home == path]
        spans.append(Span(tokens, entry.position, Fork(lane.pages, index, own), 0, wanted))
    model.sampler.sample([SampleRequest(entry.sampling, len(order), 0, len(order))], model.runner.stage(spans))
    model.pages.resize(borrowed, 0)
    return [[order.index(place) for place in own] for own in places], len(paths) * width


def _speedup(slow: Sequence[float], fast: Sequence[float]) -> tuple[float, list[float]]:
    """The median of paired ratios, with its 95% bootstrap interval."""
    ratios = np.divide(slow, fast)
    medians = np.median(np.random.default_rng(0).choice(ratios, (_RESAMPLES, len(ratios))), axis=1)
    return float(np.median(ratios)), np.percentile(medians, [2.5, 97.5]).tolist()


def run(model: Model, repeats: int | None) -> Finding:
    lanes = lanes_for(model)
    texts = Texts(model)
    arms = {"padded": _padded, "packed": _packed}
    context = texts.context()
    fields = texts.questions()[:_FIELDS]
    branches = [Branch(question + tokens, len(tokens)) for question, candidates in fields for tokens in candidates]
    decode = {arm: list[float]() for arm in arms}
    whole = {arm: list[float]() for arm in arms}
    answers = dict[str, list[Answer]]()
    rows = dict[str, int]()
    runs = []
    for repeat in range(repeats or _REPEATS):
        for arm in list(arms)[:: -1 if repeat % 2 else 1]:
            started = time.perf_counter()
            with reading(model, lanes, context, secrets.token_bytes(8), 1) as entry:
                read = time.perf_counter()
                logit_rows, rows[arm] = arms[arm](model, lanes, entry, branches)
                decode[arm].append((time.perf_counter() - read) * 1000)
                whole[arm].append((time.perf_counter() - started) * 1000)
            left = iter(logit_rows)
            answers[arm] = [Answer(copy_rows(model, [r for _ in own for r in next(left)]), own) for _, own in fields]
        runs.append(changes(*answers.values()))
    found = {name: max(each[name] for each in runs) for name in runs[0]}
    measures = {"decode": decode, "end_to_end": whole}
    speedups = {name: _speedup(*times.values()) for name, times in measures.items()}
    medians = {name: {arm: statistics.median(times[arm]) for arm in arms} for name, times in measures.items()}
    return Finding(
        failure=describe_changes(found) if any(found.values()) else None,
        facts={
            **dict(zip(("speedup", "speedup_interval"), speedups["end_to_end"], strict=True)),
            **dict(zip(("decode_speedup", "decode_speedup_interval"), speedups["decode"], strict=True)),
            **found,
            "prefix_tokens": len(context),
            "repeats": len(runs),
            "median_ms": medians,
            "rows": rows,
        },
        headings=("arm", "branch rows", "decode ms", "end to end ms"),
        rows=[(arm, str(rows[arm]), *(f"{each[arm]:.1f}" for each in medians.values())) for arm in arms],
        summary=[
            f"{_FIELDS} fields over {len(context)} tokens",
            *(f"{n.replace('_', ' ')}: {x:.2f}x ({low:.2f} to {high:.2f})" for n, (x, (low, high)) in speedups.items()),
            describe_changes(found),
        ],
    )
