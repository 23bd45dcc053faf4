"""Reads a LoRA adapter as peft writes it, and lays it out for a model. What we do not serve is refused by name."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftlane_runtime.adapters import AdapterPool, Lines
from draftlane_runtime.backend.adapters import (
    DTYPE_CODES,
    ENTRY,
    INPUT_UNIT,
    LINE_BYTES,
    RANK_UNIT,
    Source,
    cut_into_strips,
)
from draftlane_runtime.backend.interface import round_up
from draftlane_runtime.errors import ModelError
from draftlane_runtime.models import multimodal

_READ = "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"
# These describe the adapter, matter only in training, or say which layers have tensors. Any other setting must be off,
# since each of peft's variants has one, and new ones keep coming.
_HARMLESS = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "qalora_group_size", "megatron_core", "megatron_config", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
)
_ONLY: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others also change the base's weights
}
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_PATTERN_SECONDS = 0.1
_EXPONENTS = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F800000}


class _Layer(NamedTuple):
    a: NDArray[Any]  # the bits of [rank, inputs]
    b: NDArray[Any]  # and of [outputs, rank]
    dtype: torch.dtype
    scale: float


def read_adapter(config: bytes, file: Path, pool: AdapterPool) -> list[Lines]:
    """Returns each rank's share of the adapter. All have the same number of lines."""
    settings = _Settings(config)
    shapes = {
        _place_of(name): (width, source.inputs)
        for source in pool.sources_by_rank[0]
        for name, width in zip(source.names, source.widths, strict=True)
    }
    layers = {}
    for name, pair in _read_pairs(file).items():
        place = _place_of(name)
        if place not in shapes or place in layers:
            raise ModelError(f"it adapts {name}, which is not one of this model's attention or dense MLP layers")
        layers[place] = _checked_layer(name, pair, shapes[place], settings, pool.max_rank)
    shares = [_lay_out(layers, sources, pool.entry_lines) for sources in pool.sources_by_rank]
    size = max(sum(each.nbytes for each in pieces) for pieces in shares)
    return [_joined(pieces, size) for pieces in shares]


class _Settings:
    def __init__(self, config: bytes) -> None:
        try:
            given = json.loads(config)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"its config is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ModelError("its config is not a JSON object")
        for name, value in sorted(given.items(), key=lambda item: item[0] != "peft_type"):
            if value and name not in (*_READ, *_HARMLESS) and value not in _ONLY.get(name, ()):
                shown = "" if isinstance(value, dict | list) else f" = {value!r}"
                raise ModelError(f"its setting {name}{shown} is not supported")
        self._given = given
        self._compile = cache(lambda key: regex.compile(rf"(.*\.)?({key})$"))
        self.base = given.get("base_model_name_or_path") or "another model"

    def rank_of(self, layer: str) -> float:
        return self._number(layer, "rank_pattern", "r")

    def scale_of(self, layer: str, rank: int) -> float:
        alpha = self._number(layer, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self._given.get("use_rslora") else rank)

    def _number(self, layer: str, pattern: str, default: str) -> float:
        """The value of the pattern's first key that matches the end of the layer's name, as in peft."""
        by_key = self._given.get(pattern) or {}
        if not isinstance(by_key, dict):
            raise ModelError(f"its {pattern} is not a JSON object")
        try:
            matches = (key for key in by_key if self._compile(key).match(layer, timeout=_PATTERN_SECONDS))
            key = next(matches, None)
        except (regex.error, TimeoutError) as error:
            raise ModelError(f"a key of its {pattern} is not a usable regular expression: {error}") from None
        value = self._given.get(default) if key is None else by_key[key]
        if not isinstance(value, int | float) or not abs(value) < 1e30:
            raise ModelError(f"its {default if key is None else pattern} gives {value!r}, which is not a number")
        return value


def _place_of(name: str) -> str:
    """A layer's name from its number on. What comes before differs between a checkpoint and transformers' modules."""
    numbered = re.search(r"\.(\d+\..+)", name)
    return numbered[1] if numbered else name.rpartition(".")[2]


