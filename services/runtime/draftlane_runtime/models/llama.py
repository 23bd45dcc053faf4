"""Llama 2 and 3, and SmolLM2. Other families differ from it in a few settings."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from draftlane_runtime.backend.interface import Norm
from draftlane_runtime.cache.spec import AttentionSpec
from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.interface import Family, ModelConfig, WeightReader
from draftlane_runtime.models.layers import Layer, Transformer, read_embedding_and_head
from draftlane_runtime.models.rope import context_lengths, read_rope


class LlamaLike(Family):
    qkv_bias = output_bias = mlp_bias = qk_norm = False
    is_fused = False  # the queries, keys and values are one tensor, as are the gate and up
    mlp_norm_name = "post_attention_layernorm"

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        heads, kv_heads = source.num_attention_heads, source.num_key_value_heads
        head_dim = getattr(source, "head_dim", None) or source.hidden_size // heads
        if head_dim % 2 or heads % kv_heads:
            raise ModelError("head_dim must be even, and num_key_value_heads must divide num_attention_heads")
        windows = {"full_attention": None, "sliding_attention": getattr(source, "sliding_window", None)}
        kinds = getattr(source, "layer_types", None) or ["sliding_attention"] * source.num_hidden_layers
        if unknown := set(kinds) - set(windows):
            raise ModelError(f"layer_types entry {min(unknown)!r} is not supported")
        by_kind, length = {kind: self.rope_parameters(source, kind) for kind in windows}, source.max_position_embeddings
        is_partial = any(each.get("partial_rotary_factor") not in (None, 1) for each in by_kind.values())
        if is_partial and "partial_rotary_factor" not in self.serves:
            raise ModelError("partial_rotary_factor is not supported")
        context, scaled_context = context_lengths(by_kind["full_attention"], length)
        read = partial(read_rope, head_dim=head_dim, length=length, max_context=max_context or context)
        self._tied = source.tie_word_embeddings
        self.config = ModelConfig(
            vocabulary_size=source.vocab_size,
            hidden_size=source.hidden_size,
            mlp_size=source.intermediate_size,
            heads=heads,
            cache_specs=tuple(AttentionSpec(kv_heads=kv_heads, head_dim=head_dim, window=windows[k]) for k in kinds),
            norm_epsilon=source.rms_norm_eps,
            ropes=tuple(read(by_kind[kind]) for kind in kinds),
            max_context=context,
            scaled_context=scaled_context,
        )

    def rope_parameters(self, source: Any, layer_type: str) -> dict[str, Any]:
        return dict(source.rope_parameters)

    def norm(self, reader: WeightReader, name: str, width: int) -> Norm:
        return reader.norm(name, width)

    def load(self, reader: WeightReader) -> Transformer:
        config = self.config
        embedding, head = read_embedding_and_head(reader, config, "model.embed_tokens", tied=self._tied)
        layers = tuple(self.layer(reader, f"model.layers.{index}") for index in range(len(config.cache_specs)))
        final_norm = self.norm(reader, "model.norm", config.hidden_size)
        return Transformer(embedding=embedding, layers=layers, final_norm=final_norm, head=head)

    def layer(self, reader: WeightReader, prefix: str, qkv_inputs: int | None = None) -> Layer:
        spec, norm = self.config.cache_specs[0], partial(self.norm, reader)
        config, attention, mlp, hidden = self.config, f"{prefix}.self_attn", f"{prefix}.mlp", self.config.hidden_size
        query_size, kv_size = config.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = {f"{attention}.q_proj": query_size, f"{attention}.k_proj": kv_size, f"{attention}.v_proj": kv_size}
        gate_up = {f"{mlp}.gate_proj": config.mlp_size, f"{mlp}.up_proj": config.mlp_size}
        if self.is_fused:
            qkv, gate_up = {f"{attention}.qkv_proj": sum(qkv.values())}, {f"{mlp}.gate_up_proj": 2 * config.mlp_size}
        qk_norms = None
        if self.qk_norm:
            qk_norms = norm(f"{attention}.q_norm", spec.head_dim), norm(f"{attention}.k_norm", spec.head_dim)
        return Layer(
            attention_norm=norm(f"{prefix}.input_layernorm", hidden),
            qkv=reader.linear(qkv, qkv_inputs or hidden, bias=self.qkv_bias),
            qk_norms=qk_norms,
            output=reader.linear({f"{attention}.o_proj": hidden}, query_size, bias=self.output_bias),
            mlp_norm=norm(f"{prefix}.{self.mlp_norm_name}", hidden),
            gate_up=reader.linear(gate_up, hidden, bias=self.mlp_bias, gated=True),
            down=reader.linear({f"{mlp}.down_proj": hidden}, config.mlp_size, bias=self.mlp_bias),
        )


class Llama(LlamaLike):
    model_type, architecture = "llama", "LlamaForCausalLM"
    only: ClassVar[Mapping[str, tuple[object, ...]]] = {"sliding_window": (None,)}

    def __init__(self, source: Any, max_context: int | None = None) -> None:
        super().__init__(source, max_context)
        self.qkv_bias = self.output_bias = source.attention_bias
        self.mlp_bias = source.mlp_bias
