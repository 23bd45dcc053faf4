"""The memory that a model will take, from its config alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from draftlane_runtime.backend.group import Group, Shares
from draftlane_runtime.backend.interface import Matrix, Norm, round_up
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.cache.spec import longest_window, pages_in
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.loading.sizing import bytes_a_page
from draftlane_runtime.models.interface import Family, ModelConfig
from draftlane_runtime.models.shares import most_ranks, own_config

_SCALE_BITS = 0.125  # a weight's share of a 16-bit scale, in the usual group of 128
_USABLE_SHARE = 0.9  # of a device. The rest is for activations, graphs and the driver
_WHOLE = "embed_tokens", "embed_tokens_per_layer", "lm_head", "wte", "wpe"  # which published formats leave as they are


class _Counter:
    """A WeightReader that has no tensors, and adds up those that it is asked for."""

    def __init__(self, layer_bits: float, whole_bits: float) -> None:
        self.bits = 0.0
        self._layer_bits = layer_bits
        self._whole_bits = whole_bits
        self.group = Group()

    def has(self, name: str) -> bool:
        return False

    def discard(self, *prefixes: str) -> None:
        pass

    def tensor(self, name: str, *shape: int) -> Tensor:
        return torch.zeros(shape)

    def place(self, values: Tensor) -> Tensor:
        return values

    def norm(self, name: str, width: int, *, bias: bool = False) -> Norm:
        return Norm(torch.zeros(width))

    def experts(
        self, name: str, parts: Sequence[str], count: int, *, hidden: int, width: int
    ) -> tuple[Sequence[Matrix], Sequence[Matrix]]:
        return [self.linear({name: 2 * width * count}, hidden)], [self.linear({name: hidden * count}, width)]

    def linear(self, outputs: dict[str, int], inputs: int, **_: object) -> Matrix:
        for name, width in outputs.items():
            self.bits += width * inputs * (self._whole_bits if name.endswith(_WHOLE) else self._layer_bits)
        return Matrix(torch.empty(0), torch.float32)

    def transposed(self, name: str, outputs: int, inputs: int, rows: Sequence[range] = ()) -> Matrix:
        return self.linear({name: outputs}, inputs)


def weight_bytes(family: Family, raw_config: Mapping[str, Any], *, int8: bool) -> int:
    stored_bits = 16 if {raw_config.get("dtype"), raw_config.get("torch_dtype")} & {"bfloat16", "float16"} else 32
    whole_bits = 8 + _SCALE_BITS if int8 else stored_bits
    format_ = read_format(raw_config)
    family.load(counter := _Counter(format_.bits + _SCALE_BITS if format_ else whole_bits, whole_bits))
    return int(counter.bits / 8)


def cache_bytes(config: ModelConfig, max_context: int, cache_dtype: str, *, gpu: bool) -> tuple[int, int]:
    """The cache's bytes for each token of a lane, and the most that the lane's window pages add to that."""

    def page_shape(kv_heads: int, head_dim: int) -> tuple[int, ...]:
        """A head is padded to a multiple of 16, and on a GPU to a power of two."""
        width = round_up(head_dim, 16)
        return kv_heads, 2, PAGE_TOKENS, 1 << (width - 1).bit_length() if gpu else width

    window = longest_window(config.cache_specs, max_context)
    whole, windowed = bytes_a_page(config, window, page_shape, cache_dtype)
    return whole // PAGE_TOKENS, windowed * pages_in(window)


def devices_needed(
    config: ModelConfig, weights: int, max_context: int, cache_dtype: str, device_bytes: int
) -> int | None:
    """The fewest GPUs that hold the weights and one lane of the whole context. None if no tensor-parallel size does."""

    def taken(rank: int, size: int) -> int:
        token, window = cache_bytes(own_config(config, Shares(rank, size)), max_context, cache_dtype, gpu=True)
        return weights // size + token * max_context + window

    sizes = range(1, most_ranks(config) + 1)
    room = _USABLE_SHARE * device_bytes
    return next((size for size in sizes if all(taken(rank, size) <= room for rank in range(size))), None)
