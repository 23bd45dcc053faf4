"""Judges cells against a gate, and says what they add up to."""

from collections.abc import Sequence
from typing import Any, Literal

from draftlane.bench.estimate import Estimate

Cell = dict[str, Any]
Verdict = Literal["pass", "fail", "inconclusive"]

NEVER_SLOWER = 0.99  # the gate that verdicts use when none is given
_MARGIN = 0.04  # under the gate, that a passing interval may reach
_PRECISION = 0.03


def verdict_of(interval: Sequence[float] | None, gate: float) -> Verdict:
    if interval and interval[1] < gate:
        return "fail"
    return "pass" if interval and interval[0] >= gate - _MARGIN else "inconclusive"


def is_settled(estimate: Estimate, gate: float | None) -> bool:
    """Each early look is another chance to be wrong, so it takes the 99% interval to decide a gate before the end."""
    if not (interval := estimate.interval()) or interval[1] > estimate.ratio * (1 + _PRECISION):
        return False
    return gate is None or verdict_of(estimate.interval(99), gate) == verdict_of(interval, gate) != "inconclusive"


def judged(cell: Cell, gate: float) -> Cell:
    return cell | {"verdict": None if cell["arm"] == "plain" else verdict_of(cell["ratio_interval"], gate)}


def load_of(cell: Cell) -> str:
    if rate := cell.get("request_rate"):
        return f"{rate:g} request{'s' * (rate != 1)} a second"
    return f"{cell['streams']} stream{'s' * (cell['streams'] != 1)}"


def workload_of(cell: Cell) -> str:
    temperature = cell["temperature"]
    return f"{cell['workload']}, {f'T = {temperature:g}' if temperature else 'greedy'}"


def _name_of(cell: Cell) -> str:
    return f"{cell['arm']}, {workload_of(cell)}, {load_of(cell)}"


def differences(cells: Sequence[Cell]) -> list[str]:
    return [
        f"{_name_of(cell)}: prompt {first['prompt']} differs from plain at output position {first['position']}"
        for cell in cells
        for first in cell["differences"][:1]
    ]


def complaints(cells: Sequence[Cell], policy: str, verdict: Verdict, gate: float) -> list[str]:
    """Only of the policy under test, since a fixed depth is meant to lose under load."""
    cause = {
        "fail": f"below the gate of {gate:g}",
        "inconclusive": f"but the run was too short to decide the gate of {gate:g}: raise --max-seconds or --rounds",
    }[verdict]
    return [
        f"{_name_of(cell)}: {cell['ratio_to_plain']:.3f} of plain, {cause}"
        for cell in cells
        if cell["policy"] == policy and cell["verdict"] == verdict
    ]


def answer(cells: Sequence[Cell], policy: str) -> list[str]:
    """A sentence for each arm under test."""
    arms = list(dict.fromkeys(cell["arm"] for cell in cells if cell["policy"] == policy))
    return [
        _sentence(f"Drafting ({arm})" if arms[1:] else "Drafting", [cell for cell in cells if cell["arm"] == arm])
        for arm in arms
    ]


def _sentence(subject: str, cells: Sequence[Cell]) -> str:
    paying = [cell for cell in cells if cell["ratio_interval"] and cell["ratio_interval"][0] > 1]
    # A gate may be low enough to pass these.
    losing = [cell for cell in cells if cell["verdict"] == "pass" and cell["ratio_interval"][1] < NEVER_SLOWER]
    others = [cell for cell in cells if cell not in paying + losing]
    clauses = [
        f"{words} {_places(group, cells)}" for words, group in (("pays", paying), ("is slower", losing)) if group
    ]
    for verdict, words in (
        ("fail", "fails the gate"),
        ("pass", "is about as fast as plain decoding"),
        ("inconclusive", "needs a longer run"),
    ):
        if group := [cell for cell in others if cell["verdict"] == verdict]:
            is_rest = clauses and verdict != "fail" and group == [c for c in others if c["verdict"] != "fail"]
            clauses.append(f"{words} {'elsewhere' if is_rest else _places(group, cells)}")
    return f"{subject} {'; it '.join(clauses)}."


def _places(group: Sequence[Cell], cells: Sequence[Cell]) -> str:
    places = []
    for load in dict.fromkeys(map(load_of, group)):
        here = [cell for cell in group if load_of(cell) == load]
        ratios = sorted(cell["ratio_to_plain"] for cell in here)
        span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (ratios[0], ratios[-1])))
        is_all = len(here) == sum(load_of(cell) == load for cell in cells)
        only = "" if is_all else ", for " + " and ".join(map(workload_of, here))
        places.append(f"at {load} ({span} times plain{only})")
    return " and ".join(filter(None, [", ".join(places[:-1]), places[-1]]))
