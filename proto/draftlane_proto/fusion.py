"""How a target makes features for a head. See Fusion in model.proto."""

import hashlib
import struct
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

MAX_FEATURE_BYTES = 32 * 2**20  # in one message
PIECE_BYTES = 2**20


class TapNorm(IntEnum):
    NONE = 0
    EACH = 1
    TOGETHER = 2


class Features(NamedTuple):
    position: int
    vectors: bytes | memoryview


@dataclass(frozen=True, kw_only=True)
class Fusion:
    digest: str = ""
    hidden_size: int
    num_layers: int
    norm: int = TapNorm.NONE
    epsilon: float = 0.0
    taps: tuple[int, ...]
    is_raw: bool = False

    @property
    def vector_bytes(self) -> int:
        return 2 * self.hidden_size * (len(self.taps) if self.is_raw else 1)

    @property
    def weight_bytes(self) -> int:
        return 0 if self.is_raw else len(self.taps) * self.hidden_size * self.vector_bytes

    def as_raw(self) -> "Fusion":
        """The fusion that gives this one's taps as they are."""
        raw = Fusion(hidden_size=self.hidden_size, num_layers=self.num_layers, taps=self.taps, is_raw=True)
        return raw.with_digest(hashlib.sha256())

    def with_digest(self, of_weights: "hashlib._Hash") -> "Fusion":
        numbers = [self.hidden_size, self.num_layers, self.norm, self.epsilon, *self.taps]
        if self.is_raw:
            numbers.append(1)
        whole = of_weights.copy()
        whole.update(struct.pack(f"<{len(numbers)}d", *numbers))
        return replace(self, digest=whole.hexdigest())

    def misfit(self, hidden_size: int, num_layers: int, max_taps: int | None = None) -> str | None:
        """Why a target of this shape cannot make its features, if it cannot."""
        taps = list(self.taps)
        if max_taps is not None and len(taps) > max_taps:
            return f"it has {len(taps)} taps, and the target has room for {max_taps}: see its --head-memory"
        if (self.hidden_size, self.num_layers) != (hidden_size, num_layers):
            shape = f"{self.hidden_size} wide with {self.num_layers} layers"
            return f"it was made for a target {shape}, and this one is {hidden_size} wide with {num_layers}"
        if not taps or len(set(taps)) < len(taps) or not 0 <= min(taps) <= max(taps) <= num_layers:
            return f"it taps the inputs of layers {taps}, which must be distinct, and from 0 to {num_layers}"
        if self.norm not in list(TapNorm) or not 0 <= self.epsilon <= 1:
            return f"its norm ({self.norm}, with epsilon {self.epsilon}) is not known"
        return None
