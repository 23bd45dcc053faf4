"""A check of row invariance on the device in hand: one lane's rows, in two very different runs of passes."""

import random
from collections.abc import Iterable, Iterator
from itertools import cycle

import xxhash

from draftlane_proto.sampling import Sampling
from draftlane_runtime.cache.pages import PAGE_TOKENS, PagePool
from draftlane_runtime.runner import ModelRunner, Span
from draftlane_runtime.sampler import Sampler, SampleRequest

_SAMPLING = Sampling(temperature=1, top_p=0.9, seed=1, logprobs=1)
_RAGGED_SIZES = 1, 4, 8, 2, 15, 32, 64, 128  # with a neighbour's row, these land on both sides of each bucket's edge


def find_variance(runner: ModelRunner, sampler: Sampler, pool: PagePool, most_tokens: int) -> str | None:
    """Says what differed, if anything did. Every page must be free."""
    length = min(most_tokens, runner.max_context, max(1, pool.total - 1) * PAGE_TOKENS)
    tokens = random.Random(0).choices(range(runner.config.vocabulary_size), k=length)
    pages: list[int] = []
    other_pages: list[int] = []
    pool.resize(pages, length)
    neighbour = Span(tokens[-1:], 0, other_pages, 0) if runner.max_rows > 1 and pool.resize(other_pages, 1) else None

    def rows(sizes: Iterable[int], table: list[int], beside: Span | None) -> Iterator[object]:
        position = 0
        for turn, size in enumerate(cycle(sizes)):
            others = [beside] if beside and turn else []
            if not (chunk := tokens[position : position + min(size, runner.max_rows - len(others))]):
                return
            launches = runner.stage([*others, Span(chunk, position, table, len(chunk))])
            position += len(chunk)
            choices = sampler.sample([SampleRequest(_SAMPLING, tokens[:position], 0, len(chunk))], launches)
            for choice, logits in zip(choices, runner.logits, strict=False):
                yield xxhash.xxh3_64_digest(logits.cpu().nan_to_num().numpy().data), choice

    whole, ragged = list(rows([runner.max_rows], pages, None)), list(rows(_RAGGED_SIZES, pages[::-1], neighbour))
    pool.resize(other_pages, 0)
    pool.resize(pages, 0)
    differing = [position for position in range(length) if whole[position] != ragged[position]]
    return f"{len(differing)} of {length} rows changed with their batch, from row {differing[0]}" if differing else None
