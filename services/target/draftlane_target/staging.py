"""Turns a batch into calls of the backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_runtime.backend.interface import Call, Fetched
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest, mask_bytes
from draftlane_target.masks import Masks, only
from draftlane_target.work import Work

Wait = Callable[[], Fetched]


def launch(model: Model, batch: Sequence[Work], submit: Callable[[Call], Wait]) -> list[Wait]:
    """Starts the pass, and queues any call that makes features behind it.

    With a grammar, the sampler follows in a call of its own, so that masks are made while the pass runs.
    """
    runner = model.runner
    sampler = model.sampler
    spans, num_rows, digested = _spans(batch)
    launches = runner.stage(spans)
    forward = None
    if any(work.matcher for work in batch):
        forward = model.backend.submit(runner.inputs.finish(launches))
        launches = []
    size = mask_bytes(runner.config.vocabulary_size)
    draws = sampler.stage([request for work in batch if work.tokens for request in _draws(work, size)])
    # Logits go a row at a time, since copying several from a GPU would first allocate there.
    fetch = [sampler.results[:num_rows], *(runner.logits[index] for index in digested)]
    taps = runner.taps if any(span.fusion for span in spans) else None
    sampled = (model.backend.submit if taps else submit)(runner.inputs.finish([*launches, draws], fetch))
    waits = [_both(forward, sampled) if forward else sampled]
    return [*waits, submit(taps.fusing())] if taps else waits


def scoring(alternatives: int) -> Sampling:
    return Sampling(logprobs=alternatives)


def _both(first: Wait, second: Wait) -> Wait:
    def wait() -> Fetched:
        device_ms = first().device_ms
        fetched = second()
        return Fetched(fetched.arrays, device_ms + fetched.device_ms)

    return wait


def _spans(batch: Sequence[Work]) -> tuple[list[Span], int, list[int]]:
    """Makes the batch's spans, and numbers each work's rows.

    It also returns how many rows of logits there are, and which of them need digests.
    """
    spans: list[Span] = []
    row = 0
    pass_rows = 0
    digested = list[int]()
    for work in batch:
        if not (tokens := [*work.tokens, *work.drafts]):
            continue
        window = work.window
        leaves = work.leaves
        tapping = work.tapping
        first_span = len(spans)
        scored = len(window.scored)
        count = 1 + len(work.drafts) if window.sample else 0
        spans += tapping.spans(work.lane) if tapping else ()
        spans.append(
            Span(tokens, work.position, work.lane.pages, scored + count, (), leaves.extra_pages if leaves else None)
        )
        spans += (leaf_spans := leaves.spans if leaves else ())
        work.rows = range(row + scored, row := row + scored + count + len(leaf_spans))
        if tapping:
            tapping.first_row = pass_rows
            for span in spans[first_span:]:
                span.fusion = tapping.fusion
        if work.adapter != NO_ADAPTER:
            for span in spans[first_span:]:
                span.adapter = work.adapter
        pass_rows += len(tokens) + len(leaf_spans) + (len(tapping.recompute) if tapping else 0)
        if window.want_digests:
            digested += work.rows
    return spans, row, digested


def _draws(work: Work, mask_size: int) -> list[SampleRequest]:
    window = work.window
    entry = work.window.entry
    end = work.position + len(work.tokens)
    requests = []
    if scored := window.scored:  # each row may choose only the token that is asked about
        last = end - window.sample
        masks = [only(token, mask_size) for token in scored]
        requests.append(SampleRequest(scoring(window.scored_alternatives), last, 0, len(scored), masks))
    if not window.sample:
        return requests
    own = SampleRequest(entry.sampling, end + len(work.drafts), entry.prompt_length, 1 + len(work.drafts))
    own.choices = window.choices
    leaves = work.leaves.leaves if work.leaves else ()
    others = [replace(own, position=end + leaf.accepted + 1, rows=1) for leaf in leaves]
    if work.matcher:
        work.masks = Masks(work.matcher, work.drafts, leaves, entry.prompt_length + entry.sampling.min_tokens - end)
        own.masks = work.masks.rows[: own.rows]
        for request, mask in zip(others, work.masks.rows[own.rows :], strict=True):
            request.masks = [mask]
    return [*requests, own, *others]
