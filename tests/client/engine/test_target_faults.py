"""Restarts, lost replies, failover and requests that break the target."""

import asyncio
import threading
from dataclasses import replace

import grpc
import pytest

from draftlane import GenerationError, IncompatibleServiceError, Request, ServiceUnavailableError
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.models import edit_weights, save_model, some_tokens

STATEFUL = {
    "frequency_penalty": 0.7,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.2,
    "logprobs": 2,
    "min_tokens": 20,
}


async def in_flight(coordinator, requests, node, calls=8):
    node.requests.clear()
    running = asyncio.ensure_future(asyncio.gather(*map(coordinator.generate, requests), return_exceptions=True))
    await eventually(lambda: len(node.requests) >= calls)
    return running


async def test_lost_replies_are_retried(cluster, tiny, similar):
    target = cluster.target(tiny)
    requests = requests_for(4, **STATEFUL)
    expected = await undisturbed(target, requests)

    def lose_every_fourth(request, context, answer):
        reply = answer(request, context)
        return reply if len(target.requests) % 4 else context.abort(grpc.StatusCode.UNAVAILABLE, "lost")

    target.intercept = lose_every_fourth
    async with connect(target, cluster.drafter(similar)) as coordinator:
        assert list(map(content, await together(coordinator, requests))) == expected


async def test_streams_survive_a_restart_with_smaller_passes(cluster, tiny, similar):
    target = cluster.target(tiny)
    requests = requests_for(8, max_tokens=120, **STATEFUL)
    expected = await undisturbed(target, requests)
    async with connect(target, cluster.drafter(similar)) as coordinator:
        running = await in_flight(coordinator, requests, target)
        target.kill()
        successor = cluster.target(tiny, listen=target.address, max_rows=16)
        assert list(map(content, await running)) == expected
    assert successor.requests


async def test_16_long_lanes_fail_over_at_once_in_bounded_chunks(cluster, tiny):
    first = cluster.target(tiny)
    second = cluster.target(tiny, max_rows=64)
    requests = [
        replace(each, prompt=some_tokens(400, seed)) for seed, each in enumerate(requests_for(32, max_tokens=100))
    ]
    expected = await undisturbed(first, requests)
    async with connect([first, second]) as coordinator:
        running = await in_flight(coordinator, requests, first, calls=40)
        assert len(first.service.lanes) == 16
        first.kill()
        assert list(map(content, await running)) == expected
    assert len({window.lane.key for call in second.requests for window in call.windows}) == 32


async def test_failover_there_and_back_after_a_lost_reply_equals_an_undisturbed_run(cluster, tiny, similar):
    first = cluster.target(tiny)
    second = cluster.target(tiny)
    requests = requests_for(2, max_tokens=200, **STATEFUL)[1:]
    expected = await undisturbed(first, requests)

    def computed_but_never_sent(node, go):
        def intercept(request, context, answer):
            reply = answer(request, context)
            return go.wait(30) and reply if len(node.requests) == 8 else reply

        node.intercept = intercept

    go = threading.Event()
    for node in (first, second):
        computed_but_never_sent(node, go)
    async with connect([first, second], cluster.drafter(similar)) as coordinator:
        running = await in_flight(coordinator, requests, first)
        first.kill()
        await eventually(lambda: len(second.requests) == 8)
        first.start()
        second.kill()
        go.set()
        assert list(map(content, await running)) == expected
    assert len(first.requests) > 10


async def test_a_lane_never_continues_under_another_numerics_id(cluster, tiny):
    target = cluster.target(tiny)
    async with connect(target) as coordinator:
        chunks = coordinator.stream(requests_for(1, max_tokens=500)[0])
        await anext(chunks)
        target.kill()
        successor = cluster.target(tiny, listen=target.address, cache_dtype="fp32")
        with pytest.raises(IncompatibleServiceError):
            _ = [chunk async for chunk in chunks]
        assert (await coordinator.generate(requests_for(1)[0])).numerics_id == successor.model.numerics_id
        successor.kill()
        target.start()
        assert (await coordinator.generate(requests_for(1)[0])).numerics_id == target.model.numerics_id


async def test_streams_wait_a_bounded_time_for_a_lost_target(cluster, tiny):
    target = cluster.target(tiny)
    async with connect(target, patience=0.2) as coordinator:
        running = await in_flight(coordinator, requests_for(2, max_tokens=400), target)
        target.kill()
        assert [type(error) for error in await running] == [ServiceUnavailableError] * 2


async def test_streams_do_not_wait_for_ever_on_a_stalled_target(cluster, tiny, monkeypatch):
    monkeypatch.setattr("draftlane.engine.round.STEP_TIMEOUT", 0.1)
    target = cluster.target(tiny)
    resume = threading.Event()
    async with connect(target, patience=0.2) as coordinator:
        target.intercept = lambda request, context, answer: resume.wait(30) and answer(request, context)
        with pytest.raises(ServiceUnavailableError, match="Deadline"):
            await coordinator.generate(requests_for(1)[0])
        resume.set()


@pytest.mark.parametrize("how", ["raises", "takes the process down"])
async def test_a_request_that_breaks_every_replica_is_isolated_and_fails_after_two(cluster, tiny, how):
    nodes = [cluster.target(tiny), cluster.target(tiny)]
    requests = requests_for(6, max_tokens=200)
    crashes = []
    expected = await undisturbed(nodes[0], requests)

    def fragile(node):
        def intercept(request, context, answer):
            if not any(window.lane.tokens[:3] == [66, 66, 66] for window in request.windows):
                return answer(request, context)
            crashes.append(len(request.windows))
            if how == "raises":
                raise RuntimeError("poisoned")
            node.restart()
            return context.abort(grpc.StatusCode.UNAVAILABLE, "gone")

        node.intercept = intercept

    for node in nodes:
        fragile(node)
    async with connect(nodes) as coordinator:
        running = await in_flight(coordinator, requests, nodes[0], calls=3)
        with pytest.raises(GenerationError, match="2 failed passes"):
            await coordinator.generate(Request([66, 66, 66]))
        assert list(map(content, await running)) == expected
    assert crashes == [4, 1]


async def test_nan_logits_fail_only_their_own_lane(cluster, tmp_path):
    folder = save_model(tmp_path)
    edit_weights(folder, lambda tensors: tensors["model.embed_tokens.weight"][258].fill_(float("nan")))
    target = cluster.target(folder)
    requests = requests_for(4, logit_bias={258: -100})
    expected = await undisturbed(target, requests)
    async with connect(target, cluster.drafter(folder)) as coordinator:
        error, *replies = await (await in_flight(coordinator, [Request([258] * 40), *requests], target, calls=1))
    assert isinstance(error, GenerationError)
    assert "not finite" in str(error)
    assert list(map(content, replies)) == expected


async def test_closing_the_coordinator_ends_its_streams_and_frees_their_lanes(cluster, tiny):
    target = cluster.target(tiny)
    async with connect(target) as coordinator:
        running = await in_flight(coordinator, requests_for(2, max_tokens=400), target)
    assert [type(error) for error in await running] == [ServiceUnavailableError] * 2
    assert target.is_empty
    with pytest.raises(ServiceUnavailableError):
        await coordinator.generate(Request("x"))
