"""The formats that write arguments in a syntax of their own."""

import json

import jsonschema
import pytest

from draftlane import ChatOptions, Message, Request, Sampling, Tool, ToolCall
from draftlane.text.call_formats.gemma4 import Gemma4
from draftlane.text.call_formats.lfm2 import Lfm2
from draftlane.text.call_formats.qwen3_xml import Qwen3Xml
from draftlane.text.call_parser import CallParser
from tests.support.cluster import connect, together
from tests.support.formats import IDS, TEMPLATES, encoder, save_chat_model

STRING = {"type": "string"}
PLACE = {"type": "object", "properties": {"x": {"type": "boolean"}, "y": {"enum": ["up", "1"]}}, "required": ["y"]}
SCHEMA = {
    "properties": {
        "from": STRING,
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "note": {"anyOf": [STRING, {"type": "null"}]},
        "size": {"enum": [1.5, 20]},
        "at": PLACE,
        "next": {"$ref": "#/$defs/place"},
        "tags": {"type": "array", "items": {"enum": ["a", "true"]}},
    },
    "required": ["zip", "at"],
    "$defs": {"place": PLACE},
}
MEANT = {"from": 'a "b"\n<c>', "zip": "123", "note": None, "size": 1.5, "at": {"x": True, "y": "1"}}
WRITTEN = {
    Qwen3Xml: '<tool_call>\n<function=get-it>\n<parameter=from>\na "b"\n<c>\n</parameter>\n<parameter=zip>\n123\n'
    "</parameter>\n<parameter=note>\nNone\n</parameter>\n<parameter=size>\n1.5\n</parameter>\n"
    '<parameter=at>\n{"x": true, "y": "1"}\n</parameter>\n</function>\n</tool_call>',
    Gemma4: '<|tool_call>call:get-it{at:{x:true,y:<|"|>1<|"|>},from:<|"|>a "b"\n<c><|"|>,note:None,size:1.5,'
    'zip:<|"|>123<|"|>}<tool_call|>',
    Lfm2: """<|tool_call_start|>[get-it(from='a "b"\\n<c>', zip="123", note=None, size=1.5, """
    """at={'x': True, "y": "1"})]<|tool_call_end|>""",
}


@pytest.mark.parametrize("kind", WRITTEN)
def test_a_call_reads_as_the_values_that_it_means(kind):
    for pieces in ([WRITTEN[kind]], WRITTEN[kind]):
        parser = CallParser(kind(), {"get-it": SCHEMA}, only_one=False)
        parts = [*map(parser.feed, pieces), parser.finish(is_cut_off=True)]
        assert [(name, json.loads(text)) for _, calls in parts for name, text in calls] == [("get-it", MEANT)]
        assert not any(text for text, _ in parts)


@pytest.mark.parametrize("name", ["qwen3-xml", "gemma4", "lfm2"])
async def test_every_forced_call_is_valid(cluster, tmp_path, name):
    # A random model would never write the tag that ends a string in XML.
    ending = {"from": {"const": "<a>"}, "note": {"type": "null"}} if "xml" in name else {}
    unusual = {"properties": {"a": {"enum": [1]}}, "minProperties": 1, "additionalProperties": False}
    tools = [Tool("f", "", each) for each in (SCHEMA | {"properties": SCHEMA["properties"] | ending}, unusual)]
    bias = {IDS['<|"|>']: 4, ord('"'): 4, ord("]"): 2}
    requests = [
        Request(
            [Message("user", "Hi")],
            max_tokens=900,
            sampling=Sampling(temperature=1, seed=seed, logit_bias=bias),
            chat=ChatOptions(tools=[tool], tool_choice=tool),
        )
        for tool in tools
        for seed in range(6)
    ]
    async with connect(cluster.target(save_chat_model(tmp_path, TEMPLATES[name])), depth=0) as coordinator:
        replies = await together(coordinator, requests)
    for request, reply in zip(requests, replies, strict=True):
        (call,) = reply.tool_calls
        jsonschema.validate(json.loads(call.arguments), request.chat.tools[0].parameters)
    assert len({frozenset(json.loads(reply.tool_calls[0].arguments)) for reply in replies}) > 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lfm2", '<s>assistant: So.<|tool_call_start|>[f(a=[1], b="c"), f()]<|tool_call_end|></s><s>tool: 3'),
        ("phi4", 'So.<|tool_call|>[{"name": "f", "arguments": {"a": [1], "b": "c"}}, {"name": "f", "arguments": {}}]'),
    ],
)
def test_a_template_that_writes_no_calls_is_given_them_in_its_models_format(name, expected):
    own = encoder(TEMPLATES[name])
    calls = [ToolCall("1", "f", '{"a": [1], "b": "c"}'), ToolCall("2", "f", "{}")]
    chat = [
        Message("user", "Hi"),
        Message("assistant", "So.", tool_calls=calls),
        Message("tool", "3", tool_call_id="1"),
    ]
    tokens = own.encode(chat, 999, ChatOptions(tools=[Tool("f", "Does it.")]))
    assert expected in (text := own.tokenizer.decode(tokens, skip_special_tokens=False))
    assert ("Does it." in text, IDS[own.template.call_format(ChatOptions()).opener] in tokens) == (True, True)
    assert own.encode(chat[:1], 99) == encoder(TEMPLATES["none"]).encode(chat[:1], 99)


async def test_gemmas_thinking_is_its_own_channel(cluster, tmp_path):
    template = TEMPLATES["gemma4"] + "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
    sampling = Sampling(temperature=1, seed=1, logit_bias={IDS["<|channel>"]: 100, IDS["<channel|>"]: 0.5})
    async with connect(cluster.target(save_chat_model(tmp_path, template)), depth=0) as coordinator:
        for thinks in (True, False):
            chat = ChatOptions(
                tools=[tool := Tool("f")],
                tool_choice=tool,
                reasoning_parser="auto",
                template_kwargs={"enable_thinking": thinks},
            )
            reply = await coordinator.generate(
                Request([Message("user", "Hi")], max_tokens=1500, sampling=sampling, chat=chat)
            )
            assert (bool(reply.reasoning), reply.text, len(reply.tool_calls)) == (thinks, "", 1)
            assert not reply.reasoning.startswith("thought")
