"""A model that has taken new weights is the one that would have been loaded from them."""

import shutil

import pytest
import torch

from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.update import update_weights
from tests.support.adapters import save_next_version
from tests.support.families import TEXT_FAMILIES, family_settings
from tests.support.models import (
    byte_characters,
    edit_config,
    edit_weights,
    load,
    logits_in_chunks,
    same_bits,
    save_model,
    save_tokenizer,
    some_tokens,
)
from tests.support.quantized import ONE_OF_EACH, save_quantized

TOKENS = some_tokens(20)
LAST = "model.layers.1.mlp.down_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def logits_of(model):
    return logits_in_chunks(model, TOKENS, [20])


def require_as_if_loaded(first, *later, **options):
    model = load(first, max_rows=32, **options)
    programs = list(model.backend.programs)
    for folder in later:
        before = model.numerics_id, logits_of(model)
        model, _ = update_weights(model, folder)
        fresh = load(folder, max_rows=32, **options)
        assert model.numerics_id == fresh.numerics_id != before[0]
        assert same_bits(logits_of(model), logits_of(fresh))
        assert not same_bits(logits_of(model), before[1])
    assert model.backend.programs == programs


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TEXT_FAMILIES, "gemma3", "gpt2"])
def test_every_family(tmp_path, name):
    first = save_model(tmp_path / "0", **({"family": name} if name == "gpt2" else family_settings(name)))
    require_as_if_loaded(first, save_next_version(tmp_path / "1", first))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_every_quantized_format(tmp_path, name):
    for seed in range(2):
        save_quantized(tmp_path / str(seed), name, seed=seed, num_hidden_layers=1)
    require_as_if_loaded(tmp_path / "0", tmp_path / "1")


@pytest.mark.parametrize(("name", "options"), [("mistral", {"quantize": "int8"}), ("qwen3_moe", {})])
def test_both_back_ends_and_there_and_back(tmp_path, device, name, options):
    first = save_model(tmp_path / "0", **family_settings(name) | {"num_hidden_layers": 1})
    require_as_if_loaded(first, save_next_version(tmp_path / "1", first), first, device=device, **options)


@pytest.mark.parametrize("arithmetic", ["fp32", "bf16"])
def test_weights_whose_exponents_spread_and_gather_again(tmp_path, tiny, arithmetic):
    """Where bf16 weights are kept compressed, these take more memory than the first."""
    spread = shutil.copytree(tiny, tmp_path / "spread")
    edit_weights(spread, lambda tensors: tensors[LAST].mul_(0.5 ** (torch.arange(300) % 60)))
    require_as_if_loaded(tiny, spread, tiny, spread, cpu_arithmetic=arithmetic, check_invariance=True)


def test_a_tied_matrix_may_be_saved_once_or_twice_and_in_shards(tmp_path):
    once, twice = (save_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=True) for seed in range(2))
    edit_weights(twice, lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].clone()}))
    require_as_if_loaded(once, twice, save_model(tmp_path / "2", seed=2, tie_word_embeddings=True, shard="100KB"))
    require_as_if_loaded(twice, once)
    edit_weights(twice, lambda tensors: tensors["lm_head.weight"].neg_())
    with pytest.raises(ModelError, match="differ, where the loaded weights have one matrix"):
        update_weights(load(once), twice)


def cut_short(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])


def editing(change):
    return lambda folder: edit_weights(folder, change)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut_short, "model.safetensors"),
        (shutil.rmtree, "no such folder"),
        (editing(lambda tensors: tensors.pop(LAST)), LAST),
        (editing(lambda tensors: tensors.update({LAST: tensors[LAST][1:].clone()})), "has shape"),
        (editing(lambda tensors: tensors.update({LAST: tensors[LAST].half()})), "float16"),
        (editing(lambda tensors: tensors.update(more=tensors[LAST].clone())), "more"),
        (editing(lambda tensors: tensors[LAST][5].fill_(torch.nan)), "not finite"),
        (lambda folder: edit_config(folder, rms_norm_eps=0.1), "norm epsilon"),
        (lambda folder: save_model(folder, "qwen3"), "it is a qwen3"),
        (lambda folder: save_tokenizer(folder, byte_characters()[::-1]), "tokenizer"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(tmp_path, tiny, damage, cause):
    damage(folder := save_next_version(tmp_path / "next", tiny))
    model = load(tiny)
    before = logits_of(model)
    with pytest.raises(ModelError, match=cause):
        update_weights(model, folder, before_writing=lambda: pytest.fail("it began to write"))
    assert same_bits(logits_of(model), before)
