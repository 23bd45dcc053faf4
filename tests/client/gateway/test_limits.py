"""Nothing that one client sends can grow without bound. `benchmarks/bystander.py` times the same inputs."""

import asyncio
import json
import socket
import sys
import threading
import tracemalloc

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from draftlane import Request
from tests.support.cluster import connect, eventually
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, serving
from tests.support.models import save_model
from tests.support.raw_http import head, raw_client, raw_request, read_to_end

LONG = {"prompt": "Hi", "max_tokens": 500, "ignore_eos": True}
WIDE = {"messages": HELLO, "n": 16, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "seed": 1}


async def until_paused(gateway, count):
    async with asyncio.timeout(20):
        while await gateway.metric("draftlane_requests_paused") != count:
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (CHAT, {"messages": HELLO, "logit_bias": {f"x{n}": 0 for n in range(20_000)}}, "at most 1024 entries"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "text"}] * 5000}] * 2},
            "at most 8192 content parts",
        ),
        (CHAT, {"messages": [{}] * 20_000}, "at most 4096 messages"),
        (CHAT, {"messages": HELLO, "stop": [""] * 20_000}, "at most 128 items"),
        (CHAT, {"messages": HELLO} | {f"x{n}": None for n in range(20_000)}, "at most 256 fields"),
        (COMPLETIONS, {"prompt": [[]] * 20_000}, "at most 128 prompts"),
        (COMPLETIONS, {"prompt": "\\", "metadata": [[]] * 140_000}, "at most 131072 arrays"),
        (COMPLETIONS, {"prompt": '\\"[' * 140_000}, "too many for the context"),
    ],
    ids=["biases", "parts", "messages", "stops", "fields", "prompts", "arrays", "brackets in text"],
)
async def test_a_long_list_is_refused_by_its_length_before_its_items_are_looked_at(cluster, tiny, path, body, limit):
    async with serving([cluster.target(tiny)]) as gateway:
        status, reply = await gateway.call("POST", path, json=body)
    assert (status, limit in reply["error"]["message"]) == (400, True), reply


async def test_a_wide_whole_reply_takes_far_less_memory_than_its_json(cluster, tiny):
    async with serving([cluster.target(tiny)]) as gateway:
        await gateway.post(CHAT, **WIDE, max_tokens=2)
        tracemalloc.start()
        try:
            async with gateway.http.post(CHAT, json=WIDE | {"max_tokens": 150}) as response:
                size = sum([len(piece) async for piece in response.content.iter_any()])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (response.status, size > 3e6) == (200, True)
    assert peak < size


async def test_the_request_that_outgrows_the_memory_is_the_one_that_ends(cluster, tiny):
    async with serving([cluster.target(tiny)], request_memory_bytes=2**20) as gateway:
        beside = asyncio.create_task(gateway.post(COMPLETIONS, **LONG))
        status, reply = await gateway.call("POST", CHAT, json=WIDE)
        assert (status, reply["error"]["code"]) == (400, "request_too_large")
        assert (await gateway.events(CHAT, **WIDE))[-1]["error"]["code"] == "request_too_large"
        assert (await beside)["usage"]["completion_tokens"] == 500
        status, reply = await gateway.call("POST", COMPLETIONS, json={"prompt": "x" * 500, "n": 64})
        assert (status, reply["error"]["code"]) == (400, "request_too_large")
        assert await gateway.metric("draftlane_memory_usage_ratio") == 0


async def test_bodies_in_flight_are_bounded_and_a_small_one_still_gets_in(cluster, tiny):
    size = 4 * 2**20
    body = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode().ljust(size)
    async with serving([cluster.target(tiny)], max_body_bytes=size) as gateway:
        held = asyncio.Semaphore(0)
        finish = asyncio.Event()

        async def send_all_but_the_end():
            async with raw_client(gateway, head(COMPLETIONS, size, "Connection: close") + body[:-1]) as (
                reader,
                writer,
            ):
                await writer.drain()
                held.release()
                await finish.wait()
                writer.write(body[-1:])
                return await read_to_end(reader)

        senders = []
        for _ in range(12):
            senders.append(asyncio.create_task(send_all_but_the_end()))
            await held.acquire()
        await eventually(lambda: gateway.admission.bodies.used_bytes == 12 * (size - 1))
        async with raw_client(gateway, head(COMPLETIONS, size)) as (reader, _):
            assert b" 429 " in await asyncio.wait_for(reader.readline(), 5)
        await gateway.post(COMPLETIONS, prompt="Hi")
        finish.set()
        assert all(b" 200 " in reply[:20] for reply in await asyncio.gather(*senders))
        assert (await gateway.call("POST", COMPLETIONS, data=body[: 2**19]))[0] == 200


