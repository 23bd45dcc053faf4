"""Runs the load test with a gate of 0.99, prints a short table, and draws the docs' chart. Flags go to `bench`."""

import math
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from draftlane.bench.plots import draw_figures
from draftlane.bench.report import FORMAT_VERSION
from draftlane.bench.verdict import NEVER_SLOWER, Cell, workload_of
from draftlane.cli.tables import print_table
from draftlane.stored import read_stored

_CHART = Path(__file__).parents[1] / "docs/speed-up.svg"
_CROWDED = 8  # streams


def _pooled(cells: list[Cell]) -> str:
    """The cells' geometric mean. Their errors are independent, so their half-widths add in squares."""
    mean = statistics.geometric_mean(cell["ratio_to_plain"] for cell in cells)
    error = math.hypot(*(math.log(cell["ratio_interval"][1] / cell["ratio_to_plain"]) for cell in cells)) / len(cells)
    return f"{mean:.3f} ({mean / math.exp(error):.3f} to {mean * math.exp(error):.3f})"


def _judged(cell: Cell) -> str:
    return "{:.3f} ({:.3f} to {:.3f}) {}".format(cell["ratio_to_plain"], *cell["ratio_interval"], cell["verdict"])


def main(context: typer.Context, out: Annotated[Path, typer.Option()] = Path("bench-report")) -> None:
    flags = "--fixed-depth=0", f"--gate={NEVER_SLOWER}", f"--out={out}", *context.args
    subprocess.run([sys.executable, "-m", "draftlane", "bench", *flags], stdout=sys.stderr, check=True)
    report = read_stored(out / "report.json", "report", FORMAT_VERSION)
    by_load: dict[tuple[str, int], list[Cell]] = defaultdict(list)
    for cell in report["cells"]:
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
        if crowded := [cell for cell in cells if cell["streams"] >= _CROWDED]:
            print(f"{cells[0]['arm']}, pooled over {_CROWDED} streams and more: {_pooled(crowded)}")
    print(f"All {sum(cell['tokens_compared'] for cells in by_arm for cell in cells):,} tokens compared are equal.")
    _CHART.write_bytes(draw_figures(report)["speed_up"])


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
