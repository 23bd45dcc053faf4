"""With an fp32 cache we agree with transformers in fp32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftlane import Message, Request
from tests.support.cluster import connect
from tests.support.models import SMOL, largest_error, save_model, some_tokens
from tests.support.paths import ROOT

STRETCHED = {"rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "gpt2": {"family": "gpt2"},
    "llama 2": {"num_key_value_heads": 6, "dtype": torch.float16},
    "llama 2, linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}},
    "llama 3": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
    },
    "llama, biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32},
    "smollm2, tied and sharded": {"tie_word_embeddings": True, "shard": "60KB"},
    "mistral": {"family": "mistral", "sliding_window": 24},
    "qwen2": {"family": "qwen2", "num_key_value_heads": 1},
    "qwen2, yarn": {"family": "qwen2", "rope_parameters": {"rope_type": "yarn", **STRETCHED}},
    "qwen2, windowed": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 128, "attention_bias": True},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tiny_model_of_each_family_is_within_1e_3(tmp_path, name):
    assert largest_error(save_model(tmp_path, **FAMILIES[name]), some_tokens(300)) < 1e-3


def test_the_16_bit_cache_is_close_but_not_that_close(tiny):
    assert 1e-4 < largest_error(tiny, some_tokens(300), "fp16") < 0.1


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
@pytest.mark.slow
def test_a_real_model_is_within_1e_3(name):
    text = (ROOT / "LICENSE").read_text()
    assert largest_error(name, AutoTokenizer.from_pretrained(name).encode(text)[:300]) < 1e-3


@pytest.mark.slow
async def test_the_real_135m_writes_the_same_greedy_text(cluster):
    question = "Why do cats purr? Réponds en français."
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    async with connect(cluster.target(SMOL, cache_dtype="fp32", threads=2)) as coordinator:
        reply = await coordinator.generate(Request([Message("user", question)], max_tokens=48))
    assert list(reply.token_ids) == expected.tolist()
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.slow
async def test_gpt2_drafted_by_distilgpt2_writes_the_same_greedy_text(cluster):
    name = "openai-community/gpt2"
    prompt = "The history of the bicycle begins"
    inputs = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(name).generate(**inputs, max_new_tokens=24, do_sample=False)
    async with connect(
        cluster.target(name, cache_dtype="fp32"), cluster.drafter("distilbert/distilgpt2")
    ) as coordinator:
        reply = await coordinator.generate(Request(prompt, max_tokens=24))
    assert list(reply.token_ids) == expected[0, -24:].tolist()
    assert 0 < reply.accepted < reply.drafted
