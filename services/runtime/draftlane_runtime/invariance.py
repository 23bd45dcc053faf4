"""A check of row invariance on the device in hand: one lane's rows, in two very different runs of passes."""

import random
from collections.abc import Iterable
from itertools import cycle

import xxhash

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_runtime.cache.fork import Fork
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool, PageTable
from draftlane_runtime.runner import ModelRunner, Span
from draftlane_runtime.sampler import Sampler, SampleRequest

_SAMPLING = Sampling(temperature=1, top_p=0.9, seed=1, logprobs=1)
# The lane's rows in each pass, and the other lanes before it. They land on both sides of each bucket's edge. Behind a
# crowd, a GPU's programs reach the lane only on a later turn of their loop.
_RAGGED = (1, 0), (4, 1), (8, 1), (2, 1), (15, 1), (32, 1), (64, 1), (128, 1), (16, 48), (3, 200), (256, 1), (400, 300)
_WIDE = (1100, 1), (2100, 1)


def find_variance(
    runner: ModelRunner, sampler: Sampler, pool: PagePool, most_tokens: int, neighbours_adapter: int = NO_ADAPTER
) -> str | None:
    """Says what differed, if anything did. Every page must be free.

    In a pass with more rows than can have logits, the last rows are compared, and they read all the others.
    """
    free = pool.free_pages if runner.cache_size.has_states else pool.free
    length = min(most_tokens, runner.max_context, max(1, free - 1) * PAGE_TOKENS)
    tokens = random.Random(0).choices(range(runner.config.vocabulary_size), k=length)

    def rows(passes: Iterable[tuple[int, int]]) -> dict[int, object]:
        """What each row with logits gave, by position. Its neighbours take pages in between the lane's."""
        pages = PageTable()
        other_pages = PageTable()
        neighbour = Span(tokens[-1:], 0, Fork(other_pages, 1, ()), 0, adapter=neighbours_adapter)
        found: dict[int, object] = {}
        position = 0
        for size, num_others in cycle(passes):
            # All the neighbours write the same keys to the same place.
            others = [neighbour] * min(num_others, runner.max_logit_rows - 1)
            if not (chunk := tokens[position : position + min(size, runner.max_rows - len(others))]):
                break
            pool.extend(pages, position, position + len(chunk))
            if others and not pool.resize(other_pages, 1):
                others = []
            count = min(len(chunk), runner.max_logit_rows)
            launches = runner.stage([*others, Span(chunk, position, pages, count)])
            position += len(chunk)
            choices = sampler.sample([SampleRequest(_SAMPLING, position, 0, count)], launches)
            for at, choice, logits in zip(range(position - count, position), choices, runner.logits, strict=False):
                found[at] = xxhash.xxh3_64_digest(logits.cpu().nan_to_num().numpy().data), choice
            if runner.cache_size.has_states:  # there may be only as many as the lane's next pass needs
                pool.resize(other_pages, 0)
        pool.resize(other_pages, 0)
        pool.resize(pages, 0)
        return found

    whole = rows([(runner.max_rows, 0)])
    ragged = rows([*_RAGGED, *_WIDE])
    compared = sorted(whole.keys() & ragged.keys())
    if differing := [position for position in compared if whole[position] != ragged[position]]:
        return f"{len(differing)} of {len(compared)} rows changed with their batch, from row {differing[0]}"
    return None
