"""Cache pressure, leaks and large messages."""

import asyncio
import json
import shutil
from dataclasses import replace

import pytest

from draftlane import InvalidRequestError, Request
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.command import Command
from tests.support.models import some_tokens

PAGE_BYTES = 8192


async def test_lanes_are_preempted_and_resumed_under_cache_pressure(cluster, tiny, similar):
    requests = requests_for(8, max_tokens=100, frequency_penalty=0.5)
    expected = await undisturbed(cluster.target(tiny), requests)
    target = cluster.target(tiny, cache_bytes=14 * PAGE_BYTES)
    drafter = cluster.drafter(similar, cache_bytes=5 * PAGE_BYTES)
    async with connect(target, drafter) as coordinator:
        assert list(map(content, await together(coordinator, requests))) == expected
    keys = {window.lane.key for call in target.requests for window in call.windows}
    assert len(requests) < len(keys) < 5 * len(requests)
    assert target.is_empty
    assert drafter.is_empty


async def test_two_coordinators_share_a_tight_cache(cluster, tiny):
    requests = requests_for(4, max_tokens=100)
    expected = await undisturbed(cluster.target(tiny), requests)
    target = cluster.target(tiny, cache_bytes=10 * PAGE_BYTES)
    async with connect(target) as one, connect(target) as other:
        first, second = await asyncio.gather(together(one, requests[:2]), together(other, requests[2:]))
    assert list(map(content, first + second)) == expected


async def test_a_prompt_that_fills_the_whole_cache_is_refused_and_a_reply_is_cut_to_it(cluster, tiny):
    async with connect(cluster.target(tiny, cache_bytes=4 * PAGE_BYTES), cluster.drafter(tiny)) as coordinator:
        with pytest.raises(InvalidRequestError, match="whole KV cache holds 64"):
            await coordinator.generate(Request([1] * 64))
        for max_tokens in (None, 25, 32_000):
            reply = await coordinator.generate(Request([1] * 40, max_tokens=max_tokens, ignore_eos=True))
            assert (len(reply.token_ids), reply.finish_reason) == (24, "length")


async def test_cancelling_100_streams_empties_both_caches(cluster, tiny):
    target = cluster.target(tiny)
    drafter = cluster.drafter(tiny)
    async with connect(target, drafter) as coordinator:
        tasks = [asyncio.create_task(coordinator.generate(request)) for request in requests_for(100, max_tokens=400)]
        await eventually(lambda: len(drafter.service.lanes) > 50)
        for task in tasks:
            task.cancel()
            await asyncio.sleep(0.001)
        await eventually(lambda: target.is_empty and drafter.is_empty)
    assert all(task.cancelled() for task in tasks)


async def test_a_killed_coordinators_lanes_expire(cluster, tiny):
    nodes = [start(tiny, server={"lane_idle_seconds": 0.5}) for start in (cluster.target, cluster.drafter)]
    command = Command(
        "generate",
        "x",
        "--min-tokens=450",
        "--max-tokens=450",
        "--policy=fixed",
        "--target",
        nodes[0].address,
        "--drafter",
        nodes[1].address,
    )
    await eventually(lambda: not any(node.is_empty for node in nodes))
    command.process.kill()
    command.finish()
    assert not any(node.is_empty for node in nodes)
    await eventually(lambda: all(node.is_empty for node in nodes))


async def test_16_longest_prompts_with_logprobs_are_served(cluster, tiny):
    requests = [replace(each, prompt=some_tokens(511, seed)) for seed, each in enumerate(requests_for(16, logprobs=20))]
    async with connect(cluster.target(tiny), cluster.drafter(tiny)) as coordinator:
        assert [len(reply.logprobs[0].top) for reply in await together(coordinator, requests)] == [20] * 16


async def test_a_step_past_the_4_mib_default_is_served(cluster, tiny):
    target = cluster.target(tiny, max_rows=2048)
    request = replace(requests_for(1, max_tokens=3, logit_bias=dict.fromkeys(range(259), 0.5))[0], prompt=[1])
    async with connect(target) as coordinator:
        assert len({reply.token_ids for reply in await together(coordinator, [request] * 1400)}) == 1
    assert max(call.ByteSize() for call in target.requests) > 4 * 2**20


async def test_the_coordinator_attaches_to_a_20_mb_tokenizer(cluster, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"</s>": 256, "<s>": 257} | {
        f"{index:01000}": 300 + index for index in range(20_000)
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    target = cluster.target(folder)
    assert len(target.model.vocabulary.tokenizer_json) > 20e6
    async with connect(target) as coordinator:
        assert (await coordinator.generate(Request("hello", max_tokens=1))).prompt_tokens == 5
