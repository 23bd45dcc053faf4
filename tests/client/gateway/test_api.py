"""The OpenAI API, through the official client where it can say the same thing."""

import asyncio
import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, models

from draftlane import Message, Request, Sampling
from draftlane.text.token_bytes import TokenBytes
from tests.support.cluster import connect
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, serving
from tests.support.models import EOS, START, save_scripted_model, spelling


@pytest.fixture
async def gateway(cluster, tiny):
    async with serving([cluster.target(tiny)], [cluster.drafter(tiny)]) as client:
        yield client


@pytest.fixture
async def scripted(cluster, tmp_path):
    folder = save_scripted_model(tmp_path, spelling(START, *"hé,\u2028you".encode(), EOS))
    async with serving([cluster.target(folder)], [cluster.drafter(folder)]) as client:
        yield client


def lasting(reply):
    """Without the id, the time, and the counts of drafts and cached tokens."""
    usage = reply.get("usage") and {**reply["usage"], "drafts": None, "prompt_tokens_details": None}
    return {**reply, "id": None, "created": None, "usage": usage}


async def test_the_official_client_chats_whole_and_streamed(scripted, cluster):
    async with scripted.openai() as client:
        assert [model.id async for model in client.models.list()] == [(await client.models.retrieve("tiny")).id]
        whole = await client.chat.completions.create(model="tiny", messages=HELLO, logprobs=True, top_logprobs=2)
        options = {"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
        async with client.chat.completions.stream(model="tiny", messages=HELLO, **options) as stream:
            streamed = await stream.get_final_completion()
        again = [*HELLO, whole.choices[0].message, *HELLO]
        assert (await client.chat.completions.create(model="tiny", messages=again)).usage.prompt_tokens > 30
        with pytest.raises(openai.NotFoundError, match="serves tiny, not 'gpt-4'"):
            await client.chat.completions.create(model="gpt-4", messages=HELLO)
    for reply in (whole, streamed):
        (choice,) = reply.choices
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            "hé,\u2028you",
            "stop",
        )
        assert b"".join(bytes(each.bytes) for each in choice.logprobs.content) == "hé,\u2028you</s>".encode()
        assert [each.token for each in choice.logprobs.content[:3]] == ["h", r"bytes:\xc3", r"bytes:\xa9"]
        assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (14, 11, 25)
        assert reply.usage.drafts["accepted"] == 11 - reply.usage.drafts["rounds"] > 0
        assert reply.system_fingerprint == cluster.nodes[0].model.numerics_id


