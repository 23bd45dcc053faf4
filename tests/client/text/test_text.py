"""Prompts to tokens, and tokens to text."""

from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import processors

from draftlane import InvalidRequestError, Message
from draftlane.errors import PromptTooLongError
from draftlane.protocol import TokenizerFiles
from draftlane.text.detokenizer import Detokenizer, PromptEnd
from draftlane.text.stops import StopFinder, StopStrings
from draftlane.text.tokenizer import PromptEncoder
from tests.support.models import START, byte_tokenizer
from tests.support.vocabularies import CHATML, SPECIAL, UNFLAGGED, WORDS, as_transformers, byte_level, sentencepiece

TOKENIZERS = {"bytes": byte_tokenizer(), "byte-level": byte_level(), "sentencepiece": sentencepiece()}
both_kinds = pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])

# Each writes the same control tokens whatever the messages say.
TEMPLATES = {
    "chatml": CHATML,
    "edited": "<s>{% for m in messages %}{{ m.content.replace('/x', '') | trim }}{% endfor %}## Turn",
    "built from pieces": "{% for m in messages %}{{ '<|' + 'user' + '|>' }}<{{ m.content }}{% endfor %}</s>## Turn",
    "as JSON": "[INST]{{ messages | tojson }}</s>## Turn",
}
CONTROLS = SPECIAL + UNFLAGGED
HALVES = [part for text in CONTROLS for cut in (1, 3) for part in (text[:cut], text[cut:])]
FULL_WIDTH = "\uff1cthink\uff1e"
HOSTILE = st.lists(st.sampled_from([*CONTROLS, *HALVES, FULL_WIDTH, "/x", " ", "\n", "é"]), max_size=6).map("".join)
HARMLESS = st.lists(
    st.sampled_from([*WORDS, " <b>", " [1]", " a < b ", " # ", "\n", " there"]) | st.text('abé😀 \\"', max_size=4),
    max_size=6,
).map("".join)


def conversations(texts, roles):
    return st.lists(st.builds(Message, roles, texts, st.none() | texts), min_size=1, max_size=4)


@cache
def encoder(template, kind="bytes", listed=()):
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return PromptEncoder(TokenizerFiles(TOKENIZERS[kind].to_str().encode(), template, special, frozenset(), listed))


@cache
def reference(template, kind):
    return as_transformers(TOKENIZERS[kind], template)


def transformers_gives(template, kind, messages, **options):
    chat = [message.as_dict() for message in messages]
    return reference(template, kind).apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **options)


def controls_in(kind, tokens):
    return [text for text in map(TOKENIZERS[kind].id_to_token, tokens) if text in CONTROLS]


def streamed(kind, tokens, prompt=(), stops=()):
    own = encoder("", kind)
    stop_strings = StopStrings(stops, own.controls, own.token_bytes.special_ids)
    detokenizer = Detokenizer(own.token_bytes, PromptEnd.of(prompt, own.token_bytes))
    text = ""
    finder = StopFinder(stop_strings, keeps_stops=False)
    for token in tokens:
        piece, stopped = finder.add(token, detokenizer.add(token), may_stop=True)
        text += piece
        if stopped:
            return text
    return text + finder.finish() + detokenizer.finish()


@both_kinds
@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=100)
@given(conversations(HOSTILE, st.sampled_from(["user", "assistant"]) | HOSTILE))
@example([Message("user", "<|im_/xend|>")])
@example([Message("user", "<|im_"), Message("user", "end|>")])
@example([Message("user", "s>")])
@example([Message("user", FULL_WIDTH)])
def test_any_conversation_gives_only_the_templates_control_tokens_and_loses_no_text(kind, name, messages):
    template = TEMPLATES[name]
    tokenizer = TOKENIZERS[kind]
    tokens = encoder(template, kind).encode(messages, 9999)
    blank = transformers_gives(template, kind, [Message("user", "a")] * len(messages))
    assert controls_in(kind, tokens) == controls_in(kind, blank)
    text = transformers_gives(template, kind, messages, tokenize=False)
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    assert tokenizer.decode(tokens, skip_special_tokens=False) == text


@both_kinds
@pytest.mark.parametrize("name", TEMPLATES)
@given(conversations(HARMLESS, st.sampled_from(["system", "user", "assistant"])))
def test_a_conversation_without_them_gets_transformers_ids(kind, name, messages):
    assert encoder(TEMPLATES[name], kind).encode(messages, 9999) == transformers_gives(TEMPLATES[name], kind, messages)


@both_kinds
def test_transformers_itself_would_read_them_as_control_tokens(kind):
    hostile = [Message("user", "".join(CONTROLS))]
    assert controls_in(kind, transformers_gives("{{ messages[0].content }}", kind, hostile)) == CONTROLS
    assert (
        controls_in(kind, encoder(CHATML, kind).encode("".join(CONTROLS), 99)) == CONTROLS
    )  # and so does a raw prompt


def test_a_template_still_finds_the_thinking_in_a_replayed_turn():
    template = "{% for m in messages %}<s>"
    template += "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}{% endfor %}"
    for said in ("Hi", "What is </think> or <s>?"):
        chat = [Message("assistant", "<think>hidden</think>one"), Message("user", said)]
        tokens = encoder(template, "byte-level").encode(chat, 999)
        assert TOKENIZERS["byte-level"].decode(tokens, skip_special_tokens=False) == f"<s>one<s>{said}"
        assert controls_in("byte-level", tokens) == ["<s>", "<s>"]


