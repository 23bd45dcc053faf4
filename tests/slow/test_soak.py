import asyncio

import psutil
import pytest

from tests.support.gateway import CHAT, Client

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

REQUESTS = 10_000
WARM_UP = 4000  # by then the services' bounded lists of released keys are full
MOST_GROWTH = 3 * 2**20  # 500 bytes a request


async def test_10000_requests_with_a_tenth_cancelled_leave_memory_flat_and_every_page_free(daemon, tiny, similar):
    flags = "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--threads=1", "--kv-cache-size=8MiB"
    services = daemon("target", f"--model={tiny}", *flags), daemon("drafter", f"--model={similar}", *flags)
    target, drafter = [await service.ready() for service in services]
    gateway = daemon(
        "serve", "--port=0", "--policy=fixed", "--target", target["address"], "--drafter", drafter["address"]
    )

    async def work(numbers):
        for number in numbers:
            body = {"messages": [{"role": "user", "content": f"{number}"}], "max_tokens": 8, "ignore_eos": True}
            if number % 10 == 0:
                async with client.http.post(CHAT, json=body | {"stream": True, "max_tokens": 400}) as response:
                    assert await response.content.readline()
                    response.close()
            elif number % 2:
                events = await client.events(CHAT, **body, stream_options={"include_usage": True})
                assert events[-1]["usage"]["completion_tokens"] == 8
            else:
                assert (await client.post(CHAT, **body))["usage"]["completion_tokens"] == 8

    async def memory_after(numbers):
        await asyncio.gather(*(work(numbers) for _ in range(32)))
        return [psutil.Process(each.process.pid).memory_info().rss for each in (gateway, *services)]

    async with Client((await gateway.ready())["url"]) as client:
        before = await memory_after(iter(range(WARM_UP)))
        after = await memory_after(iter(range(WARM_UP, REQUESTS)))
        await client.status_until(lambda status: status["running"] == status["waiting"] == 0)
        unfinished = await client.metric("draftlane_requests_unfinished_total")
        assert await client.metric("vllm:request_success_total") == REQUESTS - unfinished
        # A tiny model can finish a reply while this process is held up, before the connection has been closed.
        assert 0.09 * REQUESTS < unfinished <= 0.1 * REQUESTS
    for service in (target, drafter):
        async with Client(f"http://{service['metrics_address']}") as client, asyncio.timeout(10):
            while await client.metric("draftlane_service_cache_free_pages") < service["cache_pages"]:
                await asyncio.sleep(0.05)
    growth = [late - early for early, late in zip(before, after, strict=True)]
    print("resident bytes of the gateway, the target and the drafter:", before, "then", growth, "more")
    assert max(growth) < MOST_GROWTH
