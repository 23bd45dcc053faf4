"""SmolLM3: Llama with some layers that have no rope."""

from dataclasses import replace
from typing import Any

from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.llama import LlamaLike
from draftlane_runtime.models.rope import Rope


class SmolLm3(LlamaLike):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        self.qkv_bias = self.output_bias = source.attention_bias
        self.mlp_bias = source.mlp_bias
        has_rope = source.no_rope_layers  # despite its name
        config = self.config
        if len(has_rope) < len(config.ropes):
            raise ModelError("no_rope_layers must have an entry for each layer")
        none = Rope.none(config.attention_spec(0).head_dim)
        self.config = replace(config, ropes=tuple(r if has_rope[i] else none for i, r in enumerate(config.ropes)))
