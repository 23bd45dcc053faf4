"""Mistral: Llama with no biases, and perhaps a sliding window."""

from draftlane_runtime.models.llama import LlamaLike


class Mistral(LlamaLike):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
