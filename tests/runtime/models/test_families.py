"""Phi, SmolLM3, Mistral 3 and Gemma 3: beside transformers, and beside themselves."""

import json

import pytest
import torch

from draftlane import Policy
from draftlane_runtime.errors import ModelError
from tests.support.cluster import connect, content, requests_for, together, undisturbed
from tests.support.command import run
from tests.support.families import FAMILIES, WITH_OWN_KERNELS, family_settings
from tests.support.models import (
    edit_config,
    edit_weights,
    largest_error,
    load,
    logits_in_chunks,
    same_bits,
    save_model,
    some_tokens,
)
from tests.support.quantized import distance, save_quantized, save_widened

TOKENS = some_tokens(120)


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


@pytest.mark.parametrize("name", [*WITH_OWN_KERNELS, "smollm3"])
async def test_drafted_by_its_int8_copy_among_other_lanes_it_gives_the_same_bits(cluster, tmp_path, name):
    folder, requests = save_model(tmp_path, **family_settings(name)), requests_for(4)
    target, drafter = cluster.target(folder), cluster.drafter(folder, quantize="int8")
    expected = await undisturbed(target, requests)
    async with connect(target, drafter, policy=Policy("fixed", 4)) as coordinator:
        replies = await together(coordinator, requests)
    assert list(map(content, replies)) == expected
    assert 0 < sum(each.accepted for each in replies) < sum(each.drafted for each in replies)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*WITH_OWN_KERNELS, "smollm3"])
def test_it_passes_the_oracle(tmp_path, name):
    folder = save_model(tmp_path / "model", **family_settings(name))
    models = f"--target-model={folder}", f"--drafter-model={folder}", "--drafter-kind=int8"
    command = run("oracle", *models, "--tokens=40", "--workload=code", "--streams=1,4", cwd=tmp_path)
    assert command.code == 0, command.stderr
    summary = json.loads((tmp_path / "oracle.json").read_text())["summary"]
    assert (summary["cells"], summary["exactness_failures"]) == (4, 0)


def test_long_rope_follows_the_services_context_and_is_in_the_numerics_id(tmp_path):
    folder = save_model(tmp_path, **family_settings("phi4"))
    short, long, longest = (load(folder, max_context=context) for context in (64, 65, 512))
    assert short.numerics_id != long.numerics_id == longest.numerics_id
    assert distance(*(logits_in_chunks(each, TOKENS[:60], [60]) for each in (short, long))) > 0.01
    for context in (64, 65):
        assert largest_error(folder, TOKENS[:60], max_context=context) < 1e-3


@pytest.mark.parametrize(
    ("name", "change"),
    [("smollm3", {"no_rope_layers": [1, 1]}), ("gemma3_text", {"query_pre_attn_scalar": 91})],
)
def test_a_setting_that_no_tensor_shows_is_in_the_numerics_id(tmp_path, name, change):
    before = load(save_model(tmp_path, **family_settings(name))).numerics_id
    edit_config(tmp_path, **change)
    assert load(tmp_path).numerics_id != before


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
        ("mistral3", {"text_config": {"model_type": "mixtral"}}, "mixtral"),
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


@pytest.mark.parametrize(("family", "format_"), [("phi3", "awq"), ("gemma3_text", "fp8 block")])
def test_a_quantized_checkpoint_is_near_its_weights_written_out(tmp_path, family, format_):
    settings = {"family": family, "pad_token_id": None}
    meant = save_quantized(tmp_path / "packed", format_, **settings)
    wide = save_widened(tmp_path / "wide", meant, format_, **settings)
    options = {"cache_dtype": "fp32", "cpu_arithmetic": "fp32"}
    found, expected = (logits_in_chunks(load(each, **options), TOKENS, [70]) for each in (tmp_path / "packed", wide))
    assert distance(found, expected) < 0.005