def _read_pairs(file: Path) -> Mapping[str, Mapping[str, Tensor]]:
    """By layer, its A and its B. Those of a multimodal model's encoders are left out, as the encoders are."""
    pairs = defaultdict[str, dict[str, Tensor]](dict)
    try:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                if not (parts := _TENSOR_NAME.fullmatch(name)):
                    raise ModelError(f"it holds {name}, which is neither a lora_A nor a lora_B")
                if multimodal.text_tensors({parts[1]: None}):
                    pairs[parts[1]][parts[2]] = tensors.get_tensor(name)
    except SafetensorError as error:
        raise ModelError(f"its weights are not a whole safetensors file: {error}") from None
    if not pairs:
        raise ModelError("it adapts no layer of a text model")
    return pairs


def _checked_layer(
    name: str, pair: Mapping[str, Tensor], shape: tuple[int, int], settings: _Settings, max_rank: int
) -> _Layer:
    if len(pair) < 2 or any(each.dim() != 2 for each in pair.values()):
        raise ModelError(f"it lacks a matrix lora_A or lora_B for {name}")
    a = pair["A"]
    b = pair["B"]
    if (len(b), a.shape[1]) != shape:
        raise ModelError(
            f"it was made for {settings.base}, whose {name} has the shape {(len(b), a.shape[1])}, and not {shape}"
        )
    rank = len(a)
    if not 0 < rank == b.shape[1] == settings.rank_of(name):
        raise ModelError(f"its matrices for {name} do not have the rank {settings.rank_of(name)} of its config")
    if rank > max_rank:
        raise ModelError(f"its rank for {name} is {rank}, and the target's --max-lora-rank is {max_rank}")
    if a.dtype != b.dtype or a.dtype not in DTYPE_CODES:
        raise ModelError(f"its matrices for {name} are {a.dtype} and {b.dtype}, and not both bf16, fp16 or fp32")
    # From here on they are NumPy's. torch would wake its threads, which then spin on the cores that the passes use.
    a_bits, b_bits = (each.view(torch.int32 if each.itemsize == 4 else torch.int16).numpy() for each in (a, b))
    exponent = _EXPONENTS[a.dtype]
    if any((bits & exponent == exponent).any() for bits in (a_bits, b_bits)):
        raise ModelError(f"its matrices for {name} are not finite")
    return _Layer(a_bits, b_bits, a.dtype, settings.scale_of(name, rank))


def _lay_out(layers: Mapping[str, _Layer], sources: Sequence[Source], entry_lines: int) -> list[NDArray[Any]]:
    """Returns one rank's entries, and then its matrices. Each is a whole number of lines."""
    entries = []
    matrices: list[NDArray[Any]] = []
    line = entry_lines
    for source in sources:
        strips, outputs = cut_into_strips(source)
        for index, name in enumerate(source.names):
            if not (layer := layers.get(_place_of(name))):
                entries.append(bytes(ENTRY.size))
                continue
            rank = round_up(len(layer.a), RANK_UNIT)
            a = np.pad(layer.a, [(0, rank - len(layer.a)), (0, -source.inputs % INPUT_UNIT)])
            a = a.reshape(rank // RANK_UNIT, RANK_UNIT, -1, INPUT_UNIT).swapaxes(1, 2)
            b = np.pad(layer.b, [(0, 1), (0, rank - len(layer.a))])  # so that output -1 is a row of zeros
            b = b[outputs[strips[:, 0] == index]].swapaxes(1, 2)
            b_line = line + a.nbytes // LINE_BYTES
            entries.append(ENTRY.pack(line, b_line, rank, DTYPE_CODES[layer.dtype], layer.scale))
            matrices += a, b
            line = b_line + b.nbytes // LINE_BYTES
    return [np.frombuffer(b"".join(entries).ljust(entry_lines * LINE_BYTES, b"\0"), np.uint8), *matrices]


def _joined(pieces: Sequence[NDArray[Any]], size: int) -> Lines:
    joined = np.zeros(size, np.uint8)
    start = 0
    for piece in pieces:
        joined[start : start + piece.nbytes].view(piece.dtype).reshape(piece.shape)[...] = piece
        start += piece.nbytes
    return joined.reshape(-1, LINE_BYTES)
