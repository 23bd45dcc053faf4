"""Gemma 3: a norm after attention and the MLP as well as before, a GELU gate, and a rope for each kind of layer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from draftlane_runtime.backend.interface import Norm
from draftlane_runtime.models.interface import WeightReader
from draftlane_runtime.models.layers import Layer, Transformer
from draftlane_runtime.models.llama import LlamaLike


class Gemma3(LlamaLike):
    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "hidden_act": (None, "gelu_pytorch_tanh"),
        "use_bidirectional_attention": (None, False),
    }
    qk_norm, mlp_norm_name = True, "pre_feedforward_layernorm"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        self.qkv_bias = self.output_bias = source.attention_bias
        if (scale := math.sqrt(source.head_dim / source.query_pre_attn_scalar)) != 1:
            self.config = replace(self.config, ropes=tuple(rope.scaling_queries([scale]) for rope in self.config.ropes))

    def rope_parameters(self, source: Any, layer_type: str) -> dict[str, Any]:
        return dict(source.rope_parameters[layer_type])

    def norm(self, reader: WeightReader, name: str, width: int) -> Norm:
        """Its weights are stored less one."""
        return Norm(reader.norm(name, width).weight.add_(1))

    def load(self, reader: WeightReader) -> Transformer:
        return replace(super().load(reader), embedding_scale=math.sqrt(self.config.hidden_size))

    def layer(self, reader: WeightReader, prefix: str, qkv_inputs: int | None = None) -> Layer:
        after_attention, after_mlp = (
            self.norm(reader, f"{prefix}.post_{part}_layernorm", self.config.hidden_size)
            for part in ("attention", "feedforward")
        )
        layer = super().layer(reader, prefix, qkv_inputs)
        return replace(layer, output_norm=after_attention, down_norm=after_mlp, gelu=True)
