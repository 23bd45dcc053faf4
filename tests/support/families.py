"""Settings for a tiny model of each family that is more than Llama's layer under another name."""

import random

from tests.support.models import uniform

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}


def long_rope(pairs, **more):
    factors = {
        name: (1 + uniform(n, pairs).abs() * n).tolist() for n, name in ((1, "short_factor"), (9, "long_factor"))
    }
    return {"original_max_position_embeddings": 64, "rope_parameters": {"rope_type": "longrope", **factors, **more}}


def family_settings(name, seed=0):
    """In a random shape. Every window is shorter than 40 tokens."""
    draw = random.Random(seed).choice
    kv_heads, group, head_dim = draw([1, 2, 3]), draw([1, 3]), draw([24, 40])
    shape = {"num_key_value_heads": kv_heads, "num_attention_heads": kv_heads * group, "head_dim": head_dim}
    shape |= {"hidden_size": kv_heads * group * head_dim, "intermediate_size": draw([37, 90]), "pad_token_id": None}
    window, kinds = draw([5, 16, 37]), ["sliding_attention", "full_attention"]
    gemma = {"family": "gemma3_text", "sliding_window": window, "layer_types": kinds, "query_pre_attn_scalar": 90}
    stretched = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    ministral = {"family": "ministral3", "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}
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
        }[name]
    )


FAMILIES = "phi3", "phi4", "smollm3", "ministral3", "mistral3", "gemma3_text", "gemma3"
WITH_OWN_KERNELS = "phi4", "ministral3", "gemma3_text"
