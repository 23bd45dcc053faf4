"""Timing on a noisy machine: the rivals take turns, and each ratio is taken within a round."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

Name = TypeVar("Name")


def alternate(rivals: Mapping[Name, Callable[[], object]], rounds: int) -> dict[Name, list[float]]:
    """Times the rivals in turn, and returns each one's milliseconds in each round."""
    times: dict[Name, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            started = time.perf_counter()
            work()
            times[name].append((time.perf_counter() - started) * 1000)
    return times


def median_ratio(times: Sequence[float], base: Sequence[float]) -> float:
    return statistics.median(one / other for one, other in zip(times, base, strict=True))
