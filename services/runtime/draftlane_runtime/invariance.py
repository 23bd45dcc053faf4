"""A check of row invariance on the device in hand: one lane's rows, in two very different runs of passes."""

import random
from collections.abc import Iterable, Iterator
from itertools import cycle

import xxhash

from draftlane_proto.sampling import Sampling
from draftlane_runtime.cache.fork import Fork
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool, PageTable
from draftlane_runtime.runner import ModelRunner, Span
from draftlane_runtime.sampler import Sampler, SampleRequest

_SAMPLING = Sampling(temperature=1, top_p=0.9, seed=1, logprobs=1)
# The lane's rows in each pass, and the other lanes before it. They land on both sides of each bucket's edge. Behind a
# crowd, a GPU's programs reach the lane only on a later turn of their loop.
_RAGGED = (1, 0), (4, 1), (8, 1), (2, 1), (15, 1), (32, 1), (64, 1), (128, 1), (16, 48), (3, 200), (256, 1), (400, 300)


def find_variance(runner: ModelRunner, sampler: Sampler, pool: PagePool, most_tokens: int) -> str | None:
    """Says what differed, if anything did. Every page must be free."""
    length = min(most_tokens, runner.max_context, max(1, pool.free - 1) * PAGE_TOKENS)
    tokens = random.Random(0).choices(range(runner.config.vocabulary_size), k=length)
    pages = PageTable()
    other_pages = PageTable()
    pool.resize(pages, length)
    has_neighbours = pool.resize(other_pages, 1)
    neighbour = Span(tokens[-1:], 0, Fork.whole(other_pages), 0)  # all write the same keys to the same place

    def rows(passes: Iterable[tuple[int, int]], table: PageTable) -> Iterator[object]:
        position = 0
        for size, num_others in cycle(passes):
            others = [neighbour] * min(num_others * has_neighbours, runner.max_rows - 1)
            if not (chunk := tokens[position : position + min(size, runner.max_rows - len(others))]):
                return
            launches = runner.stage([*others, Span(chunk, position, table, len(chunk))])
            position += len(chunk)
            choices = sampler.sample([SampleRequest(_SAMPLING, position, 0, len(chunk))], launches)
            for choice, logits in zip(choices, runner.logits, strict=False):
                yield xxhash.xxh3_64_digest(logits.cpu().nan_to_num().numpy().data), choice

    whole = list(rows([(runner.max_rows, 0)], pages))
    ragged = list(rows(_RAGGED, PageTable(pages[::-1])))
    pool.resize(other_pages, 0)
    pool.resize(pages, 0)
    differing = [position for position in range(length) if whole[position] != ragged[position]]
    return f"{len(differing)} of {length} rows changed with their batch, from row {differing[0]}" if differing else None
