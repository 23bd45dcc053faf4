"""Runs the load test with a gate of 0.99, prints a short table, and draws the docs' chart. Flags go to `bench`."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.load_test import run_load_test
from draftlane.bench.plots import draw_figures

_CHART = Path(__file__).parents[1] / "docs/speed-up.svg"


def main(context: typer.Context, out: Annotated[Path, typer.Option()] = Path("bench-report")) -> None:
    _CHART.write_bytes(draw_figures(run_load_test(out, context.args))["speed_up"])


if __name__ == "__main__":
    app = typer.Typer(add_completion=False)
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(main)
    app()
