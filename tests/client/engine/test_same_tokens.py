"""The first promise, through the coordinator."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from draftlane import Request, Sampling
from tests.support.cluster import connect, content, requests_for, together, undisturbed
from tests.support.models import save_model, save_scripted_model, some_tokens

EVERY_SETTING = {
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.01,
    "logit_bias": {65: 2.0, 66: -5.0},
    "repetition_penalty": 1.3,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.6,
    "min_tokens": 9,
    "logprobs": 3,
}


@pytest.mark.parametrize("depth", [0, 1, 4, 8])
async def test_staggered_streams_equal_plain_decoding_alone(cluster, tiny, similar, depth):
    target = cluster.target(tiny, threads=2)
    requests = requests_for(16)
    expected = await undisturbed(target, requests)
    async with connect(target, cluster.drafter(similar), depth=depth) as coordinator:

        async def late(index):
            await asyncio.sleep(0.002 * index)
            return await coordinator.generate(requests[index])

        for streams in (1, 4, 8, 16):
            replies = await asyncio.gather(*map(late, range(streams)))
            assert list(map(content, replies)) == expected[:streams]
    assert all(bool(reply.accepted) == bool(depth) for reply in replies)
    assert any(reply.rejected for reply in replies) == bool(depth)
    assert max(len(request.windows) for request in target.requests) > 4


async def test_a_seed_gives_one_reply_whichever_drafter_is_used(cluster, tiny, similar, unrelated):
    target = cluster.target(tiny)
    requests = requests_for(3, temperature=0.8, seed=7, **EVERY_SETTING)
    expected = await undisturbed(target, requests)
    accepted = []
    for folder in (unrelated, similar, tiny):
        async with connect(target, cluster.drafter(folder)) as coordinator:
            replies = await together(coordinator, requests)
        assert list(map(content, replies)) == expected
        accepted.append(sum(reply.accepted for reply in replies))
    assert accepted == sorted(set(accepted))
    assert not any(reply.rejected for reply in replies), "a target that drafts for itself shares noise and penalties"


@pytest.mark.slow
async def test_a_skewed_drafter_does_not_bias_sampling(cluster, tmp_path):
    target = cluster.target(save_scripted_model(tmp_path / "t", {9: 8, 8: {0: 0.1, 1: 0.6, 2: 0.3}}))
    drafter = cluster.drafter(save_scripted_model(tmp_path / "d", {9: 8, 8: {0: 0.7, 1: 0.1, 2: 0.2}}))
    replies = []
    async with connect(target, drafter, depth=1) as coordinator:
        for first in range(0, 20_000, 100):
            samplings = [Sampling(temperature=1, seed=seed) for seed in range(first, first + 100)]
            replies += await together(coordinator, [Request([9], max_tokens=3, sampling=each) for each in samplings])
    assert all(reply.drafted for reply in replies)
    assert chisquare(np.bincount([reply.token_ids[1] for reply in replies]), [2000, 12_000, 6000]).pvalue > 0.01


async def test_a_drawn_seed_repeats_the_reply_and_each_choice_differs(cluster, tiny):
    request = Request("hello", max_tokens=12, sampling=Sampling(temperature=1), ignore_eos=True)
    async with connect(cluster.target(tiny)) as coordinator:
        first, second = await together(coordinator, [request, request])
        seeded = replace(request, sampling=Sampling(temperature=1, seed=first.seed))
        choices = await together(coordinator, [replace(seeded, choice=choice) for choice in (0, 1, 2, 2)])
    assert first.seed != second.seed
    assert choices[0].token_ids == first.token_ids
    assert len({reply.token_ids for reply in choices}) == 3


@pytest.mark.parametrize("max_rows", [1, 5])
async def test_lanes_beyond_the_row_limit_take_turns(cluster, tiny, similar, max_rows):
    requests = [replace(each, prompt=each.prompt[:2]) for each in requests_for(8, max_tokens=40)]
    expected = await undisturbed(cluster.target(tiny), requests)
    target = cluster.target(tiny, max_rows=max_rows)
    async with connect(target, cluster.drafter(similar, max_rows=3)) as coordinator:
        assert list(map(content, await together(coordinator, requests))) == expected
    keys = [window.lane.key for request in target.requests for window in request.windows if window.sample]
    last_to_start = max(map(keys.index, keys))
    first_to_end = min(len(keys) - keys[::-1].index(key) for key in keys)
    assert last_to_start < first_to_end


async def test_drafted_resumed_and_plain_agree_at_4096_tokens(cluster, tmp_path):
    folder = save_model(tmp_path, max_position_embeddings=4096)
    target = cluster.target(folder)
    request = replace(requests_for(2)[1], prompt=some_tokens(4000), max_tokens=None)
    (expected,) = await undisturbed(target, [request])
    async with connect(target, cluster.drafter(folder)) as coordinator:
        async for chunk in coordinator.stream(request):
            if len(target.requests) in range(30, 35) and not target.is_empty:
                with target.service.lock.turn(lambda: True):
                    target.service.lanes.expire(0)
            reply = chunk.reply
    assert content(reply) == expected
    assert (len(reply.token_ids), reply.finish_reason) == (96, "length")
    assert reply.accepted
    assert sum(call.windows[0].lane.position == 0 for call in target.requests) > 1