@pytest.mark.slow
async def test_a_reader_that_lags_pauses_only_its_own_lanes_and_then_gets_the_same_reply(cluster, tiny):
    target = cluster.target(tiny)
    fields = WIDE | {"return_token_ids": True, "max_tokens": 480, "top_logprobs": 5}
    async with serving([target], [cluster.drafter(tiny)]) as gateway:
        async with gateway.http.post(CHAT, json=fields | {"stream": True}, read_bufsize=2**14) as response:
            await until_paused(gateway, 16)
            made = await gateway.metric("vllm:generation_tokens_total")
            assert (await gateway.post(COMPLETIONS, **LONG))["usage"]["completion_tokens"] == 500
            assert await gateway.metric("vllm:generation_tokens_total") == made + 500 < 16 * 480
            assert await gateway.metric("vllm:num_requests_waiting") == 0
            lines = (await response.read()).splitlines()
        choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith(b"data: {")]
        whole = await gateway.post(CHAT, **fields | {"logprobs": False, "top_logprobs": 0})
    streamed = [[each["token_ids"][0] for each in choices if each["index"] == index] for index in range(16)]
    assert streamed == [choice["token_ids"] for choice in whole["choices"]]


async def test_paused_lanes_give_up_their_pages_to_a_request_that_needs_them(cluster, tiny):
    target = cluster.target(tiny, cache_bytes=128 * 8192)
    async with serving([target]) as gateway, raw_client(gateway, raw_request(CHAT, **WIDE, stream=True)):
        await eventually(lambda: any(job.paused for job in gateway.admission._jobs))
        prompts = [str(number) * 480 for number in range(4)]
        assert (await gateway.post(COMPLETIONS, prompt=prompts, ignore_eos=True))["usage"]["completion_tokens"] == 64


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_never_reads_is_cut_off_and_leaves_nothing_behind(cluster, tiny, stream):
    target = cluster.target(tiny)
    request = raw_request(CHAT, **WIDE, stream=stream, max_tokens=None if stream else 80)
    async with serving([target], client_timeout_seconds=0.5) as gateway, raw_client(gateway, request) as (reader, _):
        await eventually(lambda: target.requests)
        await eventually(lambda: target.is_empty and not gateway.admission.requests.accounts)
        assert not (await read_to_end(reader)).endswith(b"0\r\n\r\n")
        assert await gateway.metric("draftlane_memory_usage_ratio") == 0