async def test_the_official_client_completes_whole_and_streamed(scripted):
    async with scripted.openai() as client:
        options = {"model": "tiny", "prompt": "h", "stop": "yo", "logprobs": 0}
        (choice,) = (await client.completions.create(**options)).choices
        pieces = [chunk.choices[0].text async for chunk in await client.completions.create(**options, stream=True)]
        echoed = await client.completions.create(model="tiny", prompt=[[104], [121]], echo=True, max_tokens=2)
    assert (choice.text, choice.finish_reason) == ("é,\u2028", "stop")
    assert pieces == ["", "é", ",", "", "", "\u2028", "", ""]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 2, 2, 3, 4]
    assert choice.logprobs.top_logprobs[2] == {",": choice.logprobs.token_logprobs[2]}
    assert [each.text for each in echoed.choices] == ["hé", "you"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 3}), (COMPLETIONS, {"prompt": "Hi", "logprobs": 3})],
    ids=["chat", "completions"],
)
async def test_a_reply_is_the_same_drafted_or_not_whole_or_streamed(gateway, path, fields):
    body = {**fields, "seed": 3, "max_tokens": 60, "stop": ["ab", "7"], "return_token_ids": True, "min_tokens": 30}
    whole, plain = [await gateway.post(path, **body, draft=draft) for draft in (True, False)]
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    events, plain_events = [await gateway.events(path, **body, draft=draft) for draft in (True, False)]
    assert whole["usage"]["drafts"]["accepted"] > 0 == plain["usage"]["drafts"]["drafted"]
    assert lasting(whole) == lasting(plain)
    assert list(map(lasting, events)) == list(map(lasting, plain_events))

    (choice,) = whole["choices"]
    parts = [event["choices"][0] for event in events[:-1]]
    assert [event["usage"]["completion_tokens"] for event in events[:-1]] == list(range(1, len(parts) + 1))
    assert (events[-1]["choices"], lasting(events[-1])["usage"]) == ([], lasting(whole)["usage"])
    assert [part["finish_reason"] for part in parts] == [*[None] * (len(parts) - 1), choice["finish_reason"]]
    assert [token for part in parts for token in part["token_ids"]] == choice["token_ids"]
    for name, values in choice["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][name] or ()] == (values or [])
    if path == CHAT:
        assert "".join(part["delta"]["content"] for part in parts) == choice["message"]["content"]
        ChatCompletion.model_validate(whole), list(map(ChatCompletionChunk.model_validate, events))
    else:
        assert "".join(part["text"] for part in parts) == choice["text"]
        Completion.model_validate(whole)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5, "top_k": 5},
        {"top_p": 0.3, "presence_penalty": 2, "logit_bias": {65: 3}},
        {"min_p": 0.4, "frequency_penalty": -1, "repetition_penalty": 1.5},
        {"logit_bias": {EOS: 100}, "min_tokens": 7},
    ],
    ids=str,
)
async def test_settings_mean_what_they_do_in_the_library(gateway, cluster, settings):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    body = {"messages": messages, "seed": -5, "max_tokens": 2, "max_completion_tokens": 30, "return_token_ids": True}
    reply = await gateway.post(CHAT, **body, **settings, n=3)
    prompt = [Message("system", "Be brief"), Message("user", "a\nb")]
    sampling = {"temperature": 1, "seed": -5}
    async with connect(cluster.nodes[0], depth=0) as coordinator:
        requests = [
            Request(prompt, max_tokens=30, sampling=Sampling(**sampling | settings), choice=n) for n in range(3)
        ]
        expected = [list((await coordinator.generate(request)).token_ids) for request in requests]
    assert [choice["token_ids"] for choice in reply["choices"]] == expected
    assert len(set(map(tuple, expected))) == 3
    assert reply["usage"]["completion_tokens"] == sum(map(len, expected))


async def test_every_form_of_prompt_with_n_choices_each(gateway):
    body = {"seed": 1, "n": 2, "ignore_eos": True, "return_token_ids": True}
    singles = [await gateway.post(COMPLETIONS, prompt=prompt, **body) for prompt in ("ab", [99, 100, 101])]
    expected = [choice["token_ids"] for single in singles for choice in single["choices"]]
    for prompts in (["ab", "cde"], [[97, 98], [99, 100, 101]]):
        reply = await gateway.post(COMPLETIONS, prompt=prompts, **body)
        assert [(choice["index"], choice["token_ids"]) for choice in reply["choices"]] == list(enumerate(expected))
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 4 * 16)
    parts = [event["choices"][0] for event in await gateway.events(COMPLETIONS, prompt=["ab", "cde"], **body)]
    assert [[part["token_ids"][0] for part in parts if part["index"] == n] for n in range(4)] == expected


