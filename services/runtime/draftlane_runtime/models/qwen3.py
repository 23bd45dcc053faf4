"""Qwen3: Llama with a norm on each head's queries and keys."""

from typing import Any

from draftlane_runtime.models.llama import LlamaLike


class Qwen3(LlamaLike):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    qk_norm_names = "q_norm", "k_norm"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        self.qkv_bias = self.output_bias = source.attention_bias
