"""Reads a checkpoint's tensors into the backend's layout, one at a time, so that loading needs little extra memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from draftlane_runtime.backend.interface import WEIGHT_DTYPES, Backend, Matrix, Norm
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.models.registry import ModelConfig

_BUFFERS = "rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"  # constants that older checkpoints store


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix  # up alone, in a model with no gate
    down: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    digests: dict[str, str]  # by name, each tensor's dtype, shape and a hash of its bytes
    positions: Matrix | None = None


class _Reader:
    def __init__(self, files: Sequence[Path], backend: Backend, progress: Progress, int8: bool) -> None:
        self.unread: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                self.unread |= dict.fromkeys(tensors.keys(), file)
        self.digests: dict[str, str] = {}
        self._backend, self._int8 = backend, int8
        self._progress = progress
        self._read_bytes, self._total_bytes = 0, sum(file.stat().st_size for file in files)

    def tensor(self, name: str, *shape: int) -> Tensor:
        if name not in self.unread:
            raise ModelError(f"its weights have no tensor {name}")
        # Opened anew for each tensor: pages read through a mapping count as our memory until it is closed.
        with safe_open(self.unread.pop(name), "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.dtype not in WEIGHT_DTYPES:
            raise ModelError(f"tensor {name} is {tensor.dtype}; only bfloat16, float16 and float32 are supported")
        if tensor.shape != shape:
            raise ModelError(f"tensor {name} has shape {tuple(tensor.shape)}, where the config implies {shape}")
        self.digests[name] = (
            f"{tensor.dtype} {shape} {xxhash.xxh3_128_hexdigest(tensor.view(torch.uint8).numpy().data)}"
        )
        self._read_bytes += tensor.nbytes
        self._progress("loading", self._read_bytes, self._total_bytes)
        return tensor

    def norm(self, name: str, width: int, *, bias: bool = False) -> Norm:
        parts = ("weight", "bias") if bias else ("weight",)
        return Norm(*(self._backend.vector(self.tensor(f"{name}.{part}", width).float()) for part in parts))

    def transposed(self, name: str, outputs: int, inputs: int) -> Matrix:
        """A linear layer as GPT-2 stores it."""
        weight, bias = self.tensor(f"{name}.weight", inputs, outputs), self.tensor(f"{name}.bias", outputs)
        return self._backend.pack(weight.T, bias, int8=self._int8)

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        """Packs the named layers, which share their input, as one matrix."""
        weights = [self.tensor(f"{name}.weight", width, inputs) for name, width in outputs.items()]
        biases = torch.cat([self.tensor(f"{name}.bias", width) for name, width in outputs.items()]) if bias else None
        return self._backend.pack(
            torch.cat(weights) if len(weights) > 1 else weights[0], biases, gated=gated, int8=self._int8
        )


def load_weights(
    files: Sequence[Path], config: ModelConfig, backend: Backend, progress: Progress, *, int8: bool
) -> Weights:
    reader = _Reader(files, backend, progress, int8)
    root = "model." if not config.gpt2 else "" if "wte.weight" in reader.unread else "transformer."
    table, final, stack = ("wte", "ln_f", "h") if config.gpt2 else ("embed_tokens", "norm", "layers")
    stored_as = root + table
    if config.tied_embeddings and f"{stored_as}.weight" not in reader.unread and "lm_head.weight" in reader.unread:
        stored_as = "lm_head"  # of two tied tensors, a checkpoint may keep either
    embedding = head = reader.linear({stored_as: config.vocabulary_size}, config.hidden_size)
    if not config.tied_embeddings or "lm_head.weight" in reader.unread:
        # Like transformers, prefer a stored head to the config's word that it is tied.
        head = reader.linear({"lm_head": config.vocabulary_size}, config.hidden_size)
    positions = reader.linear({f"{root}wpe": config.max_context}, config.hidden_size) if config.gpt2 else None
    load_layer = _load_gpt2_layer if config.gpt2 else _load_layer
    layers = tuple(load_layer(reader, config, f"{root}{stack}.{index}") for index in range(len(config.windows)))
    final_norm = reader.norm(root + final, config.hidden_size, bias=config.gpt2)
    if unused := [name for name in reader.unread if not name.endswith(_BUFFERS)]:
        raise ModelError(f"its weights hold {min(unused)}, which this architecture does not use")
    return Weights(embedding, layers, final_norm, head, reader.digests, positions)


def _load_gpt2_layer(reader: _Reader, config: ModelConfig, prefix: str) -> Layer:
    hidden = config.hidden_size
    return Layer(
        attention_norm=reader.norm(f"{prefix}.ln_1", hidden, bias=True),
        qkv=reader.transposed(f"{prefix}.attn.c_attn", 3 * hidden, hidden),
        qk_norms=None,
        output=reader.transposed(f"{prefix}.attn.c_proj", hidden, hidden),
        mlp_norm=reader.norm(f"{prefix}.ln_2", hidden, bias=True),
        gate_up=reader.transposed(f"{prefix}.mlp.c_fc", config.mlp_size, hidden),
        down=reader.transposed(f"{prefix}.mlp.c_proj", hidden, config.mlp_size),
    )


def _load_layer(reader: _Reader, config: ModelConfig, prefix: str) -> Layer:
    attention, mlp, hidden = f"{prefix}.self_attn", f"{prefix}.mlp", config.hidden_size
    query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = {f"{attention}.q_proj": query_size, f"{attention}.k_proj": kv_size, f"{attention}.v_proj": kv_size}
    gate_up = {f"{mlp}.gate_proj": config.mlp_size, f"{mlp}.up_proj": config.mlp_size}
    qk_norms = None
    if config.qk_norm:
        qk_norms = (
            reader.norm(f"{attention}.q_norm", config.head_dim),
            reader.norm(f"{attention}.k_norm", config.head_dim),
        )
    return Layer(
        attention_norm=reader.norm(f"{prefix}.input_layernorm", hidden),
        qkv=reader.linear(qkv, hidden, bias=config.qkv_bias),
        qk_norms=qk_norms,
        output=reader.linear({f"{attention}.o_proj": hidden}, query_size, bias=config.output_bias),
        mlp_norm=reader.norm(f"{prefix}.post_attention_layernorm", hidden),
        gate_up=reader.linear(gate_up, hidden, bias=config.mlp_bias, gated=True),
        down=reader.linear({f"{mlp}.down_proj": hidden}, config.mlp_size, bias=config.mlp_bias),
    )
