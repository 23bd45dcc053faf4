"""Folders as they are published. Where one could be read in two ways, we read it as transformers does."""

import json
import shutil

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers

from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.tokenizer import read_vocabulary
from tests.support.models import (
    EOS,
    byte_tokenizer,
    edit_config,
    edit_weights,
    largest_error,
    load,
    save_model,
    some_tokens,
)
from tests.support.vocabularies import as_transformers

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def tokenizer_of(folder):
    return Tokenizer.from_buffer(read_vocabulary(folder).tokenizer_json)


def edit_tokenizer_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"attn_factor": 0.87, "finetuned": True},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    ],
    ids=["yarn", "attn_factor", "mscale", "linear"],
)
def test_rope_scaling_added_to_a_config_lengthens_the_context(tmp_path, rope):
    edit_config(save_model(tmp_path, "qwen2", max_position_embeddings=64), rope_parameters=rope)
    assert largest_error(tmp_path, some_tokens(256), max_context=256) < 1e-3
    assert load(tmp_path).runner.max_context == (64 if rope["rope_type"] == "linear" else 256)
    with pytest.raises(ModelError, match="context is 256"):
        load(tmp_path, max_context=257)


def test_one_weights_file_comes_before_a_stale_index_and_a_named_one_before_both(tiny, tmp_path, unrelated):
    save_model(tmp_path, seed=2, shard="60KB")
    shutil.copy(tiny / "model.safetensors", tmp_path)
    assert largest_error(tmp_path, some_tokens(9)) < 1e-3
    assert load(tmp_path).numerics_id == load(tiny).numerics_id
    shutil.copy(unrelated / "model.safetensors", tmp_path / "tuned.safetensors")
    edit_config(tmp_path, transformers_weights="tuned.safetensors")
    assert largest_error(tmp_path, some_tokens(9)) < 1e-3
    assert load(tmp_path).numerics_id == load(unrelated).numerics_id
    edit_config(tmp_path, transformers_weights=f"../{unrelated.name}/model.safetensors")
    with pytest.raises(ModelError, match="outside its folder"):
        load(tmp_path)


def test_of_two_tied_tensors_either_may_be_stored(tmp_path):
    save_model(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}))
    assert largest_error(tmp_path, some_tokens(9)) < 1e-3


def test_end_of_text_ids_come_from_the_generation_config_before_the_models(folder):
    edit_config(folder, eos_token_id=5)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    assert read_vocabulary(folder).eos_token_ids == (3, 4, EOS)
    (folder / "generation_config.json").unlink()
    assert read_vocabulary(folder).eos_token_ids == (5, EOS)


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(folder):
    edit_tokenizer_config(folder, tokenizer_class="LlamaTokenizerFast")
    assert tokenizer_of(folder).encode("a b\nc", add_special_tokens=False).ids == list(b"a b\nc")


@pytest.mark.parametrize(("added", "pieces"), [("[INST]", ["'The", "'", "1", "2"]), ("<|x|>", ["'T", "he", "'", "12"])])
def test_mistrals_own_tokenizer_splits_as_in_training_and_another_in_that_family_is_left_alone(folder, added, pieces):
    content = json.loads(byte_tokenizer().to_str())
    content["model"]["vocab"] |= {f"unused{index}": index for index in range(256, 100_001)}
    tokenizer = Tokenizer.from_str(json.dumps(content | {"added_tokens": []}))
    split = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+|\p{N}{1,3}|[^\s\p{L}\p{N}]+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.add_special_tokens([added])
    as_transformers(tokenizer).save_pretrained(folder)
    edit_config(folder, model_type="mistral", transformers_version="4.50.0")
    assert [piece for piece, _ in tokenizer_of(folder).pre_tokenizer.pre_tokenize_str("'The'12")] == pieces


def test_the_numerics_id_follows_all_that_turns_text_into_tokens(folder):
    ids = [load(folder).numerics_id]
    (folder / "chat_template.jinja").write_text("{{ bos_token }}")
    ids.append(load(folder).numerics_id)
    edit_tokenizer_config(folder, bos_token="<s>")
    ids.append(load(folder).numerics_id)
    content = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(content | {"normalizer": {"type": "Lowercase"}}))
    ids.append(load(folder).numerics_id)
    assert len(set(ids)) == 4


def test_the_numerics_id_stays_what_it_was(tiny):
    """Streams fail over only between equal ids. If this must change, the changelog has to say so."""
    assert load(tiny).numerics_id == "cpu-016b29780cb2e582f3d1"
    assert load(tiny, cpu_arithmetic="fp32").numerics_id == "cpu-02c31955e056104cd13a"
