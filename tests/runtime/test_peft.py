"""Adapters as peft writes them, beside what peft computes from them."""

from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.checkpoint import find_checkpoint
from tests.support.adapters import POOL, adapted_logits, place_adapters
from tests.support.families import family_settings
from tests.support.models import SMOL, load, same_bits, save_model, some_tokens, uniform

pytestmark = pytest.mark.references

TOKENS = some_tokens(40)
EXACT = {"cache_dtype": "fp32", "cpu_arithmetic": "fp32"}
PATTERNS = {"rank_pattern": {"q_proj": 3, r"1\.mlp\..*": 17}, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40}}


def with_peft(base, **settings):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)


def saved(model, folder):
    for index, (name, parameter) in enumerate(sorted(model.named_parameters())):
        if "lora_" in name:
            parameter.data = uniform(index, parameter.shape) / 10
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"target_modules": None, "task_type": "CAUSAL_LM", "lora_dropout": 0.1}),
        ("llama", PATTERNS),
        ("llama", PATTERNS | {"use_rslora": True, "lora_alpha": 3}),
        ("llama", {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1], "r": 64, "lora_alpha": 64}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {}),
        ("gemma3_text", {}),
        ("qwen3_5_text", {}),
        ("qwen3_moe", {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
    ],
)
def test_logits_are_within_a_thousandth_of_pefts(tmp_path, family, settings):
    shape = {"family": family} if family in ("llama", "gpt2") else family_settings(family)
    shape |= {"moe_intermediate_size": 24} if "moe" in family else {}  # which transformers needs to be aligned
    base = save_model(tmp_path / "base", dtype=torch.float32, **shape)
    expected = saved(with_peft(base, **settings), tmp_path / "adapter")(torch.tensor([TOKENS])).logits[0]
    model = load(base, **EXACT, **POOL)
    assert (adapted_logits(model, TOKENS, *place_adapters(model, tmp_path / "adapter")) - expected).abs().max() < 1e-3
    assert (adapted_logits(model, TOKENS) - expected).abs().max() > 0.02


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_pefts_other_variants_are_refused_by_name(tmp_path, tiny, settings, cause):
    saved(with_peft(tiny, **settings), tmp_path)
    with pytest.raises(ModelError, match=cause):
        place_adapters(load(tiny, **POOL), tmp_path)


@pytest.mark.release
@pytest.mark.timeout(900)
def test_an_adapter_that_peft_has_trained_on_a_real_model(tmp_path):
    (weights,) = find_checkpoint(SMOL, None).fetch_weights()
    base = Path(weights).parent
    tokens = AutoTokenizer.from_pretrained(base).encode(topics["execmodel"])[:96]
    batch = torch.tensor([tokens])
    torch.manual_seed(0)
    trained = with_peft(base, r=16, lora_alpha=32)
    optimizer = torch.optim.AdamW([each for each in trained.parameters() if each.requires_grad], 1e-3)
    losses = []
    for _ in range(12):
        (loss := trained(batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 3
    trained.save_pretrained(tmp_path)
    expected = trained.eval().requires_grad_(False)(batch).logits[0]

    model = load(base, threads=2, adapter_bytes=2**25, **EXACT)
    (start,) = place_adapters(model, tmp_path)
    found = adapted_logits(model, tokens, start)
    print(f"loss from {losses[0]:.2f} to {losses[-1]:.2f}; largest error {(found - expected).abs().max():.1e}")
    assert (found - expected).abs().max() < 1e-3
    assert same_bits(adapted_logits(model, tokens, start, 5), found)
