"""An untrained DSpark head, in the format of `speculators`."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from draftlane_proto.fusion import Fusion
from draftlane_runtime.backend.interface import round_up
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.target_tables import EMBEDDING, OUTPUT, TargetTables

_TAP_DEPTHS = 0.375, 0.75, 1.0  # as shares of the target's layers
_ATTENTION_SHARE = 0.53  # of the target's width, like the next
_MLP_SHARE = 1.6
_MARKOV_RANK = 128
_EPSILON = 1e-5
_ROPE_THETA = 10_000.0
_FIRST_LOGIT_SIZE = 2.0
# Attention starts out aimed at the latest feature, which a head would otherwise spend many steps finding. Its heads
# look this far back in turn, since that feature lies further behind each slot. With 0, a head is not aimed.
_AIMS = 1, 2, 1, 3, 1, 2, 1, 0
_AIMING_SHARE = 0.44  # of the rotary pairs, fastest first
_AIMING_BIAS = 3.0
_ATTENTION_GAIN = 2.0  # of queries and of keys, so that one position can stand out from its neighbours


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    layers: int = 1
    block_size: int = 4
    draft_vocabulary: int = 6144


def fusion_for(target: TargetTables) -> Fusion:
    """Chooses the taps. vLLM has no name for the first layer's input, and reads the last tap before its norm."""
    num_layers = target.shape.num_hidden_layers
    taps = {min(num_layers - 1, max(1, round(depth * num_layers))) for depth in _TAP_DEPTHS}
    return Fusion(hidden_size=target.shape.hidden_size, num_layers=num_layers, taps=tuple(sorted(taps)))


def new_head(
    target: TargetTables, shape: HeadShape, *, token_mass: Tensor, tap_scales: Tensor
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns its config and its tensors. It proposes only the tokens with the most mass in the target's replies."""
    torch.manual_seed(0)
    tables = {name: read() for name, read in target.read().items()}
    if not all(each.is_floating_point() and each.element_size() > 1 for each in tables.values()):
        raise ModelError(
            "the embedding or the output matrix of --target-model is quantized, and a head needs them whole"
        )
    whole, width = tables[EMBEDDING].shape
    # Among tokens that no reply has had, those with low ids are the common ones.
    ranks = token_mass.double() - torch.arange(whole) * 1e-12
    kept = ranks.topk(min(whole, shape.draft_vocabulary)).indices.sort().values
    rarest = ranks.argsort()[: whole // 16]
    mask_token = int(rarest[tables[EMBEDDING][rarest].float().norm(dim=1).argmax()])  # padding may have rows of zeros
    config = _config(target, shape, draft_vocabulary=len(kept), mask_token=mask_token)
    rank = config["markov_rank"]
    output = tables[OUTPUT][kept]

    # With so little text, tokens that it never sees must start out near those that it does.
    components = torch.pca_lowrank(tables[EMBEDDING].float(), rank)[0]
    tensors = {
        "fc.weight": _matrix(width, len(tap_scales)) * tap_scales,
        "hidden_norm.weight": torch.ones(width),
        "norm.weight": torch.ones(width) * _FIRST_LOGIT_SIZE / output.float().norm(dim=1).mean(),
        "markov_head.markov_w1.weight": components / components.std(),
        "markov_head.markov_w2.weight": torch.zeros(len(kept), rank),
        "confidence_head.proj.weight": torch.zeros(1, width + rank),
        "confidence_head.proj.bias": torch.zeros(1),
        OUTPUT: output,
    }
    for index in range(shape.layers):
        layer = _layer(config["transformer_layer_config"])
        tensors |= {f"layers.{index}.{name}": each for name, each in layer.items()}
    if len(kept) < whole:
        tensors["d2t"] = kept - torch.arange(len(kept))
    return config, tensors


def _matrix(outputs: int, inputs: int) -> Tensor:
    return torch.empty(outputs, inputs).uniform_(-1, 1).mul_(inputs**-0.5)


def _layer(config: dict[str, Any]) -> dict[str, Tensor]:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    head_dim = config["head_dim"]
    heads = config["num_attention_heads"]
    aims = torch.tensor(list(islice(cycle(_AIMS), heads)))
    is_aimed = aims[:, None] > 0
    return {
        "input_layernorm.weight": torch.ones(width),
        "self_attn.q_proj.weight": _matrix(heads * head_dim, width),
        "self_attn.q_proj.bias": (_turned_by(-aims, head_dim) * is_aimed).flatten(),
        "self_attn.k_proj.weight": _matrix(heads * head_dim, width),
        "self_attn.k_proj.bias": (_turned_by(torch.zeros(heads), head_dim) * is_aimed).flatten(),
        "self_attn.v_proj.weight": _matrix(heads * head_dim, width),
        "self_attn.v_proj.bias": torch.zeros(heads * head_dim),
        "self_attn.o_proj.weight": _matrix(width, heads * head_dim),
        "self_attn.o_proj.bias": torch.zeros(width),
        "self_attn.q_norm.weight": torch.full((head_dim,), _ATTENTION_GAIN),
        "self_attn.k_norm.weight": torch.full((head_dim,), _ATTENTION_GAIN),
        "post_attention_layernorm.weight": torch.ones(width),
        "mlp.gate_proj.weight": _matrix(inner, width),
        "mlp.up_proj.weight": _matrix(inner, width),
        "mlp.down_proj.weight": _matrix(width, inner),
    }


def _turned_by(positions: Tensor, head_dim: int) -> Tensor:
    """One vector, as the rope would turn it for each head's number of positions."""
    pairs = torch.arange(head_dim // 2)
    angles = positions[:, None] / _ROPE_THETA ** (pairs / len(pairs))
    sizes = _AIMING_BIAS * (pairs < round(_AIMING_SHARE * len(pairs)))
    return torch.cat([sizes * angles.cos(), sizes * angles.sin()], 1)


def _config(target: TargetTables, shape: HeadShape, *, draft_vocabulary: int, mask_token: int) -> dict[str, Any]:
    """It states every setting, since vLLM's defaults for some are not those of `speculators`."""
    width = target.shape.hidden_size
    head_dim = 128 if width >= 2048 else 64
    heads = max(2, round(_ATTENTION_SHARE * width / head_dim))
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": shape.block_size}],
            "verifier": {
                "name_or_path": target.checkpoint.name,
                "architectures": target.checkpoint.raw_config.get("architectures") or [],
            },
        },
        "transformer_layer_config": {
            "model_type": "qwen3",
            "hidden_size": width,
            "vocab_size": target.shape.vocab_size,
            "max_position_embeddings": target.shape.max_position_embeddings,
            "num_hidden_layers": shape.layers,
            "intermediate_size": round_up(int(_MLP_SHARE * width), 64),
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": head_dim,
            "attention_bias": True,
            "rms_norm_eps": _EPSILON,
            "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
        },
        "aux_hidden_state_layer_ids": list(fusion_for(target).taps),
        "draft_vocab_size": draft_vocabulary,
        "block_size": shape.block_size,
        "mask_token_id": mask_token,
        "sample_from_anchor": True,
        "sliding_window_non_causal": True,
        "markov_rank": min(_MARKOV_RANK, width // 2),
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
