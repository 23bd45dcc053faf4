"""Turns the records of runs into figures. Every ratio is taken within a round."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from benchmarks.compare.contest import FIRST_TOKEN, Record
from benchmarks.compare.servers import OURS

Rates = Mapping[int, float]  # tokens a second, by round


def summarise(records: Sequence[Record]) -> dict[str, Any]:
    timed = [record for record in records if record["round"] is not None]
    runs = [record for record in timed if "failure" not in record]
    cells: dict[tuple[str, float, int], list[Record]] = defaultdict(list)
    for run in runs:
        cells[run["workload"], run["temperature"], run["streams"]].append(run)
    first_token = cells.pop((FIRST_TOKEN, 0.0, 1), [])
    return {
        "cells": [_cell(cells[key]) for key in sorted(cells)],
        "first_token_ms": {
            name: 1000 / statistics.median(rates.values()) for name, rates in _rates(first_token).items()
        },
        "changed_replies": _changes([run for run in runs if run["workload"] != FIRST_TOKEN and not run["temperature"]]),
        "failures": {record["engine"]: record["failure"] for record in timed if "failure" in record},
        "versions": {run["family"]: run["versions"] for run in runs},
    }


def _rates(runs: Iterable[Record]) -> dict[str, dict[int, float]]:
    rates: dict[str, dict[int, float]] = defaultdict(dict)
    for run in runs:
        rates[run["engine"]][run["round"]] = run["tokens"] / run["seconds"]
    return rates


def _cell(runs: Sequence[Record]) -> dict[str, Any]:
    rates, families = _rates(runs), {run["engine"]: run["family"] for run in runs}
    means = {name: statistics.geometric_mean(each.values()) for name, each in rates.items()}

    def over_best(counts: Callable[[str], bool]) -> dict[str, Any] | None:
        best = max((name for name in means if counts(families[name])), key=means.__getitem__, default="")
        ours, theirs = rates.get(f"{OURS}, drafted", {}), rates.get(best, {})
        ratios = [ours[number] / theirs[number] for number in ours if number in theirs]
        return {"engine": best, "ratio": statistics.geometric_mean(ratios), "by_round": ratios} if ratios else None

    return {
        **{name: runs[0][name] for name in ("workload", "temperature", "streams")},
        "tokens_per_second": means,
        "settings": {run["engine"]: run["setting"] for run in runs},
        "over_best_peer": over_best(lambda family: family != OURS),
        "over_transformers": over_best(lambda family: family == "transformers"),
    }


def _changes(runs: Sequence[Record]) -> dict[str, dict[str, list[int]]]:
    """For each engine, [changed, compared]: from the fewest streams to the most, and from its plain mode."""
    replies: dict[tuple[str, str, int], dict[str, str]] = defaultdict(dict)  # then by prompt
    for run in runs:
        replies[run["family"], run["mode"], run["streams"]] |= zip(run["prompts"], run["replies"], strict=True)
    widths = sorted({run["streams"] for run in runs})

    def count(pairs: Iterable[tuple[dict[str, str], dict[str, str]]]) -> list[int]:
        differs = [one[prompt] != other[prompt] for one, other in pairs for prompt in one.keys() & other.keys()]
        return [sum(differs), len(differs)]

    return {
        name: {
            "with_width": count((replies[family, mode, widths[0]], replies[family, mode, w]) for w in widths[1:][-1:]),
            "with_drafting": count(
                (replies[family, mode, w], replies[family, "plain", w]) for w in widths if mode == "drafted"
            ),
        }
        for name, family, mode in dict.fromkeys((run["engine"], run["family"], run["mode"]) for run in runs)
    }