async def test_null_and_neutral_values_change_nothing(gateway):
    def optional(kind):
        return dict.fromkeys(kind.__annotations__.keys() - {"messages", "prompt", "max_tokens", "temperature"})

    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "user": "x", "stop": []}
    for path, fields, kind in (
        (CHAT, {"messages": HELLO}, openai.types.chat.completion_create_params.CompletionCreateParamsStreaming),
        (COMPLETIONS, {"prompt": "Hi"}, openai.types.completion_create_params.CompletionCreateParamsStreaming),
    ):
        body = fields | {"max_tokens": 5, "temperature": 0}
        expected = lasting(await gateway.post(path, **body))
        for more in (optional(kind), neutral, {"temperature": 1, "top_p": 0, "top_k": -1, "draft": None}):
            assert lasting(await gateway.post(path, **body | more)) == expected
        saved_on_windows = json.dumps(body, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
        assert lasting((await gateway.call("POST", path, data=saved_on_windows))[1]) == expected


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].function"),
    (CHAT, {"tools": [{"type": "web_search", "function": {"name": "f"}}]}, "tools[0].type"),
    (CHAT, {"tools": [{"function": {"name": "f"}}] * 2}, "same name"),
    (CHAT, {"tools": [{"function": {"name": 'f"'}}]}, "name must be"),
    (CHAT, {"tools": [{}] * 257}, "at most 256 tools"),
    (CHAT, {"tool_choice": {"function": {"name": "f"}}}, "not among the tools"),
    (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
    (CHAT, {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "not both"),
    (CHAT, {"structured_outputs": {"json": {"$ref": "#/$defs/lost"}}, "stream": True}, "lost"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "may not set messages"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
    (CHAT, {"stop_token_ids": [999]}, "outside the vocabulary"),
    (CHAT, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    (CHAT, {"max_tokens": 4.5}, "max_tokens"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"guided_regex": "a+"}, "guided_regex"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type 'image_url' is not"),
    (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
    (CHAT, {"messages": [{"role": "function", "content": "x"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "needs content"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": None}, "messages: Field required"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": "5"}, "max_tokens"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"n": 129}, "128"),
    (CHAT, {"seed": 2**70}, "seed"),
    (CHAT, {"stop": ["x"] * 17}, "stop strings"),
    (CHAT, {"stop": "x" * 257}, "256"),
    (CHAT, {"stop": [1]}, "stop[0]"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"999": 1}}, "outside the vocabulary"),
    (CHAT, {"stream": True, "presence_penalty": 3}, "presence_penalty"),
    (COMPLETIONS, {"prompt": "x" * 512, "stream": True}, "context of 512"),
    (COMPLETIONS, {"prompt": "x" * 500_000}, "too many for the context"),
    (COMPLETIONS, {"prompt": ["ok", ""]}, "empty"),
    (COMPLETIONS, {"prompt": []}, "empty"),
    (COMPLETIONS, {"prompt": [-1]}, "outside the vocabulary"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt["),
    (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "at most 128"),
    (COMPLETIONS, {"suffix": "x"}, "suffix"),
    (COMPLETIONS, {"best_of": 3}, "best_of"),
    (COMPLETIONS, {"max_tokens": 0}, "unless echo"),
]


async def test_each_bad_request_gets_a_400_that_names_its_cause_and_harms_no_stream(gateway, cluster):
    body = {"prompt": "Hi", "max_tokens": 400, "ignore_eos": True, "seed": 1}
    expected = lasting(await gateway.post(COMPLETIONS, **body))
    cluster.nodes[0].slow_down(0.005)
    beside = asyncio.create_task(gateway.post(COMPLETIONS, **body))
    cases = [(p, json.dumps(({"messages": HELLO} if p == CHAT else {"prompt": "x"}) | f), c) for p, f, c in REFUSED]
    for text in ("", "{", "[" * 10**5, '{"temperature": NaN}', r'{"prompt": "\ud800"}', b'{"prompt": "\xff"}'):
        cases.append((COMPLETIONS, text, "not JSON"))
    for path, text, cause in [*cases, (CHAT, "[]", "JSON object")]:
        status, reply = await gateway.call("POST", path, data=text)
        assert (status, reply["error"]["type"]) == (400, "invalid_request_error"), text[:200]
        assert cause in reply["error"]["message"]
        assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert lasting(await beside) == expected
    for method, path, code in (("GET", "/v1/nothing", 404), ("GET", CHAT, 405)):
        status, reply = await gateway.call(method, path)
        assert (status, reply["error"]["type"]) == (code, "invalid_request_error")


async def test_a_chat_template_cannot_leave_its_sandbox(cluster, tmp_path):
    folder = save_scripted_model(tmp_path, {})
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    async with serving([cluster.target(folder)]) as gateway:
        status, reply = await gateway.call("POST", CHAT, json={"messages": HELLO})
    assert status == 400
    assert "unsafe" in reply["error"]["message"]


def test_sentencepiece_tokens_have_their_bytes():
    tokenizer = Tokenizer(models.BPE({"\u2581é": 0, "<0xE2>": 1}, []))
    assert list(map(TokenBytes(tokenizer).of, range(3))) == [" é".encode(), b"\xe2", b""]
