from itertools import accumulate, product
from operator import mul

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.pricing.allocator import allocate
from draftlane.pricing.grants import Grant, bound
from draftlane.pricing.holds import Prospect, cap, pay, reserve
from draftlane.pricing.prices import Prices
from draftlane.speculation.prompt_lookup import PromptLookup

chains = st.lists(st.sampled_from([0, 0.1, 0.5, 0.9, 1]), max_size=7).map(lambda steps: list(accumulate(steps, mul)))
curves = st.lists(st.sampled_from([0, 0, 0.5, 9]), min_size=8, max_size=30).map(
    lambda steps: list(accumulate(steps, initial=10))
)
grants = st.builds(
    Grant, st.none() | st.integers(0, 7), st.booleans(), st.just(8), st.integers(0, 8), st.integers(0, 2)
)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(grants, chains, st.booleans(), st.floats(0, 3)), min_size=1, max_size=7), curves, st.floats(0, 5)
)
def test_held_is_within_capped_is_within_reserved_is_within_the_bound(lanes, pass_ms, hold_ms):
    prices = Prices(pass_ms, [[hold_ms * depth + k / 9 for depth in range(8)] for k in range(8)], 1)
    bounds = [bound(grant, 7, 1) for grant, *_ in lanes]
    prospects = [Prospect(chances[:most], *rest) for (_, chances, *rest), most in zip(lanes, bounds, strict=True)]
    reserved = reserve(prospects, len(lanes), prices)
    capped = cap(prospects, reserved, prices.row_limit)
    purchase = pay(prospects, reserved, capped, len(lanes), prices)
    assert all(list(depths) == sorted(depths) for depths in zip(purchase.depths, capped, reserved, bounds, strict=True))
    assert not any(depth for depth, prospect in zip(purchase.depths, prospects, strict=True) if prospect.is_copy)
    assert purchase.rows <= len(lanes) + sum(reserved) <= prices.row_limit
    assert sum(map(bool, capped)) * max(capped) <= prices.row_limit
    assert purchase.tokens_per_ms >= pay(prospects, reserved, [0] * len(lanes), len(lanes), prices).tokens_per_ms


@given(st.lists(chains, min_size=1, max_size=3), curves)
def test_the_allocator_finds_the_best_of_all_allocations(chances, pass_ms):
    def rate(rows):
        tokens = len(rows) + sum(sum(lane[:count]) for lane, count in zip(chances, rows, strict=True))
        return tokens / (pass_ms[len(rows) + sum(rows)] + 1)

    possible = [
        rows for rows in product(*(range(len(lane) + 1) for lane in chances)) if len(rows) + sum(rows) < len(pass_ms)
    ]
    assert rate(allocate(chances, len(chances), pass_ms, 1)) == pytest.approx(max(map(rate, possible)))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 5))
def test_a_copy_is_what_followed_an_earlier_match(tokens, stride):
    lookup = PromptLookup()
    for end in range(1, len(tokens) + 1, stride):
        seen = tokens[:end]
        copy, match = lookup.look_up(seen, 3)
        assert bool(copy) == bool(match) == (seen[-1] in seen[:-1])
        sources = [at for at in range(match, end) if seen[at - match : at] == seen[end - match :]]
        assert not copy or any(copy == (seen[at:] * 3)[:3] for at in sources)


def test_a_copy_prefers_the_longer_match_to_the_later_one():
    assert PromptLookup().look_up([1, 2, 3, 4, 5, 6, 9, 4, 7, 1, 2, 3, 4], 2) == ([5, 6], 4)
