"""The decoder's shape, read from a transformers config. What we do not implement is refused by name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.rope import Rope, read_rope

_ARCHITECTURES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}

# Settings that change the arithmetic, and the only values of each that we implement.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (None,),
    "auto_map": (None,),
    "is_causal": (None, True),
    "rope_interleaved": (None, False),
    "partial_rotary_factor": (None, 1),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "attention_chunk_size": (None,),
    "dual_chunk_attention_config": (None,),
    "per_layer_config": (None, {}),
    "use_mrope": (None, False),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (None, False),
    "add_cross_attention": (None, False),
}


@dataclass(frozen=True)
class ModelConfig:
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window, or None for full attention
    norm_epsilon: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    max_context: int
    scaled_context: int = 0  # what linear rope scaling reaches, if the config's length is from before the scaling
    gpt2: bool = False  # layer norms, learnt positions, and GELU in place of a gate


def read_config(folder: Path) -> ModelConfig:
    raw, _ = PreTrainedConfig.get_config_dict(folder)
    _refuse_unsupported(raw)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if (family := config.model_type) == "gpt2":
        return _read_gpt2(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if head_dim % 2 or config.num_attention_heads % config.num_key_value_heads:
        raise ModelError("head_dim must be even, and num_key_value_heads must divide num_attention_heads")
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    rope, length = dict(config.rope_parameters), config.max_position_embeddings
    if rope.get("rope_type") == "yarn":
        # Model cards say to add YaRN and leave the length as it is. Other configs give both lengths and no factor.
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or length / original
        length = max(length, int(original * rope["factor"]))
    return ModelConfig(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_read_windows(config),
        norm_epsilon=config.rms_norm_eps,
        rope=read_rope(rope, head_dim),
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        max_context=length,
        scaled_context=int(length * rope["factor"]) if rope.get("rope_type") == "linear" else 0,
    )


def _read_gpt2(config: Any) -> ModelConfig:
    head_dim, rest = divmod(config.n_embd, config.n_head)
    if rest or head_dim % 2:
        raise ModelError("n_embd must be an even multiple of n_head")
    return ModelConfig(
        vocabulary_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        windows=(None,) * config.n_layer,
        norm_epsilon=config.layer_norm_epsilon,
        rope=Rope((0.0,) * (head_dim // 2)),  # a turn by nothing changes no value
        tied_embeddings=config.tie_word_embeddings,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        qk_norm=False,
        max_context=config.n_positions,
        gpt2=True,
    )


def _refuse_unsupported(raw: dict[str, Any]) -> None:
    family = raw.get("model_type")
    architectures = raw.get("architectures") or [_ARCHITECTURES.get(str(family), family)]
    if family not in _ARCHITECTURES or _ARCHITECTURES[family] not in architectures:
        supported = ", ".join(_ARCHITECTURES.values())
        raise ModelError(f"architecture {architectures[0]} ({family}) is not supported (supported: {supported})")
    for name, allowed in _ONLY.items():
        if name in raw and raw[name] not in allowed:
            value = "" if isinstance(raw[name], dict) else f" = {raw[name]!r}"
            raise ModelError(f"config setting {name}{value} is not supported")
    if family == "llama" and raw.get("sliding_window") is not None:
        raise ModelError("config setting sliding_window is not supported for llama")


def _read_windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    by_kind = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - set(by_kind):
        raise ModelError(f"layer_types entry {min(unknown)!r} is not supported")
    return tuple(by_kind[kind] for kind in kinds)
