import shutil

import pytest
import torch

from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.errors import ModelError
from draftlane_runtime.runner import Span
from tests.support.models import edit_config, edit_weights, load, save_model


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]}, "Gemma2ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "method hqq"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1], "rope_theta": 1e4}}, "mrope_section"),
        ({"intermediate_size": 64}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* does not use"),
    ],
)
def test_a_config_we_cannot_honour_is_refused_by_name(folder, change, named):
    edit_config(folder, **change)
    with pytest.raises(ModelError, match=named):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_or_damaged_file_is_one_line(folder, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:200])
    with pytest.raises(ModelError, match=r"^cannot load model [^\n]+$"):
        load(folder)
    (folder / file).unlink()
    with pytest.raises(ModelError, match=f"has no {file}"):
        load(folder)


def test_integer_weights_are_refused(folder):
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}))
    with pytest.raises(ModelError, match=r"lm_head\.weight is torch\.int8"):
        load(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_context": 513}, "context is 512"),
        ({"cache_bytes": 100}, "smaller than one page"),
        ({"cache_bytes": 2**50}, "does not fit"),
        ({"revision": "main"}, "applies only to a hub model"),
    ],
)
def test_limits_that_cannot_be_met_are_refused(tiny, options, cause):
    with pytest.raises(ModelError, match=cause):
        load(tiny, **options)


def test_the_default_cache_fits_the_memory_left(tiny, monkeypatch):
    monkeypatch.setattr("draftlane_runtime.backend.cpu.kernels.spare_memory_bytes", lambda: 2**24)
    page_bytes = 2 * 2 * 2 * 16 * 32 * 2  # layers, heads, keys and values, tokens, padded dimensions, fp16
    assert load(tiny, cache_bytes=None).pages.total == 2**23 // page_bytes


def test_16_bit_weights_stay_16_bit_and_tied_ones_are_held_once(tmp_path):
    weights = load(save_model(tmp_path, tie_word_embeddings=True), instruction_set="portable").network
    assert weights.head is weights.embedding
    assert weights.head.data.dtype == weights.layers[0].mlp.gate_up.data.dtype == torch.bfloat16


def test_the_numerics_id_follows_the_arithmetic_and_nothing_else(tiny, folder, tmp_path):
    base = load(tiny).numerics_id
    assert load(save_model(tmp_path / "sharded", shard="60KB")).numerics_id == base
    assert load(folder, threads=2, max_rows=8, max_context=64, instruction_set="portable").numerics_id == base
    others = [load(tiny, cache_dtype="fp32").numerics_id]
    edit_config(folder, rms_norm_eps=1e-4)
    others.append(load(folder).numerics_id)
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"][70, 299].add_(1))
    others.append(load(folder).numerics_id)
    assert len({base, *others}) == 4


@pytest.mark.parametrize(
    "span",
    [
        Span([259], 0, PageTable([0]), 1),
        Span([1], 16, PageTable([0]), 1),
        Span([1], 0, PageTable([10**6]), 1),
        Span([1], 512, PageTable([0] * 33), 1),
        Span([1] * 9, 0, PageTable([0]), 1),
    ],
)
def test_an_index_out_of_range_never_reaches_the_kernels(tiny, span):
    with pytest.raises(ValueError, match="outside the runner's limits"):
        load(tiny, max_rows=8).runner.forward([span])
