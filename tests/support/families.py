"""Settings for a tiny model of each family that is more than Llama's layer under another name."""

import random

from tests.support.models import uniform

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
SMALL_DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def long_rope(pairs, **more):
    factors = {
        name: (1 + uniform(n, pairs).abs() * n).tolist() for n, name in ((1, "short_factor"), (9, "long_factor"))
    }
    return {"original_max_position_embeddings": 480, "rope_parameters": {"rope_type": "longrope", **factors, **more}}


def family_settings(name, seed=0):
    """In a random shape. Every window is shorter than 40 tokens."""
    draw = random.Random(seed).choice
    kv_heads = draw([1, 2, 3])
    group = draw([1, 3])
    head_dim = draw([24, 40])
    shape = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "head_dim": head_dim}
    shape |= {"hidden_size": kv_heads * group * head_dim, "intermediate_size": draw([37, 90]), "pad_token_id": None}
    window = draw([5, 16, 37])
    kinds = ["sliding_attention", "full_attention"]
    gemma = {"family": "gemma3_text", "sliding_window": window, "layer_types": kinds, "query_pre_attn_scalar": 90}
    stretched = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    ministral = {"family": "ministral3", "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}
    shared = {"num_hidden_layers": 4, "layer_types": kinds * 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    gemma4 = {"family": "gemma4_text", "sliding_window": window, "layer_types": kinds, "global_head_dim": head_dim + 16}
    gemma4 |= {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 20}
    count = draw([3, 7, 19])
    per_row = draw([1, 2, 3])
    width = draw([21, 50])
    experts = {"num_experts": count, "num_experts_per_tok": per_row, "moe_intermediate_size": width}
    large = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    large |= {"enable_moe_block": True, "num_experts": count, "top_k_experts": per_row, "moe_intermediate_size": width}
    lfm2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": draw([2, 3, 4])}
    lfm2 |= {"conv_bias": bool(seed % 2), "block_multiple_of": 8}
    qwen3_5 = {"family": "qwen3_5_text", "num_hidden_layers": 3, "linear_conv_kernel_dim": draw([3, 4])}
    qwen3_5 |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    qwen3_5 |= {"linear_num_key_heads": kv_heads, "linear_num_value_heads": kv_heads * draw([1, 3])}
    qwen3_5 |= {"linear_key_head_dim": draw([9, 16]), "linear_value_head_dim": draw([11, 70])}
    return (
        shape
        | {
            "phi3": {"family": "phi3", "sliding_window": window},
            "phi4": {"family": "phi3", **long_rope(head_dim * 3 // 8, rope_theta=1e4, partial_rotary_factor=0.75)},
            "smollm3": {
                "family": "smollm3",
                "no_rope_layers": [1, 0],
                "use_sliding_window": True,
                "sliding_window": window,
            },
            "ministral3": ministral | {"within": "mistral3", "tie_word_embeddings": True},
            "mistral3": {"family": "mistral", "within": "mistral3", "sliding_window": None},
            "gemma3_text": gemma,
            "gemma3": gemma | {"within": "gemma3", "rope_parameters": {"full_attention": stretched}},
            "mistral": {"family": "mistral", "sliding_window": window},
            "gemma4_text": gemma4 | shared,
            "gemma4": gemma4 | large | {"within": "gemma4", "use_bidirectional_attention": "vision", "pad_token_id": 0},
            "qwen3_moe": experts
            | {"family": "qwen3_moe", "norm_topk_prob": seed != 1, "mlp_only_layers": [0] * (seed == 2)},
            "mixtral": {"family": "mixtral", "num_local_experts": count, "num_experts_per_tok": per_row},
            "lfm2": lfm2 | {"family": "lfm2"},
            "lfm2_moe": lfm2 | experts | {"family": "lfm2_moe", "num_dense_layers": 1, "routed_scaling_factor": 1.5},
            "qwen3_5_text": qwen3_5,
            "qwen3_5": qwen3_5 | {"within": "qwen3_5"},
        }[name]
    )


TEXT_FAMILIES = (
    *("phi3", "phi4", "smollm3", "ministral3", "mistral", "gemma3_text", "gemma4_text", "gemma4"),
    *("qwen3_moe", "mixtral", "lfm2", "lfm2_moe", "qwen3_5_text"),
)
FAMILIES = *TEXT_FAMILIES, "mistral3", "gemma3", "qwen3_5"
WITH_OWN_KERNELS = "phi4", "ministral3", "gemma4_text", "gemma4", "qwen3_moe", "lfm2_moe", "qwen3_5_text"
