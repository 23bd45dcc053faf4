"""What a pass computes with LoRA adapters, on both back ends."""

import pytest
import torch

from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_target.probes.reference import load_reference
from tests.support.adapters import POOL, adapted_logits, layers_of, merge, place_adapters, save_adapter
from tests.support.families import FAMILIES, family_settings
from tests.support.models import load, same_bits, save_model, some_tokens
from tests.support.quantized import FORMATS, distance, save_quantized, save_widened

TOKENS = some_tokens(20)
EXACT = {"cache_dtype": "fp32", "cpu_arithmetic": "fp32", "max_rows": 64, **POOL}


def merged_logits(base, adapter, context=512):
    return merge(load_reference(base, context, torch.float32), adapter)(torch.tensor([TOKENS])).logits[0]


def require_like_merged(tmp_path, base, device="cpu", **adapter):
    model = load(base, device=device, **EXACT)
    folder = save_adapter(tmp_path / "adapter", layers_of(model), **adapter)
    found = adapted_logits(model, TOKENS, *place_adapters(model, folder))
    assert (found - merged_logits(base, folder, model.runner.max_context)).abs().max() < 1e-3
    assert (found - adapted_logits(model, TOKENS)).abs().max() > 0.02


@pytest.mark.parametrize(
    "adapter",
    [{"dtype": torch.float32, "rank": 1}, {"dtype": torch.float16, "rank": 64, "size": 0.04}, {"only": "v_proj|up_"}],
)
def test_logits_are_those_of_the_merged_model(tmp_path, device, adapter):
    base = save_model(tmp_path / "base", dtype=torch.float32, intermediate_size=600, attention_bias=True)
    require_like_merged(tmp_path, base, device, **adapter)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "gpt2"])
def test_every_family_takes_one(tmp_path, name):
    settings = {"family": name} if name == "gpt2" else family_settings(name)
    base = save_model(tmp_path / "base", dtype=torch.float32, **settings)
    require_like_merged(tmp_path, base, size=0.05, only="^(?!.*block_sparse_moe)")  # transformers renames those routers


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "fp8 block"])
def test_a_quantized_base_takes_one_and_keeps_its_own_bits(tmp_path, device, name):
    meant = save_quantized(tmp_path / "base", name, num_hidden_layers=1)
    wide = save_widened(tmp_path / "wide", meant, name, num_hidden_layers=1)
    model = load(tmp_path / "base", device=device, **EXACT)
    folder = save_adapter(tmp_path / "adapter", layers_of(model), size=0.3)
    (start,) = place_adapters(model, folder)
    base = adapted_logits(model, TOKENS)
    expected = merged_logits(wide, folder)
    is_rounded = device == "cuda" and (name == "fp8 block" or FORMATS[name][2].get("dtype") != torch.float32)
    assert distance(adapted_logits(model, TOKENS, start), expected) < (0.2 if is_rounded else 1e-3)
    assert distance(base, expected) > 0.4
    assert same_bits(adapted_logits(model, TOKENS, beside=[start]), base)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("cpu", {}), ("cpu", {"quantize": "int8"}), pytest.param("cuda", {}, marks=pytest.mark.triton)],
)
def test_a_lane_has_the_same_bits_alone_and_among_15_other_adapters(tmp_path, kind, options):
    base = save_model(tmp_path / "base", num_hidden_layers=2 if kind == "cpu" else 1)
    options = {"device": kind, "threads": 2, "max_rows": 64, **options}
    model = load(base, **POOL, **options)
    shapes = [{"rank": 1 + 3 * seed, "dtype": [torch.bfloat16, torch.float32][seed % 2]} for seed in range(16)]
    folders = [save_adapter(tmp_path / str(seed), layers_of(model), seed, **own) for seed, own in enumerate(shapes)]
    *others, own = place_adapters(model, *folders)
    alone = adapted_logits(model, TOKENS, own)
    assert same_bits(adapted_logits(model, TOKENS, own, 11, [*others, NO_ADAPTER, own]), alone)
    assert same_bits(adapted_logits(model, TOKENS[:2], own, 1), alone[:2])

    without = load(base, **options)
    assert (without.runner.adapters, without.numerics_id) == (None, model.numerics_id)
    expected = adapted_logits(without, TOKENS)
    assert same_bits(adapted_logits(model, TOKENS, NO_ADAPTER, 20, others), expected)
    assert not same_bits(alone, expected)
