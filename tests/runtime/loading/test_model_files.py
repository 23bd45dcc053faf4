"""Where a model's template is found, and what is said of a file that is wrong."""

import json

import pytest

from draftlane import ChatOptions, Message, Request, Tool
from draftlane_runtime.errors import ModelError
from tests.support.cluster import connect
from tests.support.formats import TEMPLATES
from tests.support.models import TEMPLATE, edit_config, load, save_model


@pytest.mark.parametrize("window", [0, -5])
def test_a_window_of_no_tokens_is_refused_by_file_and_key(tmp_path, window):
    edit_config(save_model(tmp_path, "mistral"), sliding_window=window)
    with pytest.raises(ModelError, match=rf"sliding_window in config\.json .* not {window}"):
        load(tmp_path)


@pytest.mark.parametrize("key", ["num_attention_heads", "num_key_value_heads", "max_position_embeddings"])
def test_any_other_size_of_0_is_refused_by_file_and_key(tmp_path, key):
    edit_config(save_model(tmp_path), **{key: 0})
    with pytest.raises(ModelError, match=rf"{key} in config\.json"):
        load(tmp_path)


@pytest.mark.parametrize("listed", [259, [256, 10**6], -7, "</s>"])
def test_an_end_of_text_id_outside_the_vocabulary_is_refused_by_file_and_key(tmp_path, listed):
    (save_model(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": listed}))
    with pytest.raises(ModelError, match=r"eos_token_id in generation_config\.json"):
        load(tmp_path)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json"])
def test_a_file_that_is_cut_off_is_named(tmp_path, file):
    path = save_model(tmp_path) / file
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ModelError, match=f"its {file} is not valid JSON"):
        load(tmp_path)


def test_a_template_that_is_only_in_chat_template_json_is_read(tmp_path):
    (save_model(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}), "utf-8-sig")
    assert load(tmp_path).vocabulary.chat_template == TEMPLATE


async def test_a_chat_with_tools_gets_the_template_named_tool_use(cluster, tiny, tmp_path):
    (named := save_model(tmp_path) / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text("With tools: " + TEMPLATES["hermes"])
    target = cluster.target(tmp_path)
    async with connect(target) as coordinator:
        for tools, start in (([], b"<s>"), ([Tool("f")], b"With tools: {")):
            await coordinator.generate(Request([Message("user", "Hi")], max_tokens=1, chat=ChatOptions(tools=tools)))
            prompt = target.requests[-1].windows[0].lane.tokens
            assert prompt[0] == 257 if start == b"<s>" else bytes(prompt[: len(start)]) == start
    assert target.model.numerics_id != load(tiny).numerics_id
