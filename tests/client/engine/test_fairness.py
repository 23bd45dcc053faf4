"""The scheduler, on a fake clock."""

import asyncio
import functools
import itertools
import random
import statistics
from collections import Counter

import pytest

from draftlane_testing.clock import now, simulate
from draftlane_testing.paged_target import PagedTarget
from draftlane_testing.world import MACHINES
from tests.support.fleet import Stream, engine_on, until


def simulated(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        simulate(asyncio.wait_for(test(*args, **kwargs), 10**5))

    return run


def passes_between(target, start, end):
    return [each for each in target.passes if start < each.ended <= end]


def passes_to_first_token(target, stream):
    return len(passes_between(target, stream.began, stream.arrivals[0]))


async def keep_asking(engine, firsts, *sizes, **owner):
    for first in firsts:
        await Stream(first, *sizes, **owner).run(engine)


async def stop(tasks):
    for task in tasks:
        task.cancel()
    for outcome in await asyncio.gather(*tasks, return_exceptions=True):
        assert not isinstance(outcome, Exception), outcome


@simulated
async def test_a_short_prompt_overtakes_a_long_one():
    async with engine_on(target := PagedTarget()) as engine:
        long = Stream(1, 4000, 4).start(engine)
        await until(lambda: target.passes)
        short = await Stream(2, 2, 4).run(engine)
        assert passes_to_first_token(target, short) <= 2
        assert short.arrivals[-1] - short.began < ((await long).arrivals[0] - short.began) / 4


@simulated
async def test_a_long_prompt_is_not_starved_by_a_stream_of_short_ones():
    async with engine_on(target := PagedTarget()) as engine:
        crowd = [asyncio.create_task(keep_asking(engine, itertools.count(100 * i), 60, 2)) for i in range(1, 9)]
        long = await Stream(1, 2000, 1).run(engine)
        await stop(crowd)
    rows = sum((Counter(each.rows) for each in passes_between(target, long.began, long.arrivals[0])), Counter())
    assert rows[1] > rows.total() / 9 * 0.9


@simulated
async def test_prompts_that_refill_eight_streams_keep_the_gaps_between_tokens_even():
    generator = random.Random(0)
    firsts = itertools.count(1)
    streams = []

    async def user(engine):
        for _ in range(5):
            streams.append(
                await Stream(next(firsts), generator.randint(30, 300), generator.randint(40, 120)).run(engine)
            )

    async with engine_on(PagedTarget()) as engine:
        await asyncio.gather(*(user(engine) for _ in range(8)))
    gaps = [later - earlier for stream in streams for earlier, later in itertools.pairwise(stream.arrivals)]
    assert statistics.quantiles(gaps, n=100)[-1] <= 4 * statistics.median(gaps)


@simulated
async def test_prompts_take_whole_passes_while_nothing_decodes():
    async with engine_on(target := PagedTarget()) as engine:
        await Stream(1, 20, 20).run(engine)
        assert passes_to_first_token(target, await Stream(2, 2048, 1).run(engine)) == 8


@simulated
async def test_a_survivors_own_streams_go_on_while_lanes_that_failed_over_are_resent():
    async with engine_on(lost := PagedTarget(), survivor := PagedTarget()) as engine:
        streams = [Stream(first, 1500, 1000) for first in range(1, 17)]
        tasks = [stream.start(engine) for stream in streams]
        await until(lambda: all(stream.arrivals for stream in streams))
        own = set(survivor.passes[-1].rows)
        killed_at = now()
        lost.kill()
        await asyncio.gather(*tasks)
    assert len(own) == 8
    for stream in (each for each in streams if each.first in own):
        passes = passes_between(survivor, killed_at, stream.arrivals[-1])
        assert any(set(each.rows) - own for each in passes)
        assert all(stream.first in (one.rows | two.rows) for one, two in itertools.pairwise(passes))


@pytest.mark.parametrize("resent_passes", [0, 1, 2, 5, 9, 20])
@simulated
async def test_no_request_is_blamed_for_a_second_target_lost_while_it_is_resent(resent_passes):
    async with engine_on(*(targets := [PagedTarget(), PagedTarget(), PagedTarget()])) as engine:
        streams = [Stream(first, 400, 200) for first in range(1, 13)]
        tasks = [stream.start(engine) for stream in streams]
        await until(lambda: all(stream.arrivals for stream in streams))
        moved = set(targets[0].passes[-1].rows)
        resends = itertools.count()
        targets[1].on_pass = lambda rows: moved & set(rows) and next(resends) == resent_passes and targets[1].kill()
        targets[0].kill()
        await asyncio.gather(*tasks)
    assert not targets[1].alive


@simulated
async def test_a_refused_connection_is_no_lanes_fault():
    async with engine_on(*(targets := [PagedTarget() for _ in range(4)])) as engine:
        for target in targets[:3]:
            target.kill()  # while idle, so each is tried before it is known to be gone
        await Stream(1, 20, 5).run(engine)
        assert engine.totals("simulated").failovers == 3


@simulated
async def test_a_lane_that_kills_targets_fails_alone():
    async with engine_on(*(targets := [PagedTarget() for _ in range(3)])) as engine:
        streams = [Stream(first, 40, 100) for first in range(1, 10)]
        tasks = [stream.start(engine) for stream in streams]
        await until(lambda: all(stream.arrivals for stream in streams))
        for target in targets:
            target.on_pass = lambda rows, target=target: 666 in rows and target.kill()
        with pytest.raises(Exception, match="2 failed passes"):
            await Stream(666, 40, 5).run(engine)
        await asyncio.gather(*tasks)
    assert sum(target.alive for target in targets) == 1


@pytest.mark.parametrize("owner", [{}, {"tenant": "other"}, {"key": "other"}], ids=["request", "tenant", "key"])
@simulated
async def test_a_cache_full_of_one_requests_choices_makes_room_for_another_request(owner):
    async with engine_on(target := PagedTarget(4096, MACHINES["gpu"].pass_ms)) as engine:
        wide = Stream(1, 20, 80, choices=128).start(engine)
        await until(lambda: target.used_pages > target.total_pages - 2)
        short = await Stream(2, 20, 20, **owner).run(engine)
        assert passes_to_first_token(target, short) <= 3
        assert len(passes_between(target, short.began, now())) <= 26
        await wide


@simulated
async def test_rows_are_shared_by_key_then_by_tenant_then_by_request():
    owners = [("a", "")] * 4 + [("b", "x")] + [("b", "y")] * 2
    async with engine_on(target := PagedTarget()) as engine:
        streams = [Stream(1 + i, 4000, 1, key=key, tenant=tenant) for i, (key, tenant) in enumerate(owners)]
        tasks = [stream.start(engine) for stream in streams]
        await until(lambda: len(target.passes) > 20)
        await stop(tasks)
    rows = sum((Counter(each.rows) for each in target.passes[2:18]), Counter())
    assert [rows[stream.first] for stream in streams] == [512] * 4 + [1024] + [512] * 2


@simulated
async def test_a_busy_gateway_does_not_starve_a_long_prompt_on_another():
    target = PagedTarget(4096, MACHINES["gpu"].pass_ms)
    async with engine_on(target) as busy, engine_on(target) as quiet:
        crowd = [asyncio.create_task(keep_asking(busy, itertools.count(100 * i), 200, 300)) for i in range(1, 13)]
        await until(lambda: target.used_pages > target.total_pages * 0.9)
        long = await asyncio.wait_for(Stream(1, 1638, 20).run(quiet), 60)
        await stop(crowd)
    assert passes_to_first_token(target, long) < 100  # a third of one of the crowd's replies


@pytest.mark.parametrize("seed", range(8))
@simulated
async def test_every_request_ends_and_every_page_returns_whatever_happens(seed):
    """Two gateways keep two small caches full for ever. Callers leave, and targets die and come back."""
    generator = random.Random(seed)
    targets = [PagedTarget(generator.choice([512, 1024]), MACHINES["gpu"].pass_ms) for _ in range(2)]
    finished = []

    async def caller(engine, first):
        await asyncio.sleep(generator.uniform(0, 3))
        sizes = generator.choice([2, 30, 100, 400]), generator.randint(1, 50), generator.choice([1, 1, 1, 2, 5])
        task = Stream(first, *sizes, key=generator.choice("ab"), tenant=generator.choice("xyz")).start(engine)
        await asyncio.wait([task], timeout=generator.uniform(0, 0.3) if generator.random() < 0.25 else None)
        finished.append(task.done())
        await stop([task])

    async def lose_targets():
        for _ in range(2):
            await asyncio.sleep(generator.uniform(0.5, 1.5))
            (target := generator.choice(targets)).kill()
            await asyncio.sleep(generator.uniform(0.01, 1))
            target.start()

    async with engine_on(*targets) as one, engine_on(*targets) as other:
        crowd = [
            asyncio.create_task(keep_asking(engine, itertools.count(500 * i), 150, 60, key=key, tenant="x"))
            for i, (engine, key, _) in enumerate(itertools.product([one, other], "ab", range(2)), 1)
        ]
        callers = [caller(generator.choice([one, other]), first) for first in range(1, 31)]
        await asyncio.wait_for(asyncio.gather(lose_targets(), *callers), 90)
        await stop(crowd)
        await asyncio.sleep(1)
        assert [(target.used_pages, len(target.lanes)) for target in targets] == [(0, 0), (0, 0)]
        totals = [engine.totals("simulated") for engine in (one, other)]
    assert sum(each.preemptions for each in totals) > 0
    assert sum(each.failovers for each in totals) > 0
    assert 15 < sum(finished) < 30


@simulated
async def test_priority_orders_one_tenant_s_requests_and_takes_nothing_from_another():
    async def first_tokens(*owners):
        async with engine_on(PagedTarget()) as engine:
            streams = [Stream(first, 900, 2, **owner) for first, owner in enumerate(owners, 1)]
            await asyncio.gather(*(stream.run(engine) for stream in streams))
        return [stream.arrivals[0] - stream.began for stream in streams]

    evenly = await first_tokens({}, {})
    late, urgent = await first_tokens({}, {"priority": -1})
    assert urgent < 0.7 * min(evenly) < late
    apart = await first_tokens({"tenant": "a"}, {"tenant": "b"})
    assert await first_tokens({"tenant": "a"}, {"tenant": "b", "priority": -1}) == pytest.approx(apart)
