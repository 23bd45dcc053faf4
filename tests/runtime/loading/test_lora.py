"""What is refused as an adapter, and how the refusal says why."""

import math

import pytest
import torch

from draftlane_proto.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from draftlane_runtime.errors import ModelError
from tests.support.adapters import POOL, PREFIX, edit_adapter, layers_of, place_adapters, save_adapter
from tests.support.families import family_settings
from tests.support.models import load, save_model

A = f"{PREFIX}model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.fixture(scope="module")
def model(tiny):
    return load(tiny, **POOL)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"a_later_variant": {"a": 1}}, "a_later_variant is not supported"),
        ({"rank": 65}, "is 65, and the target's --max-lora-rank is 64"),
        ({"r": 4}, "do not have the rank 4"),
        ({"lora_alpha": "8"}, "lora_alpha gives '8'"),
        ({"lora_alpha": math.nan}, "lora_alpha gives nan"),
        ({"alpha_pattern": {"(": 1}}, "not a usable regular expression"),
        ({"rank_pattern": [1]}, "rank_pattern is not a JSON object"),
        ({"dtype": torch.float64}, "not both bf16, fp16 or fp32"),
        ({"only": "nothing"}, "adapts no layer"),
    ],
)
def test_a_setting_that_is_not_served(tmp_path, model, settings, cause):
    with pytest.raises(ModelError, match=cause):
        place_adapters(model, save_adapter(tmp_path, layers_of(model), **settings))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(A), "lacks a matrix"),
        (lambda tensors: tensors[A][0].fill_(math.inf), "not finite"),
        (lambda tensors: tensors.update({A: tensors[A][:, :8].clone()}), r"made for team/other, whose .*q_proj"),
        (lambda tensors: tensors.update({A.replace(".0.", ".9."): tensors[A].clone()}), r"adapts model\.layers\.9"),
        (lambda tensors: tensors.update({"lm_head.weight": tensors[A].clone()}), "holds lm_head.weight"),
    ],
)
def test_tensors_that_do_not_fit(tmp_path, model, change, cause):
    edit_adapter(save_adapter(tmp_path, layers_of(model), base_model_name_or_path="team/other"), change)
    with pytest.raises(ModelError, match=cause):
        place_adapters(model, tmp_path)


@pytest.mark.parametrize(("name", "cause"), [(ADAPTER_CONFIG_FILE, "not valid JSON"), (ADAPTER_WEIGHTS_FILE, "whole")])
def test_a_file_that_is_cut_short(tmp_path, model, name, cause):
    file = save_adapter(tmp_path, layers_of(model)) / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ModelError, match=cause):
        place_adapters(model, tmp_path)


def test_an_experts_layer(tmp_path):
    model = load(save_model(tmp_path / "base", **family_settings("qwen3_moe")), **POOL)
    with pytest.raises(ModelError, match="not one of this model's attention or dense MLP layers"):
        place_adapters(model, save_adapter(tmp_path, {"model.layers.0.mlp.experts.0.down_proj": (8, 8)}))
