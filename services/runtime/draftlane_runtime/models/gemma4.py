"""Gemma 4: its full layers have wider heads, and its sizes differ in what else they have.

The small ones embed each token once more for every layer, and their last layers read an earlier layer's keys. The
large ones take their values from their keys, and one has experts beside its MLP.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch

from draftlane_runtime.backend.interface import Curve, Norm
from draftlane_runtime.cache.spec import AttentionSpec, CacheSpec
from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.gemma3 import GemmaLike
from draftlane_runtime.models.interface import WeightReader
from draftlane_runtime.models.layers.attention import Attention
from draftlane_runtime.models.layers.gemma4 import Gemma4Layer, InputGate, MlpAndExperts, PerLayerEmbedding
from draftlane_runtime.models.layers.mlp import FeedForward
from draftlane_runtime.models.layers.transformer import Layer, Mixer, Transformer
from draftlane_runtime.models.shares import rows_of
from draftlane_runtime.models.with_experts import ExpertSettings


class Gemma4(GemmaLike):
    model_type = "gemma4_text"
    architecture = "Gemma4ForCausalLM"
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **GemmaLike.only,
        "use_bidirectional_attention": (None, "vision"),  # among an image's tokens
    }
    serves = "partial_rotary_factor", "final_logit_softcapping", "per_layer_config"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        if varying := set(source.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
            raise ModelError(f"per_layer_config setting {min(varying)} is not supported for {self.model_type}")
        if source.hidden_size_per_layer_input and source.vocab_size_per_layer_input < source.vocab_size:
            raise ModelError("vocab_size_per_layer_input is less than vocab_size")
        super().__init__(source, max_context)
        specs = list(map(self.config.attention_spec, range(source.num_hidden_layers)))
        # Its scores are not scaled.
        ropes = (r.scaling_queries([math.sqrt(s.head_dim)]) for r, s in zip(self.config.ropes, specs, strict=True))
        self.config = replace(self.config, ropes=tuple(ropes)).with_settings(
            logit_cap=source.final_logit_softcapping, shares_with=[spec.shares_with for spec in specs]
        )
        self._experts = None
        if source.enable_moe_block:
            self._experts = ExpertSettings(
                count=source.num_experts, per_row=source.top_k_experts, width=source.moe_intermediate_size
            )
            self.config = self._experts.added_to(self.config)

    def cache_spec(self, index: int, kind: str) -> CacheSpec:
        source = self.source
        own = self.source.per_layer_config[index]
        spec = AttentionSpec(kv_heads=own.num_key_value_heads, head_dim=own.head_dim, window=self.window(kind))
        if index < (num_unshared := source.num_hidden_layers - source.num_kv_shared_layers):
            return spec
        alike = [each for each in range(num_unshared) if source.layer_types[each] == kind]
        if not alike or self.cache_spec(alike[-1], kind) != spec:
            raise ModelError(f"num_kv_shared_layers leaves layer {index} with no keys to share")
        return replace(spec, shares_with=alike[-1])

    def load(self, reader: WeightReader) -> Transformer:
        source = self.source
        network = replace(super().load(reader), logit_cap=self.source.final_logit_softcapping)
        if not (width := source.hidden_size_per_layer_input):
            return network
        layers = source.num_hidden_layers
        embedding = PerLayerEmbedding(
            layers=layers,
            table=reader.linear({"model.embed_tokens_per_layer": source.vocab_size_per_layer_input}, layers * width),
            projection=reader.linear({"model.per_layer_model_projection": layers * width}, source.hidden_size),
            norm=self.norm(reader, "model.per_layer_projection_norm", width),
        )
        return replace(network, layer_inputs=embedding)

    def layer(self, reader: WeightReader, prefix: str, index: int) -> Layer[Mixer]:
        input_gate = None
        hidden = self.config.hidden_size
        if width := self.source.hidden_size_per_layer_input:
            input_gate = InputGate(
                reader.linear({f"{prefix}.per_layer_input_gate": width}, hidden, whole=True),
                reader.linear({f"{prefix}.per_layer_projection": hidden}, width, whole=True),
                self.norm(reader, f"{prefix}.post_per_layer_input_norm"),
            )
        scale = reader.number(f"{prefix}.layer_scalar")
        return Gemma4Layer(**vars(self.attention_layer(reader, prefix, index)), input_gate=input_gate, scale=scale)

    def attention(self, reader: WeightReader, name: str, index: int, inputs: int) -> Attention:
        share = self.head_share(reader, index)
        spec = self.config.attention_spec(index)
        dim = spec.head_dim
        stores = spec.shares_with is None
        values_are_keys = stores and self.source.attention_k_eq_v and not spec.window
        parts = {"q": share.queries(dim)} | dict.fromkeys(("k" if values_are_keys else "kv") * stores, share.keys(dim))
        outputs = {f"{name}.{letter}_proj": width for letter, (_, width) in parts.items()}
        matrix = reader.linear(outputs, inputs, bias=self.qkv_bias, rows=rows_of(list(parts.values())))
        if not stores:
            reader.discard(f"{name}.k_proj.", f"{name}.v_proj.", f"{name}.k_norm.")  # some checkpoints have them
            return Attention.of(self.config, index, share, matrix, self.norm(reader, f"{name}.q_norm", dim))
        attention = Attention.of(self.config, index, share, matrix, *self.qk_norms(reader, name, dim))
        return replace(attention, value_norm=Norm(reader.place(torch.ones(dim))), values_are_keys=values_are_keys)

    def mlp(self, reader: WeightReader, prefix: str, index: int) -> FeedForward:
        config = self.config
        is_double = self.source.use_double_wide_mlp and config.attention_spec(index).shares_with is not None
        dense = self.dense_mlp(reader, prefix, config.mlp_size * (1 + is_double))
        if not self._experts:
            return dense
        norm = self.norm(reader, f"{prefix}.pre_feedforward_layernorm_2")
        router = f"{prefix}.router"
        experts = self._experts.read(
            reader, norm, router=f"{router}.proj", experts=f"{prefix}.experts", parts=self.mlp_names
        )
        router_scale = reader.tensor(f"{router}.scale", config.hidden_size).float() / math.sqrt(config.hidden_size)
        scales = reader.place(reader.tensor(f"{router}.per_expert_scale", self._experts.count))
        routing = replace(experts.routing, scales=scales)
        return MlpAndExperts(
            dense=dense,
            dense_norm=self.norm(reader, f"{prefix}.post_feedforward_layernorm_1"),
            experts=replace(experts, router_norm=Norm(reader.place(router_scale)), routing=routing, curve=Curve.GELU),
            experts_norm=self.norm(reader, f"{prefix}.post_feedforward_layernorm_2"),
        )


class Gemma4Unified(Gemma4):
    """The text model of the size that has no encoders. Its config lacks the settings of the parts that it lacks."""

    model_type = "gemma4_unified_text"
    architecture = "Gemma4UnifiedForCausalLM"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        source.hidden_size_per_layer_input = 0
        source.enable_moe_block = False
        super().__init__(source, max_context)
