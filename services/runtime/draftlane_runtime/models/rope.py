"""Rotary frequencies. They are worked out in double precision, as torch's fp32 `pow` varies with the processor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from draftlane_runtime.errors import ModelError

_TYPES = "default", "linear", "llama3", "yarn", "longrope", "proportional"
# As in transformers, a key has no effect on a type that does not read it. One that we do not know might have.
_KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings", "factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("attention_factor", "beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    *("attn_factor", "extrapolation_factor", "finetuned"),  # from other programs; transformers never reads them
}


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, one for each pair of dimensions; any after those do not turn
    scale: float = 1.0  # on the cosines and sines
    query_scales: tuple[float, ...] = ()  # if any, one for each `period` positions
    period: int = 0

    @classmethod
    def none(cls, head_dim: int) -> "Rope":
        """A turn by nothing changes no value."""
        return cls((0.0,) * (head_dim // 2))

    def scaling_queries(self, scales: Sequence[float], period: int = 2**30) -> "Rope":
        return replace(self, query_scales=tuple(map(_fp32, scales)), period=period)


def context_lengths(parameters: Mapping[str, Any], length: int) -> tuple[int, int]:
    """Returns the default context for the config's length, and a longer one that may be asked for, or 0."""
    kind = parameters.get("rope_type")
    if kind == "yarn":  # model cards say to add it and leave the length as it is
        return max(length, int(parameters["original_max_position_embeddings"] * _factor(parameters, length))), 0
    if kind == "longrope":  # only up to here are the logits transformers' own, whatever the length of the prompt
        return min(length, parameters["original_max_position_embeddings"]), length
    return length, int(length * parameters["factor"]) if kind == "linear" else 0


def read_rope(parameters: Mapping[str, Any], head_dim: int, *, length: int, max_context: int) -> Rope:
    """`length` is the config's, and `max_context` the service's."""
    kind = parameters.get("rope_type", "default")
    if kind not in _TYPES:
        raise ModelError(f"rope type {kind!r} is not supported (supported: {', '.join(_TYPES)})")
    given = {key for key, value in parameters.items() if value is not None}
    if unknown := given - _KNOWN_KEYS:
        raise ModelError(f"rope parameter {min(unknown)!r} is not supported with rope type {kind!r}")
    if kind == "proportional":
        return _proportional(parameters, head_dim)
    width = int(head_dim * (parameters.get("partial_rotary_factor") or 1))
    if width % 2 or not 0 < width <= head_dim:
        raise ModelError(f"partial_rotary_factor must leave an even part of a head, and it leaves {width}")

    # Rounded where transformers rounds: an error here is multiplied by the position.
    powers = [_fp32(parameters["rope_theta"] ** _fp32(i / width)) for i in range(0, width, 2)]
    factor = 1.0 if kind == "default" else _factor(parameters, length)
    if kind == "longrope":
        return _long_rope(parameters, powers, factor, max_context)
    plain = [_fp32(1 / power) for power in powers]
    stretched = [1.0] * len(plain)  # how much of each frequency is divided by `factor`
    scale = 1.0
    if kind == "llama3":
        stretched = _llama3_ramp(parameters, plain)
    elif kind == "yarn":
        stretched = _yarn_ramp(parameters, width)
        scale = parameters.get("attention_factor") or _yarn_scale(parameters, factor)
    blended = (f * (1 - share) + f / factor * share for f, share in zip(plain, stretched, strict=True))
    return Rope(tuple(map(_fp32, blended)), _fp32(scale))


def long_rope_factors(parameters: Mapping[str, Any], max_context: int) -> str:
    """The key that a service uses throughout. transformers goes by the length so far, so chunking would change it."""
    return "long_factor" if max_context > parameters["original_max_position_embeddings"] else "short_factor"


def _long_rope(parameters: Mapping[str, Any], powers: Sequence[float], factor: float, max_context: int) -> Rope:
    if len(factors := parameters[key := long_rope_factors(parameters, max_context)]) != len(powers):
        raise ModelError(f"rope parameter {key!r} has {len(factors)} values, for {len(powers)} pairs")
    growth = math.log(max(factor, 1), parameters["original_max_position_embeddings"])
    frequencies = (_fp32(1 / _fp32(_fp32(each) * power)) for each, power in zip(factors, powers, strict=True))
    return Rope(tuple(frequencies), _fp32(parameters.get("attention_factor") or math.sqrt(1 + growth)))


def _proportional(parameters: Mapping[str, Any], head_dim: int) -> Rope:
    """The pairs and frequencies of a whole head, of which only the fastest turn."""
    turning = int((parameters.get("partial_rotary_factor") or 1) * head_dim // 2)
    factor = parameters.get("factor") or 1
    powers = [_fp32(parameters["rope_theta"] ** _fp32(i / head_dim)) for i in range(0, head_dim, 2)]
    return Rope(tuple(_fp32(_fp32(1 / power) / factor) * (pair < turning) for pair, power in enumerate(powers)))


def _factor(parameters: Mapping[str, Any], length: int) -> float:
    """Some configs give both lengths in its place."""
    return float(parameters.get("factor") or length / parameters["original_max_position_embeddings"])


def _fp32(value: float) -> float:
    return float(np.float32(value))


def _ramp(value: float, zero_at: float, one_at: float) -> float:
    return min(1.0, max(0.0, (value - zero_at) / ((one_at - zero_at) or 0.001)))


def _llama3_ramp(parameters: Mapping[str, Any], frequencies: list[float]) -> list[float]:
    turns = [parameters["original_max_position_embeddings"] * frequency / math.tau for frequency in frequencies]
    return [_ramp(count, parameters["high_freq_factor"], parameters["low_freq_factor"]) for count in turns]


def _yarn_scale(parameters: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if (weight := parameters.get("mscale")) and (divisor := parameters.get("mscale_all_dim")):
        return float((1 + weight * growth) / (1 + divisor * growth))
    return 1 + growth


def _yarn_ramp(parameters: Mapping[str, Any], head_dim: int) -> list[float]:
    def pair_making(turns: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / turns
        return head_dim / 2 * math.log(wavelength / math.tau, parameters["rope_theta"])

    first = pair_making(parameters.get("beta_fast") or 32)
    last = pair_making(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    return [_ramp(pair, max(first, 0), min(last, head_dim - 1)) for pair in range(head_dim // 2)]
