"""Keys, the queue, and clients that leave."""

import asyncio

import openai
import pytest
from starlette.requests import Request

from draftlane.gateway.auth import Auth
from draftlane.gateway.errors import ApiError
from tests.support.cluster import eventually
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, bearing, serving

LONG = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True}
NO_DRAFTER = {"drafters": []}


async def test_a_body_past_the_limit_is_refused_whether_or_not_it_says_so(cluster, tiny):
    async def endless():
        for _ in range(100):
            yield b" " * 100

    async with serving([cluster.target(tiny)], max_body_bytes=1000) as gateway:
        for data in (b" " * 1001, endless()):
            status, reply = await gateway.call("POST", CHAT, data=data)
            assert (status, reply["error"]["code"]) == (413, "body_too_large")
        assert (await gateway.call("POST", COMPLETIONS, data=b'{"prompt": "x"}'.ljust(1000)))[0] == 200


async def test_load_past_the_queue_limit_gets_429_and_the_rest_is_served(cluster, tiny):
    target = cluster.target(tiny, max_rows=2)
    async with serving([target], max_queue=3) as gateway:
        target.slow_down(0.05)
        taken = []
        for count, running in ((1, 1), (2, 2), (3, 2), (4, 2), (5, 2)):
            taken.append(asyncio.create_task(gateway.post(COMPLETIONS, **LONG | {"max_tokens": 200})))
            await gateway.status_until(lambda s, n=count, r=running: (s["running"], s["waiting"]) == (r, n - r))
        async with gateway.http.post(COMPLETIONS, json=LONG | {"stream": True}) as refused:
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
        assert await gateway.metric("vllm:num_requests_waiting") == 3
        target.slow_down(0)
        assert [reply["usage"]["completion_tokens"] for reply in await asyncio.gather(*taken)] == [200] * 5
        await gateway.post(COMPLETIONS, prompt="x")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_disconnects_frees_its_lanes(cluster, tiny, stream, caplog):
    target = cluster.target(tiny)
    drafter = cluster.drafter(tiny)
    target.slow_down(0.05)
    async with serving([target], [drafter]) as gateway:
        call = asyncio.create_task(gateway.call("POST", COMPLETIONS, json=LONG | {"stream": False, "n": 2}))
        if stream:
            call.cancel()
            call = asyncio.create_task(gateway.events(COMPLETIONS, **LONG, n=2))
        await eventually(lambda: len(drafter.service.lanes) == 2)
        call.cancel()
        await eventually(lambda: target.is_empty and drafter.is_empty)
        assert await gateway.metric("vllm:generation_tokens_total") < 500
        assert await gateway.metric("draftlane_requests_unfinished_total") == 2
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert not [each for each in errors if "PollerCompletionQueue" not in each]  # gRPC's, of an earlier test's loop


async def test_the_api_key_guards_the_api_and_only_the_admin_key_swaps(cluster, tiny):
    async with serving([cluster.target(tiny)], keys={"user": "default"}, admin_key="admin") as gateway:

        async def codes(method, path, body=None):
            keys = {}, bearing("wrong é"), bearing("user"), bearing("admin")
            return [(await gateway.call(method, path, json=body, headers=headers))[0] for headers in keys]

        assert await codes("POST", COMPLETIONS, {"prompt": "x"}) == [401, 401, 200, 200]
        for path in ("/v1/models", "/v1/models/tiny", "/admin/status"):
            assert await codes("GET", path) == [401, 401, 200, 200]
        assert await codes("PUT", "/admin/drafters", NO_DRAFTER) == [401, 401, 401, 200]
        assert await codes("GET", "/health") == await codes("GET", "/live") == [200] * 4
        page = bearing("admin") | {"Origin": "https://example.com"}
        assert (await gateway.call("PUT", "/admin/drafters", json=NO_DRAFTER, headers=page))[0] == 403
        async with gateway.openai("wrong") as client:
            with pytest.raises(openai.AuthenticationError):
                await client.chat.completions.create(model="tiny", messages=HELLO)


async def test_with_no_admin_key_swaps_come_only_from_loopback_and_never_from_a_page(cluster, tiny):
    async with serving([cluster.target(tiny)]) as gateway:
        for headers in ({"Origin": "null"}, {"Host": "rebound.example"}, {"X-Forwarded-For": "127.0.0.1"}):
            assert (await gateway.call("PUT", "/admin/drafters", json=NO_DRAFTER, headers=headers))[0] == 403
        assert (await gateway.call("PUT", "/admin/drafters", json={"drafters": ["no port"]}))[0] == 400
        assert (await gateway.call("PUT", "/admin/drafters", json=NO_DRAFTER))[0] == 200
        assert await gateway.metric("draftlane_drafter_swaps_total") == 1
    from_afar = Request({"type": "http", "path": "/", "client": ("10.0.0.7", 1), "headers": [(b"host", b"localhost")]})
    with pytest.raises(ApiError, match="loopback only"):
        Auth().require_admin(from_afar)
