"""Rotary frequencies. They are worked out in double precision, as torch's fp32 `pow` varies with the processor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftlane_runtime.errors import ModelError

_TYPES = "default", "linear", "llama3", "yarn"
# As in transformers, a key has no effect on a type that does not read it. One that we do not know might have.
_KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "factor"),
    *("low_freq_factor", "high_freq_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("attn_factor", "extrapolation_factor", "finetuned"),  # from other programs; transformers never reads them
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, one for each pair of dimensions
    scale: float = 1.0  # on the cosines and sines


def read_rope(parameters: Mapping[str, Any], head_dim: int) -> Rope:
    kind = parameters.get("rope_type", "default")
    if kind not in _TYPES:
        raise ModelError(f"rope type {kind!r} is not supported (supported: {', '.join(_TYPES)})")
    given = {key for key, value in parameters.items() if value is not None}
    if unknown := given - _KNOWN_KEYS:
        raise ModelError(f"rope parameter {min(unknown)!r} is not supported with rope type {kind!r}")
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ModelError("partial_rotary_factor is not supported")

    # Rounded where transformers rounds: an error here is multiplied by the position.
    powers = [_fp32(parameters["rope_theta"] ** _fp32(i / head_dim)) for i in range(0, head_dim, 2)]
    plain = [_fp32(1 / power) for power in powers]
    factor = 1.0 if kind == "default" else parameters["factor"]
    stretched, scale = [1.0] * len(plain), 1.0  # how much of each frequency is divided by `factor`
    if kind == "llama3":
        stretched = _llama3_ramp(parameters, plain)
    elif kind == "yarn":
        stretched = _yarn_ramp(parameters, head_dim)
        scale = parameters.get("attention_factor") or _yarn_scale(parameters)
    blended = (f * (1 - share) + f / factor * share for f, share in zip(plain, stretched, strict=True))
    return Rope(tuple(map(_fp32, blended)), _fp32(scale))


def _fp32(value: float) -> float:
    return float(np.float32(value))


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(1.0, max(0.0, (value - zero_at) / ((one_at - zero_at) or 0.001)))


def _llama3_ramp(parameters: Mapping[str, Any], frequencies: list[float]) -> list[float]:
    turns = [parameters["original_max_position_embeddings"] * frequency / math.tau for frequency in frequencies]
    return [_ramp(count, parameters["high_freq_factor"], parameters["low_freq_factor"]) for count in turns]


def _yarn_scale(parameters: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(parameters["factor"], 1))
    if (weight := parameters.get("mscale")) and (divisor := parameters.get("mscale_all_dim")):
        return float((1 + weight * growth) / (1 + divisor * growth))
    return 1 + growth


def _yarn_ramp(parameters: Mapping[str, Any], head_dim: int) -> list[float]:
    def pair_making(turns: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / math.tau, parameters["rope_theta"])

    first, last = pair_making(parameters.get("beta_fast") or 32), pair_making(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return [_ramp(pair, max(first, 0), min(last, head_dim - 1)) for pair in range(head_dim // 2)]
