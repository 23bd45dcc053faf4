"""The memory that a model will take, from its config alone."""

from collections.abc import Mapping
from typing import Any

import torch

from draftlane_runtime.backend.interface import Matrix, Norm, round_up
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.loading.sizing import CACHE_DTYPES
from draftlane_runtime.models.interface import Family, ModelConfig

_SCALE_BITS = 0.125  # a weight's share of a 16-bit scale, in the usual group of 128
_WHOLE = "embed_tokens", "lm_head", "wte", "wpe"  # which published formats leave as they are


class _Counter:
    """A WeightReader that has no tensors, and adds up those that it is asked for."""

    def __init__(self, layer_bits: float, whole_bits: float) -> None:
        self.bits, self._layer_bits, self._whole_bits = 0.0, layer_bits, whole_bits

    def has(self, name: str) -> bool:
        return False

    def norm(self, name: str, width: int, *, bias: bool = False) -> Norm:
        return Norm(torch.empty(0))

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Matrix:
        for name, width in outputs.items():
            self.bits += width * inputs * (self._whole_bits if name.endswith(_WHOLE) else self._layer_bits)
        return Matrix(torch.empty(0), torch.float32)

    def transposed(self, name: str, outputs: int, inputs: int) -> Matrix:
        return self.linear({name: outputs}, inputs)


def weight_bytes(family: Family, raw_config: Mapping[str, Any], *, int8: bool) -> int:
    stored_bits = 16 if {raw_config.get("dtype"), raw_config.get("torch_dtype")} & {"bfloat16", "float16"} else 32
    whole_bits, format_ = 8 + _SCALE_BITS if int8 else stored_bits, read_format(raw_config)
    family.load(counter := _Counter(format_.bits + _SCALE_BITS if format_ else whole_bits, whole_bits))
    return int(counter.bits / 8)


def token_bytes(config: ModelConfig, cache_dtype: str, *, gpu: bool) -> int:
    """Of the cache. A head is padded to a multiple of 16, and on a GPU to a power of two."""
    widths = [(spec.kv_heads, round_up(spec.head_dim, 16)) for spec in config.cache_specs]
    elements = sum(heads * (1 << (width - 1).bit_length() if gpu else width) for heads, width in widths)
    return 2 * elements * CACHE_DTYPES[cache_dtype].itemsize
