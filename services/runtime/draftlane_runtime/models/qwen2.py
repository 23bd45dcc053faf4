"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from draftlane_runtime.models.llama import LlamaLike


class Qwen2(LlamaLike):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    qkv_bias = True
