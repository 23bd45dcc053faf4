"""The coordinator's side of running ahead, on real services."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from draftlane import GenerationError, Policy, Request, Sampling
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.rpc.transport import Transport
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.models import EOS, save_scripted_model, some_tokens, spelling

STATEFUL = {"frequency_penalty": 0.7, "repetition_penalty": 1.2, "logprobs": 2, "min_tokens": 20}
PAGE_BYTES = 8192


class Running:
    """A coordinator that is made to run ahead, and its trace."""

    def __init__(self, target, drafter=None, depth=0, **options):
        self.rounds = []
        policy = Policy("fixed", depth, run_ahead="on")
        self._connection = connect(target, drafter, policy=policy, trace=self.rounds.append, **options)

    async def __aenter__(self):
        self.coordinator = await self._connection.__aenter__()
        return self

    async def __aexit__(self, *error):
        await self._connection.__aexit__(*error)

    @property
    def passes_ahead(self):
        return sum(each["ran_ahead"] for each in self.rounds)

    async def contents(self, requests):
        return list(map(content, await together(self.coordinator, requests)))

    async def until_ahead(self, passes=10):
        goal = self.passes_ahead + passes
        await eventually(lambda: self.passes_ahead >= goal)


@pytest.mark.parametrize("max_rows", [256, 24, 6])
async def test_streams_that_come_and_go_during_a_run_equal_plain_decoding(cluster, tiny, max_rows):
    requests = [replace(each, max_tokens=25 + 13 * (n % 5)) for n, each in enumerate(requests_for(16, **STATEFUL))]
    expected = await undisturbed(cluster.target(tiny), requests)
    target = cluster.target(tiny, runs_ahead=True, max_rows=max_rows)
    async with Running(target) as run:

        async def stream(first):
            return [content(await run.coordinator.generate(request)) for request in requests[first : first + 4]]

        replies = await asyncio.gather(*map(stream, range(0, 16, 4)))
    assert [each for own in replies for each in own] == expected
    assert run.passes_ahead > len(run.rounds) / 4
    assert max_rows < 256 or any(each["ran_ahead"] and each["prompt_rows"] for each in run.rounds)
    assert max(each["rows"] for each in run.rounds) <= max_rows
    assert target.is_empty


async def test_a_long_reply_takes_few_calls(cluster, tiny):
    async with Running(target := cluster.target(tiny, runs_ahead=True)) as run:
        reply = await run.coordinator.generate(Request([1], max_tokens=500, ignore_eos=True))
    assert len(reply.token_ids) == reply.rounds == len(run.rounds) == 500
    assert run.passes_ahead > 450  # a coordinator that is kept from its core may let an allowance run out
    assert target.service.totals.calls < 80


async def test_what_runs_past_a_stop_string_or_an_end_of_text_is_dropped(cluster, tmp_path):
    folder = save_scripted_model(tmp_path, spelling(*b"abcdefghijklmnopqrstuvwxyz", EOS, ord("a")))
    requests = [Request("a", stop=["fg"]), Request("t"), Request("t", max_tokens=12, ignore_eos=True)]
    async with Running(target := cluster.target(folder, runs_ahead=True)) as run:
        replies = [await run.coordinator.generate(request) for request in requests]
    assert [(each.text, len(each.token_ids)) for each in replies] == [("bcde", 6), ("uvwxyz", 7), ("uvwxyzabcde", 12)]
    assert run.passes_ahead >= 20
    assert target.is_empty


async def test_cancelled_streams_leave_the_run_and_the_cache_and_harm_no_other(cluster, tiny):
    target = cluster.target(tiny, runs_ahead=True)
    requests = requests_for(2, max_tokens=300)
    expected = await undisturbed(cluster.target(tiny), requests)
    async with Running(target) as run:

        async def cancel_after(chunks):
            async with aclosing(run.coordinator.stream(Request([chunks], max_tokens=400, ignore_eos=True))) as stream:
                for _ in range(chunks):
                    await anext(stream)

        found, *_ = await asyncio.gather(run.contents(requests), *map(cancel_after, range(1, 12)))
        assert found == expected
        await eventually(lambda: target.is_empty)
    assert run.passes_ahead > 200


@pytest.mark.parametrize("how", ["restarted", "killed", "drained"])
async def test_streams_survive_a_target_that_goes_in_the_middle_of_a_run(cluster, tiny, how):
    requests = requests_for(4, max_tokens=400, **STATEFUL)
    expected = await undisturbed(cluster.target(tiny), requests)
    nodes = [cluster.target(tiny, runs_ahead=True) for _ in range(1 + (how != "restarted"))]
    async with Running(nodes) as run:
        replies = asyncio.ensure_future(run.contents(requests))
        await run.until_ahead()
        assert len(nodes[0].service.lanes)
        {"restarted": nodes[0].restart, "killed": nodes[0].kill, "drained": lambda: nodes[0].server.drain(0)}[how]()
        await run.until_ahead(100)
        assert await replies == expected
    assert nodes[-1].is_empty


async def test_a_token_that_breaks_its_pass_fails_only_its_own_stream(cluster, tiny):
    target = cluster.target(tiny, runs_ahead=True)
    requests = requests_for(3, max_tokens=200)
    expected = await undisturbed(cluster.target(tiny), requests)
    stage = target.model.sampler.stage

    def fragile(lanes):
        if any(lane.sampling.seed == 666 and lane.position == 30 for lane in lanes):
            raise RuntimeError("poisoned")
        return stage(lanes)

    target.model.sampler.stage = fragile
    async with Running(target) as run:
        replies = asyncio.ensure_future(run.contents(requests))
        with pytest.raises(GenerationError, match="2 failed passes"):
            await run.coordinator.generate(Request([1], sampling=Sampling(seed=666), ignore_eos=True))
        assert await replies == expected


@pytest.mark.parametrize("coordinators", [1, 2])
async def test_a_tight_cache_is_shared_and_no_reply_changes(cluster, tiny, coordinators):
    requests = requests_for(8, max_tokens=100, frequency_penalty=0.5)
    expected = await undisturbed(cluster.target(tiny), requests)
    target = cluster.target(tiny, runs_ahead=True, cache_bytes=14 * PAGE_BYTES)
    cut = 8 // coordinators
    async with Running(target) as one, Running(target) as other:
        first, second = await asyncio.gather(one.contents(requests[:cut]), other.contents(requests[cut:]))
    assert first + second == expected
    assert one.passes_ahead > 100
    assert target.is_empty


async def test_a_prompt_of_several_passes_ends_the_run_until_it_is_read(cluster, tiny):
    requests = [*requests_for(1, max_tokens=450), replace(requests_for(1)[0], prompt=some_tokens(300))]
    expected = await undisturbed(cluster.target(tiny), requests)
    async with Running(cluster.target(tiny, runs_ahead=True, max_rows=32)) as run:
        first = asyncio.ensure_future(run.contents(requests[:1]))
        await run.until_ahead()
        second = await run.contents(requests[1:])
        assert await first + second == expected
    reading = [index for index, each in enumerate(run.rounds) if each["prompt_rows"]][1:]
    assert reading == list(range(reading[0], reading[-1] + 1))


async def test_losing_the_drafter_starts_a_run_and_its_return_ends_it(cluster, tiny, similar, quick_polls):
    target = cluster.target(tiny, runs_ahead=True)
    drafter = cluster.drafter(similar)
    requests = requests_for(2, 200)
    expected = await undisturbed(cluster.target(tiny), requests)
    async with Running(target, drafter, depth=2) as run:

        async def until(condition):
            start = len(run.rounds)
            while not any(map(condition, run.rounds[start:])):
                assert await run.contents(requests) == expected

        await until(lambda each: each["accepted"])
        drafter.kill()
        await until(lambda each: each["ran_ahead"])
        drafter.start()
        await until(lambda each: each["accepted"])


@pytest.mark.parametrize(("switch", "offered"), [("off", True), ("on", False)])
async def test_there_is_no_run_unless_both_ends_want_one(cluster, tiny, switch, offered):
    rounds = []
    policy = Policy(run_ahead=switch)
    async with connect(cluster.target(tiny, runs_ahead=offered), policy=policy, trace=rounds.append) as coordinator:
        await together(coordinator, [replace(each, draft=False) for each in requests_for(2)])
    assert rounds
    assert not any(each["in_run"] for each in rounds)


@pytest.mark.parametrize("switch", ["on", "off"])
async def test_a_priced_coordinator_carries_on_with_a_target_that_is_replaced(cluster, tmp_path, switch):
    """With nothing to draft, its first rounds there go undecided, so no plan has read the new costs yet."""
    target = cluster.target(save_scripted_model(tmp_path, spelling(*range(250))), runs_ahead=True)
    rounds = []
    async with connect(target, policy=Policy(run_ahead=switch), trace=rounds.append) as coordinator:
        reply = asyncio.ensure_future(coordinator.generate(Request([0], max_tokens=240)))
        await eventually(lambda: len(rounds) > 70)
        target.kill()
        successor = cluster.target(tmp_path, listen=target.address, runs_ahead=True, cache_dtype="fp32")
        assert (await reply).numerics_id == successor.model.numerics_id


async def test_a_stream_that_is_not_read_leaves_the_run_and_rejoins_it(cluster, tiny):
    requests = requests_for(2, max_tokens=400)
    rounds = []
    expected = await undisturbed(cluster.target(tiny), requests)
    engine = Engine(Transport(), EngineOptions(policy=Policy("fixed", 0, run_ahead="on"), trace=rounds.append))
    await engine.start([cluster.target(tiny, runs_ahead=True).address], [], strict=True)
    unread = engine.submit(requests[:1], max_backlog=10)
    read = engine.submit(requests[1:])
    await asyncio.gather(unread.start(), read.start())
    await read.take(whole=True)
    assert 10 < unread.lanes[0].output_length < 150
    while await unread.take():
        pass
    assert [content(job.lanes[0].reply()) for job in (unread, read)] == expected
    await engine.close()
