"""Whatever one API key or tenant can fill, it is the one that is refused or made to wait."""

import asyncio
import json
import sys
import threading
from collections import Counter
from contextlib import AsyncExitStack, contextmanager

import pytest
from tokenizers import Tokenizer

from tests.support.cluster import eventually
from tests.support.formats import TEMPLATES, save_chat_model
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, bearing, serving
from tests.support.models import save_model
from tests.support.raw_http import head, raw_client, read_to_end

KEYS = {"a": "first", "b": "second"}
SHORT = {"prompt": "Hi", "max_tokens": 1}
RESPONSES = "/v1/responses"


def send(gateway, key, body, path=COMPLETIONS):
    return asyncio.create_task(gateway.call("POST", path, json=body, headers=bearing(key)))


def codes(calls):
    return {call.result()[1].get("error", {}).get("code") for call in calls if call.done()}


@pytest.mark.parametrize(("key", "user"), [("b", "batch"), ("a", "person")], ids=["key", "tenant"])
@pytest.mark.parametrize(("count", "choices"), [(60, 1), (7, 8)])
async def test_a_full_queue_refuses_only_whoever_filled_it(cluster, tiny, key, user, count, choices):
    resume = (target := cluster.target(tiny)).stall()
    async with serving([target], keys=KEYS, max_queue=16) as gateway:
        flood = [send(gateway, "a", SHORT | {"n": choices, "user": "batch"}) for _ in range(count)]
        await eventually(lambda: codes(flood) == {"queue_full"})
        await asyncio.sleep(0.2)
        other = send(gateway, key, SHORT | {"user": user})
        await asyncio.sleep(0.2)
        resume.set()
        assert (await other)[0] == 200
        await asyncio.gather(*flood)


async def test_a_full_pool_of_memory_refuses_only_whoever_filled_it(cluster, tiny):
    resume = (target := cluster.target(tiny)).stall()
    async with serving([target], keys=KEYS, request_memory_bytes=2**18) as gateway:
        flood = [send(gateway, "a", SHORT) for _ in range(60)]
        await eventually(lambda: codes(flood) == {"memory_full"})
        other = send(gateway, "b", SHORT)
        await asyncio.sleep(0.2)
        resume.set()
        assert (await other)[0] == 200
        await asyncio.gather(*flood)


async def test_a_key_that_holds_every_connection_gives_one_up(cluster, tiny):
    resume = (target := cluster.target(tiny)).stall()
    body = json.dumps(SHORT | {"stream": True}).encode()
    first, second = (head(COMPLETIONS, len(body), "Connection: close", f"Authorization: Bearer {key}") for key in "ab")
    async with serving([target], keys=KEYS, max_connections=2) as gateway, AsyncExitStack() as stack:
        readers = []
        for headers in (first, first, second):
            readers.append((await stack.enter_async_context(raw_client(gateway, headers + body)))[0])
            await readers[-1].readline()
        resume.set()
        assert [b"[DONE]" in await read_to_end(each) for each in readers] == [True, False, True]


async def test_keys_take_turns_on_the_workers_and_work_ends_when_its_client_leaves(cluster, tmp_path, monkeypatch):
    first_letters = []
    resume = threading.Event()
    encode = Tokenizer.encode_batch_fast

    def noted(tokenizer, texts, **options):
        if len(texts[0]) > 1000:
            first_letters.append(texts[0][0])
            resume.wait(20)
        return encode(tokenizer, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch_fast", noted)
    async with serving([cluster.target(save_model(tmp_path, max_position_embeddings=8192))], keys=KEYS) as gateway:
        calls = [send(gateway, "a", {"prompt": letter * 20_000}) for letter in "aaaaaaaallll"]
        await eventually(lambda: first_letters)
        await asyncio.sleep(0.3)
        other = send(gateway, "b", {"prompt": "b" * 20_000})
        for leaver in calls[8:]:
            leaver.cancel()
        await asyncio.sleep(0.3)
        resume.set()
        await asyncio.gather(other, *calls[:8])
    assert (first_letters.index("b") < 4, "l" in first_letters) == (True, False), first_letters


@contextmanager
def counting_steps():
    """On this thread, and on any that starts later. A step is a call, or 100 characters of a text that one returns."""
    steps = Counter()

    def count(frame, event, result):
        steps["all"] += 1 + (len(result) // 100 if isinstance(result, str) else 0)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        yield steps
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def many_calls(scale):
    call = {"type": "function_call", "name": "f", "arguments": "{}"}
    return RESPONSES, {"input": [call | {"call_id": str(number)} for number in range(128 * scale)]}


def many_references(scale):
    definitions = {"d": {"type": "integer"}, "other": {"const": "x" * 15_000 * scale}}
    properties = {f"p{number}": {"$ref": "#/$defs/d"} for number in range(250 * scale)}
    function = {"name": "f", "parameters": {"type": "object", "$defs": definitions, "properties": properties}}
    return CHAT, {"messages": HELLO, "tools": [{"type": "function", "function": function}], "tool_choice": "required"}


@pytest.mark.parametrize("make", [many_calls, many_references])
async def test_the_work_of_reading_a_request_grows_no_faster_than_the_request(cluster, tmp_path, make):
    template = TEMPLATES["qwen3-xml"].replace("{{ tool | tojson }}", "{{ tool.function.name }}")
    counts = []
    async with serving([cluster.target(save_chat_model(tmp_path, template))]) as gateway:
        with counting_steps() as steps:
            for path, body in map(make, (1, 8)):
                steps.clear()
                length = "max_tokens" if path == CHAT else "max_output_tokens"
                assert (await gateway.call("POST", path, json=body | {length: 16}))[0] in (200, 400)
                counts.append(steps["all"])
    assert counts[1] < 10 * counts[0]


@pytest.mark.parametrize("field", ["schema", "tools"])
async def test_all_that_a_waiting_response_keeps_is_counted(cluster, tiny, field):
    numbers = {"type": "object", "examples": [0.5] * 10**6}
    kept = {
        "schema": {"text": {"format": {"type": "text", "schema": numbers}}},
        "tools": {"tools": [{"type": "function", "name": "f", "parameters": numbers}], "tool_choice": "none"},
    }
    resume = (target := cluster.target(tiny)).stall()
    async with serving([target], max_body_bytes=2**23, request_memory_bytes=2**28) as gateway:
        call = asyncio.create_task(gateway.call("POST", RESPONSES, json={"input": "Hi", **kept[field]}))
        await eventually(lambda: call.done() or gateway.admission.requests.used_bytes)
        assert call.result()[0] == 400 if call.done() else gateway.admission.requests.used_bytes > 32 * 10**6
        resume.set()
        await call
