"""A DSpark head of one layer, with the tensor names and the config of the `speculators` format."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

TAPS = 12, 24, 31  # the layers whose inputs it reads
BLOCK = 4
DRAFT_VOCABULARY = 6144
_HEADS = 8
_KV_HEADS = 4
_HEAD_DIM = 64
_MLP = 1536
_RANK = 128
_MASK_TOKEN = 3  # the target's replies never hold that token
_EPSILON = 1e-5
_ROPE_THETA = 10_000.0


def _linears(**shapes: tuple[int, int]) -> dict[str, nn.Module]:
    return {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}


class Head(nn.Module):
    def __init__(self, target: Any, kept_tokens: Tensor, tap_scales: Tensor) -> None:
        """It proposes only `kept_tokens`. Taps are multiplied by `tap_scales`, which `save` moves into the fusion."""
        super().__init__()
        self._target_config = target.config
        width = target.config.hidden_size
        self.embedding = target.model.embed_tokens.weight.data
        self.output = target.lm_head.weight.data[kept_tokens]
        self.kept_tokens = kept_tokens
        self.tap_scales = tap_scales
        queries = _HEADS * _HEAD_DIM
        keys = _KV_HEADS * _HEAD_DIM
        self.fc = nn.Linear(len(TAPS) * width, width, bias=False)
        self.hidden_norm, self.norm, input_norm, mlp_norm = (nn.RMSNorm(width, _EPSILON) for _ in range(4))
        attention = _linears(q_proj=(width, queries), k_proj=(width, keys), v_proj=(width, keys))
        attention |= _linears(o_proj=(queries, width))
        attention |= {name: nn.RMSNorm(_HEAD_DIM, _EPSILON) for name in ("q_norm", "k_norm")}
        mlp = _linears(gate_proj=(width, _MLP), up_proj=(width, _MLP), down_proj=(_MLP, width))
        layer = {"input_layernorm": input_norm, "post_attention_layernorm": mlp_norm}
        layer_parts = {"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)}
        self.layers: Any = nn.ModuleList([nn.ModuleDict({**layer, **layer_parts})])
        markov = {"markov_w1": nn.Embedding(len(self.embedding), _RANK)} | _linears(markov_w2=(_RANK, len(self.output)))
        self.markov_head = nn.ModuleDict(markov)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(width + _RANK, 1)})

        # With so little text, tokens that it never sees must start out near those that it does.
        components = torch.pca_lowrank(self.embedding, _RANK)[0]
        markov["markov_w1"].weight = nn.Parameter(components / components.std())
        nn.init.zeros_(markov["markov_w2"].get_parameter("weight"))
        nn.init.constant_(self.norm.weight, 0.5)

    def forward(self, taps: Tensor, tokens: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """For a block at each anchor of one text, given its true tokens: [anchors, BLOCK] logits and confidences.

        Slot k predicts the token at anchor + k + 1.
        """
        layer = self.layers[0]
        attention = self.layers[0].self_attn
        positions = anchors[:, None] + torch.arange(BLOCK)
        blocks = torch.arange(len(anchors)).repeat_interleave(BLOCK)
        previous = tokens[positions.clamp(max=len(tokens) - 1)]
        hidden = self.embedding[torch.where(positions == anchors[:, None], previous, _MASK_TOKEN).flatten()]
        normed = layer.input_layernorm(hidden)
        context_positions = torch.arange(len(taps))
        sources = torch.cat([self.hidden_norm(self.fc(taps.float() * self.tap_scales)), normed])
        query = _rotated(attention.q_norm(_by_head(attention.q_proj(normed))), positions.flatten())
        key = attention.k_norm(_by_head(attention.k_proj(sources)))
        key = _rotated(key, torch.cat([context_positions, positions.flatten()]))
        seen = torch.cat([context_positions < anchors[blocks, None], blocks == blocks[:, None]], 1)
        attended = scaled_dot_product_attention(query, key, _by_head(attention.v_proj(sources)), seen, enable_gqa=True)
        hidden = hidden + attention.o_proj(attended[0].transpose(0, 1).flatten(1))
        normed = layer.post_attention_layernorm(hidden)
        hidden = hidden + layer.mlp.down_proj(silu(layer.mlp.gate_proj(normed)) * layer.mlp.up_proj(normed))
        hidden = self.norm(hidden).unflatten(0, (-1, BLOCK))
        latent = self.markov_head["markov_w1"](previous)
        confidences = self.confidence_head["proj"](torch.cat([hidden, latent], 2))[..., 0]
        return hidden @ self.output.T + self.markov_head["markov_w2"](latent), confidences

    def save(self, folder: Path, target_name: str) -> None:
        weights = self.state_dict() | {
            "fc.weight": self.fc.weight.data * self.tap_scales,
            "lm_head.weight": self.output,
        }
        kept = torch.zeros(len(self.embedding), dtype=torch.bool).index_fill(0, self.kept_tokens, True)
        vocabulary = {"d2t": self.kept_tokens - torch.arange(len(self.kept_tokens)), "t2d": kept}
        tensors = {name: weight.bfloat16().contiguous() for name, weight in weights.items()} | vocabulary
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = _config(self._target_config, target_name, TAPS)
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def _by_head(rows: Tensor) -> Tensor:
    return rows.view(1, len(rows), -1, _HEAD_DIM).transpose(1, 2)


def _rotated(heads: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None] / _ROPE_THETA ** (torch.arange(0, _HEAD_DIM, 2) / _HEAD_DIM)
    (first, second) = heads.chunk(2, -1)
    cosines = angles.cos()
    sines = angles.sin()
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


def _config(target: Any, target_name: str, taps: Sequence[int]) -> dict[str, Any]:
    layer = {name: getattr(target, name) for name in ("hidden_size", "vocab_size", "max_position_embeddings")}
    layer |= {"model_type": "qwen3", "num_hidden_layers": 1, "intermediate_size": _MLP, "rms_norm_eps": _EPSILON}
    layer |= {"num_attention_heads": _HEADS, "num_key_value_heads": _KV_HEADS, "head_dim": _HEAD_DIM}
    layer |= {"rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA}}
    return {
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": BLOCK}],
            "verifier": {"name_or_path": target_name, "architectures": target.architectures},
        },
        "transformer_layer_config": layer,
        "aux_hidden_state_layer_ids": list(taps),
        "draft_vocab_size": DRAFT_VOCABULARY,
        "block_size": BLOCK,
        "mask_token_id": _MASK_TOKEN,
        "markov_rank": _RANK,
    }
