"""Each family beside transformers, and beside itself."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from draftlane_runtime.errors import ModelError
from tests.support.families import FAMILIES, SMALL_DELTA, WITH_OWN_KERNELS, family_settings
from tests.support.models import (
    build_model,
    edit_config,
    edit_weights,
    largest_error,
    load,
    logits_in_chunks,
    same_bits,
    save_model,
    save_tokenizer,
    some_tokens,
)
from tests.support.quantized import distance, save_quantized, save_widened

TOKENS = some_tokens(120)
# Every expert is chosen, so that rounding cannot change which.
QUANTIZED = {
    "phi3": ("awq", {}),
    "gemma3_text": ("fp8 block", {}),
    "mixtral": ("gptq act-order", {"num_local_experts": 2, "num_hidden_layers": 1}),
    "qwen3_moe": (
        "awq",
        {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 1},
    ),
    "qwen3_5_text": ("ct w8a16", {"full_attention_interval": 2, "head_dim": 16} | SMALL_DELTA),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_within_1e_3_of_transformers_in_several_shapes(tmp_path, name):
    for seed in range(3):
        folder = save_model(tmp_path / str(seed), seed=seed, **family_settings(name, seed))
        assert largest_error(folder, TOKENS) < 1e-3, seed


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("name", WITH_OWN_KERNELS)
def test_every_chunking_and_instruction_set_gives_the_same_bits(tmp_path, name, quantize):
    folder = save_model(tmp_path, **family_settings(name))
    expected = logits_in_chunks(load(folder, quantize=quantize, instruction_set="portable"), TOKENS, [1])
    model = load(folder, quantize=quantize, threads=2, check_invariance=True)
    for sizes in ([120], range(1, 18), [33, 2]):
        assert same_bits(logits_in_chunks(model, TOKENS, sizes), expected), sizes


def test_long_rope_follows_the_services_context_and_is_in_the_numerics_id(tmp_path):
    folder = save_model(tmp_path, **family_settings("phi4"))
    default, short, long, longest = (load(folder, max_context=context) for context in (None, 480, 481, 512))
    assert default.runner.max_context == 480
    assert default.numerics_id == short.numerics_id != long.numerics_id == longest.numerics_id
    assert distance(*(logits_in_chunks(each, TOKENS[:60], [60]) for each in (short, long))) > 0.01
    assert largest_error(folder, TOKENS[:60], max_context=481) < 1e-3


def test_long_rope_at_default_settings_gives_the_logits_of_transformers_as_it_comes(tmp_path):
    folder = save_model(tmp_path, **family_settings("phi4"))
    ours = logits_in_chunks(load(folder, cache_dtype="fp32", cpu_arithmetic="fp32"), TOKENS[:60], [60])
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (ours - reference(torch.tensor([TOKENS[:60]])).logits[0]).abs().max() < 1e-3


def test_phis_own_copy_of_its_code_is_not_custom_code(tmp_path):
    expected = load(save_model(tmp_path, **family_settings("phi3"))).numerics_id
    for repository in ("", "microsoft/Phi-3-mini-4k-instruct--"):
        edit_config(tmp_path, auto_map={"AutoModelForCausalLM": f"{repository}modeling_phi3.Phi3ForCausalLM"})
        assert load(tmp_path).numerics_id == expected


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}}, "auto_map"),
        ("phi3", {"full_attn_mod": 2}, "full_attn_mod"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "rms_norm_eps"),
        ("mixtral", {"num_experts_per_tok": 99}, "99 of"),
        ("lfm2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("mistral3", {"text_config": {"model_type": "olmo2"}}, "olmo2"),
        ("mistral3", {"text_config": {"model_type": "mistral", "hidden_act": "gelu"}}, "hidden_act"),
    ],
)
def test_what_it_does_not_implement_is_refused_by_name(tmp_path, name, change, named):
    edit_config(save_model(tmp_path, **family_settings(name)), **change)
    with pytest.raises(ModelError, match=named):
        load(tmp_path)


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
def test_a_multimodal_checkpoint_is_its_text_model_under_either_naming(tmp_path, root):
    settings = family_settings("mistral3") | {"within": None}
    alone = load(save_model(tmp_path / "alone", **settings))
    folder = save_model(tmp_path / "within", **settings)

    def wrap(tensors):
        for name in list(tensors):
            head = "language_model.lm_head.weight" if root.startswith("language") else name
            tensors[head if "lm_head" in name else name.replace("model.", root)] = tensors.pop(name)
        tensors["vision_tower.ln_pre.weight"] = torch.ones(8)

    edit_weights(folder, wrap)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert load(folder).numerics_id == alone.numerics_id


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_checkpoint_is_near_its_weights_written_out(tmp_path, name, device):
    format_, settings = QUANTIZED[name]
    meant = save_quantized(tmp_path / "packed", format_, family=name, pad_token_id=None, **settings)
    wide = save_widened(tmp_path / "wide", meant, format_, family=name, pad_token_id=None, **settings)
    options = {"cache_dtype": "fp32", "cpu_arithmetic": "fp32"}
    found = logits_in_chunks(load(tmp_path / "packed", device=device, max_rows=32, **options), TOKENS[:24], [24])
    expected = logits_in_chunks(load(wide, **options), TOKENS[:24], [24])
    assert distance(found.cpu(), expected) < (0.005 if device == "cpu" else 0.05)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "lfm2_moe"])
def test_experts_may_be_stored_in_one_tensor(tmp_path, name):
    apart = load(save_model(tmp_path / "apart", **family_settings(name)))
    build_model(**family_settings(name)).bfloat16().save_pretrained(tmp_path, save_original_format=False)
    save_tokenizer(tmp_path)
    assert any(each.endswith("experts.gate_up_proj") for each in load_file(tmp_path / "model.safetensors"))
    assert same_bits(*(logits_in_chunks(each, TOKENS, [70]) for each in (apart, load(tmp_path))))
