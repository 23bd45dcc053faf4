"""Ministral 3: Mistral, with queries that grow each time the position passes the length that it was trained on."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftlane_runtime.models.llama import LlamaLike

_GROWTH = "llama_4_scaling_beta"


class Ministral3(LlamaLike):
    model_type = "ministral3"
    architecture = "Ministral3ForCausalLM"
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {"layer_types": (None,)}

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        config = self.config
        parameters = source.rope_parameters
        if growth := parameters.get(_GROWTH):
            period = parameters["original_max_position_embeddings"]
            longest = config.longest_context
            scales = [1 + growth * math.log1p(count) for count in range(longest // period + 1)]
            self.config = replace(config, ropes=tuple(rope.scaling_queries(scales, period) for rope in config.ropes))

    def rope_parameters(self, layer_type: str) -> dict[str, Any]:
        return {**self.source.rope_parameters, _GROWTH: None, "max_position_embeddings": None}
