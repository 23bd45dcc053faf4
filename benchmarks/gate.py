"""Runs the load test with a gate of 0.99, prints a short table, and draws the docs' chart. Flags go to `bench`."""

import math
import statistics
import subprocess
import sys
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


def main(context: typer.Context, out: Annotated[Path, typer.Option()] = Path("bench-report")) -> None:
    flags = "--fixed-depth=0", f"--gate={NEVER_SLOWER}", f"--out={out}", *context.args
    subprocess.run([sys.executable, "-m", "draftlane", "bench", *flags], stdout=sys.stderr, check=True)
    report = read_stored(out / "report.json", "report", FORMAT_VERSION)
    pairs = [(cell, plain) for cell in report["cells"] for plain in report["cells"] if _is_baseline(plain, cell)]
    print_table(
        ("workload", "streams", "plain tokens/s", "to plain", "95% interval", "verdict", "kept / slots", "seconds"),
        (
            [
                *(workload_of(cell), str(cell["streams"]), f"{plain['tokens_per_second']:.1f}"),
                *(f"{cell['ratio_to_plain']:.3f}", "{:.3f} to {:.3f}".format(*cell["ratio_interval"]), cell["verdict"]),
                *(f"{cell['kept_over_budget_slots'] or 0:.0%}", f"{cell['seconds'] + plain['seconds']:.0f}"),
            ]
            for cell, plain in pairs
        ),
    )
    if crowded := [cell for cell, _ in pairs if cell["streams"] >= _CROWDED]:
        print(f"Pooled over {_CROWDED} streams and more: {_pooled(crowded)}")
    print(f"All {sum(cell['tokens_compared'] for cell, _ in pairs):,} tokens compared are equal.")
    _CHART.write_bytes(draw_figures(report)["speed_up"])


def _is_baseline(plain: Cell, cell: Cell) -> bool:
    is_same_load = all(plain[name] == cell[name] for name in ("workload", "temperature", "streams"))
    return is_same_load and plain["arm"] == "plain" != cell["arm"]


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
