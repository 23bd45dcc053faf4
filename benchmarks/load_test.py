"""Runs the load test with a gate of 0.99 and no fixed arm, and prints a table that is short enough for the docs."""

import math
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from draftlane.bench.report import FORMAT_VERSION
from draftlane.bench.verdict import NEVER_SLOWER, Cell, workload_of
from draftlane.cli.tables import print_table
from draftlane_proto.stored import read_stored

_CROWDED = 8  # streams
_UNDECIDED = 3  # the exit code, which the table explains


def run_load_test(out: Path, flags: Sequence[str]) -> dict[str, Any]:
    """Returns the report. After printing the table, it raises if a cell failed the gate or a token differed."""
    own = "--fixed-depth=0", f"--gate={NEVER_SLOWER}", f"--out={out}"
    done = subprocess.run([sys.executable, "-m", "draftlane", "bench", *own, *flags], stdout=sys.stderr, check=False)
    report = read_stored(out / "report.json", "report", FORMAT_VERSION)
    _show(report["cells"])
    if done.returncode != _UNDECIDED:
        done.check_returncode()
    compared = sum(cell["tokens_compared"] for cell in report["cells"] if cell["arm"] != "plain")
    print(f"All {compared:,} tokens compared are equal.")
    return report


def _show(all_cells: Sequence[Cell]) -> None:
    by_load: dict[tuple[str, int], list[Cell]] = defaultdict(list)
    for cell in all_cells:
        by_load[workload_of(cell), cell["streams"]].append(cell)
    by_arm = list(zip(*by_load.values(), strict=True))[1:]  # plain comes first
    print_table(
        ["workload", "streams", "seconds", "plain tokens/s", *(cells[0]["arm"] for cells in by_arm)],
        (
            [
                *(workload, str(streams), f"{sum(cell['seconds'] for cell in cells):.0f}"),
                *(f"{cells[0]['tokens_per_second']:.1f}", *map(_judged, cells[1:])),
            ]
            for (workload, streams), cells in sorted(by_load.items())
        ),
    )
    for cells in by_arm:
        for streams in sorted({cell["streams"] for cell in cells if cell["streams"] >= _CROWDED}):
            pooled = _pooled([cell for cell in cells if cell["streams"] == streams])
            print(f"{cells[0]['arm']}, pooled at {streams} streams: {pooled}")


def _pooled(cells: list[Cell]) -> str:
    """The cells' geometric mean. Their errors are independent, so their half-widths add in squares."""
    mean = statistics.geometric_mean(cell["ratio_to_plain"] for cell in cells)
    error = math.hypot(*(math.log(cell["ratio_interval"][1] / cell["ratio_to_plain"]) for cell in cells)) / len(cells)
    return f"{mean:.3f} ({mean / math.exp(error):.3f} to {mean * math.exp(error):.3f})"


def _judged(cell: Cell) -> str:
    return "{:.3f} ({:.3f} to {:.3f}) {}".format(cell["ratio_to_plain"], *cell["ratio_interval"], cell["verdict"])
