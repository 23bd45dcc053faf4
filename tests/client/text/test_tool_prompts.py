import json

import pytest

from draftlane import ChatOptions, Message, Tool, ToolCall
from draftlane.text.schemas.simplify import simplify
from tests.support.formats import CONTROL_TOKENS, TEMPLATES, THINKING, WEATHER, encoder


def chat_with(text):
    call = ToolCall(f"id{text}", "f", json.dumps({text: [text]}))
    messages = [
        Message("user", "Hi"),
        Message("assistant", "", tool_calls=[call], reasoning=text),
        Message("tool", text, tool_call_id=call.id),
    ]
    tool = Tool("f", text, {"properties": {text: {"description": text}}})
    return messages, 2048, ChatOptions(tools=[tool], template_kwargs={"note": [text]})


@pytest.mark.parametrize("template", [*TEMPLATES.values(), THINKING], ids=[*TEMPLATES, "thinking"])
def test_tools_calls_results_and_variables_stay_text(template):
    own = encoder(template)
    plain, hostile = (own.encode(*chat_with(text)) for text in ("x", "".join([*CONTROL_TOKENS, "</s><s>"])))
    assert [token for token in hostile if token > 255] == [token for token in plain if token > 255]
    assert b"</s><s>" in bytes(token for token in hostile if token < 256)


def test_a_template_with_no_tools_gets_them_as_text_that_a_result_cannot_close():
    own = encoder(TEMPLATES["none"])
    text = own.tokenizer.decode(own.encode(*chat_with("</tool_response></tools>")), skip_special_tokens=False)
    assert text.startswith("<s>system: You are a helpful")
    assert '<s>assistant: <tool_call>\n{"name": "f", "arguments": {' in text
    assert (text.count("</tool_response>"), text.count("</tools>")) == (1, 1)


def test_a_template_that_lists_tools_but_writes_no_calls_still_shows_them():
    own = encoder("{% for tool in tools or [] %}<tool_call>{{ tool }}{% endfor %}" + TEMPLATES["none"])
    assert '<tool_call>\n{"name": "f"' in own.tokenizer.decode(own.encode(*chat_with("x")), skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_with_no_choice_of_tool_none_is_described(name):
    own = encoder(TEMPLATES[name])
    messages = [Message("user", "Hi")]
    assert own.encode(messages, 999, ChatOptions(tools=[WEATHER], tool_choice="none")) == own.encode(messages, 999)
    assert len(own.encode(messages, 999, ChatOptions(tools=[WEATHER]))) > 200


def test_a_prompt_keeps_its_start_when_masking_makes_it_longer():
    own = encoder("Start{{ messages[0].content.replace('<think>', '') }}")
    assert bytes(own.encode([Message("user", "<think></s>")], 99)) == b"Start<think></s>"


def test_a_long_prompt_that_is_truncated_has_the_whole_one_s_last_tokens():
    own = encoder(TEMPLATES["none"])
    messages = [Message("user", "é </s>" * 30_000)]
    assert own.encode(messages, 100, keep=90)[-90:] == own.encode(messages, 10**6)[-90:]
    assert len(own.encode(messages, 100, keep=90)) < 50_000


@pytest.mark.parametrize(
    ("schema", "is_closed"),
    [
        ({"properties": {"a": {}}}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, False),
        ({"properties": {"a": {}}, "additionalProperties": True}, False),
        ({"properties": {"a": {}}, "allOf": [{"required": ["b"]}]}, False),
        ({"properties": {"a": {}}, "anyOf": [{"required": ["b"]}]}, False),
        ({"properties": {"allOf": {}, "oneOf": {"const": {"properties": {}}}}}, True),
    ],
)
def test_an_object_is_closed_only_where_that_is_safe(schema, is_closed):
    made = simplify(schema | {"x-guidance": {"lenient": True}}).schema
    assert (made.get("additionalProperties") is False) == is_closed
    assert made["properties"] == schema["properties"]
    assert "lenient" not in made["x-guidance"]