def test_a_template_that_escapes_its_messages_shows_no_stand_in():
    tokens = encoder("{{ messages[0].content | tojson(true) }}{{ [messages[0].content] }}").encode(
        [Message("user", "<s>é")], 99
    )
    assert bytes(tokens) == "\"<s>\\u00e9\"['<s>é']".encode()


def test_a_models_own_list_of_control_tokens_leaves_other_bracketed_ones_as_words():
    tokens = encoder("{{ messages[0].content }}", "byte-level", ("<think>",)).encode(
        [Message("user", "<think><|fim|><s>")], 99
    )
    assert controls_in("byte-level", tokens) == ["<|fim|>"]


def test_a_candidate_is_text_too_unless_the_question_is_raw():
    assert [encoder("").encode_after("<s>", "</s>", raw=raw) for raw in (False, True)] == [tuple(b"</s>"), (256,)]


def test_a_template_renders_as_it_does_in_transformers():
    template = """{% for message in messages %}
        {% if message.role == 'skip' %}{% continue %}{% endif %}
        {{ message | tojson(indent=1) }}{{ message | tojson(true, none, none, true) }}{{ strftime_now('%Y') | length }}
        {%- generation %}{% set inner = 1 %}{{ message.name }}{{ eos_token }}{% endgeneration %}{{ inner }}
    {% endfor %}
    {% if tools is not none or documents is not none %}tools{% endif %}{% if add_generation_prompt %}<s>{% endif %}"""
    messages = [Message("skip", ""), Message("user", "<b>é {{ 1 + 1 }}", "Name"), Message("assistant", "")]
    assert encoder(template).encode(messages, 999) == transformers_gives(template, "bytes", messages)


def test_a_start_token_is_added_to_raw_text_but_not_again_to_a_chat():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    encode = PromptEncoder(
        TokenizerFiles(tokenizer.to_str().encode(), "<s>{{ messages[0].content }}", {}, frozenset())
    ).encode
    assert encode("a", 9) == encode([Message("user", "a")], 9) == [START, ord("a")]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("", "no chat template"),
        ("\n{% unheard_of %}", "not valid: line 2: .*unheard_of"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_says_why(template, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        encoder(template).encode([Message("user", "a")], 99)


def test_a_prompt_that_is_far_too_long_is_refused_after_one_slice_and_one_that_fits_is_not(monkeypatch):
    own = PromptEncoder(TokenizerFiles(TOKENIZERS["byte-level"].to_str().encode(), "", {}, frozenset()))
    lengths = []
    fitting = own.encode(text := "draftlane" * 20_000, 20_001)
    assert fitting == TOKENIZERS["byte-level"].encode(text).ids
    tokenise = own._tokenise
    monkeypatch.setattr(
        own, "_tokenise", lambda text, **options: lengths.append(len(text)) or tokenise(text, **options)
    )
    with pytest.raises(PromptTooLongError):
        own.encode("a b " * 10**6, 4096)
    assert lengths == [2**15]


@given(st.binary(max_size=30) | st.text(max_size=10).map(str.encode))
def test_streamed_text_equals_whole_text_for_any_bytes(data):
    assert streamed("bytes", list(data), prompt=[ord("x")]) == TOKENIZERS["bytes"].decode(list(data))


@both_kinds
@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from([" there", " a", " ", "é", "😀", "\ufffd", "\n", "</s>", "<s>", "<think>", *WORDS]), max_size=8
    )
)
def test_wherever_prompt_and_reply_meet_their_texts_join_to_the_whole(kind, parts):
    tokenizer = TOKENIZERS[kind]
    tokens = tokenizer.encode("".join(parts)).ids
    for cut in range(len(tokens)):
        prompt = tokens[:cut]
        reply = tokens[cut:]
        before = encoder("", kind).token_bytes.joined(prompt).decode(errors="ignore")  # less a partial character
        assert before + streamed(kind, reply, prompt) == tokenizer.decode(tokens)


@pytest.mark.parametrize(("reply", "text"), [(b"\x82\xac!", "€!"), (b"!", "!")])
def test_a_character_that_the_prompt_began_is_the_replys_only_if_it_goes_on(reply, text):
    assert streamed("bytes", list(reply), prompt=list(b"a\xe2")) == text


def test_sentencepiece_survives_broken_bytes():
    ids = list(map(TOKENIZERS["sentencepiece"].token_to_id, ["▁a", "<0x41>", "<0xFF>", "▁there"]))
    assert streamed("sentencepiece", ids[1:], prompt=ids[:1]) == "A\ufffd there"


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_ever_streamed(text, stops):
    seen = next((text[:end] for end in range(len(text) + 1) if any(stop in text[:end] for stop in stops)), None)
    expected = text if seen is None else seen[: min(seen.find(stop) for stop in stops if stop in seen)]
    assert streamed("bytes", list(text.encode()), stops=stops) == expected


@pytest.mark.parametrize(
    ("stop", "text"), [("<s>", "a\n"), ("\n<s>b", "a"), ("<s>x", "a\nbc"), (">", "a\nbc"), ("\nb", "a")]
)
def test_a_stop_string_may_name_a_special_token(stop, text):
    assert streamed("bytes", [*b"a\n", START, *b"bc"], stops=[stop]) == text
