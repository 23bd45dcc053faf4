"""Seeded conversations through each template: transformers' ids where it shows them whole, and no text lost."""

import json
import random
from itertools import count

import pytest
from transformers import PreTrainedTokenizerFast

from draftlane import ChatOptions, InvalidRequestError, Message, Tool, ToolCall
from tests.support.formats import CITY, CONTROL_TOKENS, encoder, tokenizer
from tests.support.templates import ALL, LIKE


def conversation(generator):
    """Each text is a word of its own. Returns the messages, the tools, and the words that the prompt must have."""
    numbers = count()
    words = []
    messages = []

    def word():
        words.append(f"word{next(numbers)}s")
        return words[-1]

    def add(role, **fields):
        messages.append(Message(role, fields.pop("content", None) or "", **fields))

    def thought():
        return f"thought{next(numbers)}" * (generator.random() < 0.4)

    tools = [Tool("weather", word(), CITY)] if generator.random() < 0.7 else []
    for _ in range(generator.choice([0, 1, 1, 2, 3])):
        add("system", content=word())
    for turns_left in reversed(range(generator.randrange(1, 4))):
        add("user", content=word())
        for _ in range(generator.choice([0, 0, 1, 2])):
            ids = [f"{next(numbers):09}" for _ in range(generator.choice([1, 1, 2]))]
            calls = [ToolCall(each, "weather", json.dumps({"city": word()})) for each in ids]
            add("assistant", content=generator.random() < 0.3 and word(), tool_calls=calls, reasoning=thought())
            for each in ids:
                add("tool", content=word(), tool_call_id=each)
        if turns_left:
            add("assistant", content=word(), reasoning=thought())
        if generator.random() < 0.15:
            add("system", content=word())
    return messages, tools, words


def as_for_transformers(message, *, thinking_as_part):
    fields = {"role": message.role, "content": message.content}
    if message.reasoning:
        fields |= dict.fromkeys(["reasoning", "reasoning_content", "thinking"], message.reasoning)
        if thinking_as_part:
            parts = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}]
            fields["content"] = parts
    if message.tool_calls:
        functions = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in message.tool_calls]
        pairs = zip(message.tool_calls, functions, strict=True)
        fields["tool_calls"] = [{"id": call.id, "type": "function", "function": each} for call, each in pairs]
    return fields | ({"tool_call_id": message.tool_call_id} if message.tool_call_id else {})


@pytest.mark.parametrize("name", ALL)
def test_the_ids_are_transformers_own_wherever_it_shows_everything_and_no_text_is_ever_lost(name):
    own = encoder(ALL[name])
    outcomes = []
    reference = PreTrainedTokenizerFast(tokenizer_object=tokenizer(), eos_token="</s>", chat_template=ALL[name])
    for seed in range(150):
        messages, tools, words = conversation(random.Random(seed))
        chat = [as_for_transformers(each, thinking_as_part="[THINK]" in ALL[name]) for each in messages]
        options = {"tools": [tool.as_dict() for tool in tools] or None, "add_generation_prompt": True}
        try:
            theirs = reference.apply_chat_template(chat, return_dict=False, **options)
        except Exception:
            theirs = []
        is_whole = all(word in reference.decode(theirs) for word in words)
        try:
            ours = own.encode(messages, 10**6, ChatOptions(tools=tools))
        except InvalidRequestError:
            assert not is_whole
            outcomes.append("refused")
            continue
        assert [word for word in words if word not in reference.decode(ours)] == []
        assert not is_whole or reference.decode(ours) == reference.decode(theirs)
        assert not is_whole or ours == theirs
        outcomes.append("equal" if is_whole else "mended")
    print(name, {outcome: outcomes.count(outcome) for outcome in ("equal", "mended", "refused")})
    assert "equal" in outcomes
    assert name not in LIKE or "refused" not in outcomes


def test_a_message_that_no_arrangement_would_show_is_refused_by_its_place():
    own = encoder("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(InvalidRequestError, match="leave out message 1, whose role is assistant"):
        own.encode([Message("user", "a"), Message("assistant", "b"), Message("user", "c")], 99)


@pytest.mark.parametrize("name", ALL)
def test_every_text_stays_text_however_it_gets_into_the_prompt(name):
    def controls(text):
        calls = [ToolCall("1", "f", json.dumps({"a": text})), ToolCall("2", "f", text)]
        chat = [Message("system", text), Message("system", text), Message("user", text)]
        chat += [Message("assistant", text, tool_calls=calls), *(Message("tool", text, tool_call_id=n) for n in "12")]
        return [
            token
            for token in encoder(ALL[name]).encode(chat, 10**6, ChatOptions(tools=[Tool("f", text)]))
            if token > 255
        ]

    assert controls("x" + "".join([*CONTROL_TOKENS, "</s><s>"]) + "x") == controls("x")


@pytest.mark.parametrize("name", ALL)
def test_an_earlier_call_whose_arguments_were_cut_off_goes_through_as_text(name):
    chat = [Message("user", "Hi"), Message("assistant", "", tool_calls=[ToolCall("1", "f", '{"filePath":')])]
    chat.append(Message("tool", "Bad JSON", tool_call_id="1"))
    own = encoder(ALL[name])
    text = own.tokenizer.decode(own.encode(chat, 10**6, ChatOptions(tools=[Tool("f")])))
    assert '{"filePath":' in text or (name == "mistral-7b" and json.dumps('{"filePath":') in text)


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr("draftlane.text.jinja_template.MAX_SECONDS", 0.05)
    own = encoder(
        "{% for a in messages %}{% for b in messages %}{{ b.content if a == b }}{{ b.x }}{% endfor %}{% endfor %}"
    )
    with pytest.raises(InvalidRequestError, match="takes over"):
        own.encode([Message("user", "a")] * 4096, 10**6)