async def test_a_short_prompt_is_not_tokenised_behind_long_ones(cluster, tmp_path, monkeypatch):
    started = threading.Event()
    resume = threading.Event()
    encode = Tokenizer.encode_batch_fast

    def stuck_if_long(tokenizer, texts, **options):
        if len(texts[0]) > 1000:
            started.set()
            resume.wait(20)
        return encode(tokenizer, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch_fast", stuck_if_long)
    async with serving([cluster.target(save_model(tmp_path, max_position_embeddings=8192))]) as gateway:
        long = asyncio.gather(*(gateway.call("POST", COMPLETIONS, json={"prompt": "x" * 30_000}) for _ in range(40)))
        try:
            await eventually(started.is_set)
            await asyncio.sleep(0.5)  # for the other long ones to queue up
            await asyncio.wait_for(gateway.post(COMPLETIONS, prompt="Hello"), 10)
        finally:
            resume.set()
        assert {reply["error"]["code"] for _, reply in await long} == {"context_length_exceeded"}


async def test_long_stop_strings_add_little_work_to_a_round(cluster, tiny):
    async def calls_made(stop):
        calls = []
        sys.setprofile(lambda frame, event, argument: event.endswith("call") and calls.append(None))
        try:
            await coordinator.generate(Request("Hi", max_tokens=100, ignore_eos=True, stop=stop))
        finally:
            sys.setprofile(None)
        return len(calls)

    async with connect(cluster.target(tiny), depth=0) as coordinator:
        assert await calls_made([chr(97 + n) * 256 for n in range(16)]) < 1.2 * await calls_made([])


async def test_a_kept_connection_sends_each_reply_at_once(cluster, tiny):
    """Without TCP_NODELAY, a body waits for the client to acknowledge its headers, which it delays by 40 ms."""
    async with serving([cluster.target(tiny)]) as gateway:
        await gateway.call("GET", "/live")
        port = int(gateway.url.rpartition(":")[2])
        (accepted,) = [each for each in psutil.Process().net_connections() if each.laddr.port == port and each.raddr]
        with socket.fromfd(accepted.fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_a_stream_has_headers_and_comments_before_its_first_token(cluster, tiny, monkeypatch):
    monkeypatch.setattr("draftlane.gateway.streaming.COMMENT_SECONDS", 0.05, raising=False)
    resume = (target := cluster.target(tiny)).stall()
    async with serving([target]) as gateway:
        try:
            async with asyncio.timeout(5), gateway.http.post(COMPLETIONS, json=LONG | {"stream": True}) as response:
                assert [await response.content.readline() for _ in range(4)] == [b": waiting\n", b"\n"] * 2
                resume.set()
                assert (await response.read()).count(b"data: {") == 500
        finally:
            resume.set()


@pytest.mark.parametrize(
    "data",
    [
        b"GET /live HTTP/1.1\r\nX: " + b"x" * 100_000,
        b"GET /live HTTP/1.1\r\n" + b"X: x\r\n" * 200,
        b"GET /live HTTP/1.1\r\n\r\n" * 200,
        b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nX: " + b"x" * 100_000,
    ],
    ids=["a long header", "many headers", "pipelining", "a long trailer"],
)
async def test_a_connection_that_sends_too_much_besides_a_body_is_closed(cluster, tiny, data):
    async with serving([cluster.target(tiny)]) as gateway, raw_client(gateway, data) as (reader, _):
        assert b" 200 " not in await read_to_end(reader)


@pytest.mark.parametrize(
    "data", [b"", b"POST /v1/comp", head(COMPLETIONS, 10) + b"{"], ids=["nothing", "a line", "a body"]
)
async def test_a_request_that_never_arrives_times_out_and_a_slow_reply_does_not(cluster, tiny, data):
    (target := cluster.target(tiny)).slow_down(0.03)
    async with serving([target], client_timeout_seconds=0.2) as gateway, raw_client(gateway, data) as (reader, _):
        await gateway.post(COMPLETIONS, prompt="Hi", ignore_eos=True)
        assert await read_to_end(reader) == b""


async def test_idle_connections_make_way_and_busy_ones_do_not(cluster, tiny):
    resume = (target := cluster.target(tiny)).stall()
    request = raw_request(COMPLETIONS, prompt="Hi", stream=True)
    async with serving([target], max_connections=2) as gateway, raw_client(gateway, request) as (first, _):
        await first.readline()
        async with raw_client(gateway) as (idle, _), raw_client(gateway, request) as (second, _):
            assert await read_to_end(idle) == b""
            await second.readline()
            async with raw_client(gateway, request) as (refused, _):
                assert await read_to_end(refused) == b""
            resume.set()
            assert [b"[DONE]" in await read_to_end(each) for each in (first, second)] == [True, True]


EDGES = [
    0,
    -1,
    1,
    2,
    3,
    20,
    256,
    2**31,
    2**63,
    -(2**64),
    10**400,
    1e-320,
    0.5,
    2.0,
    1e308,
    -1e308,
    "",
    "</s>",
    "\0",
    "1",
]
SCALARS = st.none() | st.booleans() | st.sampled_from(EDGES) | st.text(max_size=5)
KEYS = st.sampled_from(
    ["role", "content", "name", "type", "text", "include_usage", "1", "256", "9999999999", "", "{x}"]
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))
MESSAGES = st.lists(
    st.builds(
        lambda role, more: {"role": role, "content": "x"} | more,
        st.sampled_from(["user", "assistant"]),
        st.dictionaries(KEYS, VALUES, max_size=1),
    ),
    max_size=3,
)
NAMES = """model n best_of max_tokens max_completion_tokens stop stream stream_options seed temperature top_p top_k
min_p presence_penalty frequency_penalty repetition_penalty logit_bias min_tokens ignore_eos return_token_ids draft
cache_salt user safety_identifier prompt_cache_key logprobs top_logprobs echo prompt messages tools metadata"""
CHANGES = st.dictionaries(st.sampled_from(NAMES.split()), st.sampled_from(EDGES) | VALUES, max_size=2)
BODIES = VALUES | st.builds(lambda messages: {"messages": messages}, MESSAGES)


@pytest.mark.slow
async def test_any_json_body_gets_a_200_or_a_4xx(cluster, tiny):
    loop = asyncio.get_running_loop()
    statuses = set()

    async def send(path, body):
        async with gateway.http.post(path, data=json.dumps(body)) as response:
            statuses.add(response.status)
            text = await response.text()
        assert 400 <= response.status < 500 or (response.status == 200 and '{"error"' not in text), (body, text)

    @settings(max_examples=400, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from([(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"})]), CHANGES, BODIES)
    def check(valid, changes, anything):
        for body in (valid[1] | changes, anything):
            asyncio.run_coroutine_threadsafe(send(valid[0], body), loop).result()

    async with serving([cluster.target(tiny, max_context=20)], [cluster.drafter(tiny)]) as gateway:
        await asyncio.to_thread(check)
        for name in NAMES.split():
            for value in EDGES:
                await send(COMPLETIONS, {"prompt": "Hi", "max_tokens": 3, name: value})
    assert statuses == {200, 400, 404}
