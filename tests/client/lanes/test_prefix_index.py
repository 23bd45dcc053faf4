import asyncio
from dataclasses import replace

import pytest

from tests.support.cluster import connect, content, count_rows, eventually, requests_for, together, undisturbed
from tests.support.gateway import CHAT, serving
from tests.support.models import some_tokens

SHARED = some_tokens(150, seed=99)


def alike(count, **options):
    return [replace(each, prompt=SHARED + each.prompt) for each in requests_for(count, **options)]


async def test_requests_that_arrive_together_compute_their_prefix_once_on_both_services(cluster, tiny, similar):
    requests = alike(8, max_tokens=6)
    target = cluster.target(tiny, max_rows=64)
    drafter = cluster.drafter(similar)
    expected = await undisturbed(cluster.target(tiny, prefix_cache=False), requests)
    rows = count_rows(target), count_rows(drafter)
    async with connect(target, drafter, depth=1) as coordinator:
        replies = await together(coordinator, requests)
    assert list(map(content, replies)) == expected
    assert sorted(reply.cached_tokens >= 144 for reply in replies) == [False] + [True] * 7
    assert all(sum(each) < 150 + sum(len(request.prompt) - 144 + 12 for request in requests) for each in rows)
    await eventually(lambda: target.is_empty and drafter.is_empty)


@pytest.mark.parametrize("same_coordinator", [True, False])
async def test_a_later_turn_reuses_the_earlier_reply(cluster, tiny, same_coordinator):
    target = cluster.target(tiny, max_rows=32)
    (request,) = alike(1)
    async with connect(target) as first, connect(target) as second:
        reply = await first.generate(request)
        turn = replace(request, prompt=[*request.prompt, *reply.token_ids, 5, 6])
        later = await (first if same_coordinator else second).generate(turn)
    assert later.cached_tokens == 192
    assert [content(later)] == await undisturbed(cluster.target(tiny, prefix_cache=False), [turn])


async def test_nothing_is_shared_across_salts_or_when_it_is_off(cluster, tiny):
    (request,) = alike(1, max_tokens=2)
    for prefix_cache, expected in ((True, [0, 0, 0, 144, 144]), (False, [0] * 5)):
        async with connect(target := cluster.target(tiny, prefix_cache=prefix_cache)) as coordinator:
            salts = "", "a secret", "\ud800", "a secret", ""
            replies = [await coordinator.generate(replace(request, cache_salt=salt)) for salt in salts]
        assert [reply.cached_tokens for reply in replies] == expected
        assert not any(b"a secret" in call.SerializeToString() for call in target.requests)


async def test_a_prefix_that_another_coordinator_pushed_out_is_computed_again(cluster, tiny, similar):
    target = cluster.target(tiny, cache_bytes=2**17)
    drafter = cluster.drafter(similar, cache_bytes=2**17)
    (request,) = alike(1)
    async with connect(target, drafter) as first, connect(target, drafter) as second:
        before = await first.generate(request)
        await eventually(lambda: target.is_empty and drafter.is_empty)
        await second.generate(replace(request, prompt=some_tokens(target.model.pages.total * 16 - 41)))
        await eventually(lambda: target.is_empty and drafter.is_empty)
        after = await first.generate(request)
    assert (content(after), after.cached_tokens) == (content(before), 0)
    assert after.accepted


async def test_sharing_under_eviction_and_preemption_changes_nothing(cluster, tiny, similar):
    requests = [replace(each, prompt=SHARED[: 30 * (n % 4)] + each.prompt) for n, each in enumerate(requests_for(16))]
    expected = await undisturbed(cluster.target(tiny, prefix_cache=False), requests)
    target = cluster.target(tiny, cache_bytes=2**17)
    drafter = cluster.drafter(similar, cache_bytes=2**17)
    async with connect(target, drafter) as coordinator:
        replies = await together(coordinator, requests * 2)
    assert list(map(content, replies)) == expected * 2
    assert any(reply.cached_tokens for reply in replies)
    await eventually(lambda: target.is_empty and drafter.is_empty)


async def test_routing_prefers_the_replica_with_the_prefix_until_it_is_much_busier(cluster, tiny):
    targets = [cluster.target(tiny), cluster.target(tiny)]
    (first, *others) = alike(13, max_tokens=60)
    async with connect(targets) as coordinator:
        busy = coordinator.stream(requests_for(1, max_tokens=400)[0])
        await anext(busy)
        await coordinator.generate(replace(first, max_tokens=1))
        await busy.aclose()
        await eventually(lambda: all(target.is_empty for target in targets))
        assert (await coordinator.generate(others[0])).cached_tokens >= 144
        for target in targets:
            target.requests.clear()
            target.slow_down(0.005)
        await asyncio.gather(*map(coordinator.generate, others))
    assert [len(target.lane_keys) for target in targets] == [5, 7]


async def test_the_gateway_reports_cached_tokens_and_shares_among_choices(cluster, tiny):
    rows = count_rows(target := cluster.target(tiny))
    body = {"messages": [{"role": "user", "content": "x" * 200}]}
    async with serving([target]) as gateway:
        replies = [await gateway.post(CHAT, **body, max_tokens=1, n=8, cache_salt=salt) for salt in "aab"]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 208, 0]
    assert sum(rows) == 2 * 208 + 24
