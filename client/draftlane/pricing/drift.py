"""Follows how far real costs have drifted from a calibrated table."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from draftlane.pricing.constants import ENTRY_DOUBT, ENTRY_MEMORY, LEVEL_DOUBT, LEVEL_WANDER, SURPRISE, TIMING_NOISE

Key = TypeVar("Key")


@dataclass(slots=True)
class _Correction:
    log: float = 0.0
    doubt: float = ENTRY_DOUBT


class Drift(Generic[Key]):
    """Models a cost as table[key] * level * correction[key].

    An error is split between the level and the correction by how unsure each is, as in a Kalman filter. So a slow
    machine or a longer context moves every entry, and a step that calibration missed moves only its own.
    """

    def __init__(self) -> None:
        self._level = _Correction(doubt=LEVEL_DOUBT)
        self._entries: dict[Key, _Correction] = {}
        self._last_error = 0.0

    @property
    def level(self) -> float:
        return math.exp(self._level.log)

    def corrections(self) -> list[tuple[Key, float]]:
        return [(key, math.exp(entry.log)) for key, entry in self._entries.items()]

    def observe(self, key: Key, ratio: float) -> None:
        """Learns from one call, whose real cost was `ratio` times the table's."""
        level = self._level
        entry = self._entries.setdefault(key, _Correction())
        error = math.log(max(ratio, 1e-6)) - level.log - entry.log
        level.doubt += LEVEL_WANDER
        # One surprise is an accident, and counts for little. Two alike are a change, and the smaller is believed.
        repeated = error * self._last_error > 0 and min(abs(error), abs(self._last_error)) > SURPRISE
        limit = abs(self._last_error) if repeated else SURPRISE
        self._last_error = error
        if repeated and entry.doubt < ENTRY_DOUBT / 2:  # a well-known entry does not change alone
            level.doubt = LEVEL_DOUBT
        total = level.doubt + entry.doubt + (0 if repeated else TIMING_NOISE)
        for part in (level, entry):
            part.log += max(-limit, min(error, limit)) * part.doubt / total
            if abs(error) <= SURPRISE:  # a surprise leaves us no surer
                part.doubt *= 1 - part.doubt / total

    def clamp_level(self, low: float, high: float) -> None:
        self._level.log = math.log(max(low, min(self.level, high), 1e-6))

    def age(self) -> None:
        """Lets the corrections decay towards the calibration. Call this once a round."""
        for key, entry in list(self._entries.items()):
            entry.log *= ENTRY_MEMORY
            entry.doubt += (ENTRY_DOUBT - entry.doubt) * (1 - ENTRY_MEMORY)
            if abs(entry.log) < 0.002 and entry.doubt > ENTRY_DOUBT / 2:
                del self._entries[key]


class Recent:
    """The median of the last few samples: it ignores one accident, and follows a change within a few rounds."""

    def __init__(self, value: float, samples: int = 5) -> None:
        self._samples = deque([value] * samples, samples)
        self.value = value

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = sorted(self._samples)[len(self._samples) // 2]

    def fade(self, towards: float, keep: float) -> None:
        if self.value != towards:
            self._samples.extend([towards + (sample - towards) * keep for sample in self._samples])
            self.value = towards + (self.value - towards) * keep
