"""Mixtral: Mistral with experts in every layer."""

from typing import Any

from draftlane_runtime.models.interface import WeightReader
from draftlane_runtime.models.layers.mlp import FeedForward
from draftlane_runtime.models.llama import LlamaLike
from draftlane_runtime.models.with_experts import ExpertSettings


class Mixtral(LlamaLike):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    mlp_names = "w1", "w3", "w2"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        self._experts = ExpertSettings(
            count=source.num_local_experts, per_row=source.num_experts_per_tok, width=source.intermediate_size
        )
        self.config = self._experts.added_to(self.config)

    def mlp(self, reader: WeightReader, prefix: str, index: int) -> FeedForward:
        """Reads a layer's experts, which are published under one name and held by transformers under another."""
        name = f"{prefix}.mlp" if reader.has(f"{prefix}.mlp.gate.weight") else f"{prefix}.block_sparse_moe"
        norm = self.norm(reader, f"{prefix}.{self.mlp_norm_name}")
        return self._experts.read(reader, norm, router=f"{name}.gate", experts=f"{name}.experts", parts=self.mlp_names)
