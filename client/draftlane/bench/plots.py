"""The report's figures, as SVG."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from draftlane.bench.verdict import Cell, workload_of

_PANEL_INCHES = 4.0, 3.0
_MOST_COLUMNS = 3


def _panels(count: int, columns: int | None = None) -> tuple[Figure, list[Axes]]:
    columns = columns or (count if count <= _MOST_COLUMNS else 2)
    rows = -(-count // columns)
    figure = Figure((_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _speed_up(cells: Sequence[Cell]) -> Figure:
    groups = list(dict.fromkeys(map(workload_of, cells)))
    arms = list(dict.fromkeys(cell["arm"] for cell in cells if cell["arm"] != "plain"))
    figure, panels = _panels(len(groups))
    for axes, title in zip(panels, groups, strict=True):
        group = [cell for cell in cells if workload_of(cell) == title]
        axes.axhline(1, color="gray", linewidth=1, label="plain")
        for arm in arms:
            points = [cell for cell in group if cell["arm"] == arm]
            (line,) = axes.plot([c["streams"] for c in points], [c["ratio_to_plain"] for c in points], "o-", label=arm)
            for cell in (cell for cell in points if cell["ratio_interval"]):
                axes.vlines(cell["streams"], *cell["ratio_interval"], color=line.get_color(), alpha=0.35, linewidth=3)
        widths = sorted({cell["streams"] for cell in group})
        axes.set_xscale("log", base=2)
        axes.set_xticks(widths, [str(width) for width in widths])
        axes.set_xticks([], minor=True)
        axes.set_ylim(0, 1.2 * max(cell["ratio_to_plain"] for cell in cells))
        axes.set(title=title, xlabel="streams", ylabel="tokens a second over plain")
    panels[0].legend()
    return figure


def _latency(cells: Sequence[Cell]) -> Figure:
    """Plots latency against throughput, with a line for each arm. Streams and arrivals get panels of their own."""
    groups = list(dict.fromkeys((workload_of(cell), bool(cell["streams"])) for cell in cells))
    figure, panels = _panels(2 * len(groups), columns=2)
    for index, (title, by_streams) in enumerate(groups):
        group = [cell for cell in cells if (workload_of(cell), bool(cell["streams"])) == (title, by_streams)]
        waits = {"first_token_ms": "ms to the first token", "per_token_ms": "ms a token"}
        for axes, (name, label) in zip(panels[2 * index :], waits.items(), strict=False):
            for arm in dict.fromkeys(cell["arm"] for cell in group):
                points = [cell for cell in group if cell["arm"] == arm]
                rates = [cell["overall_tokens_per_second"] for cell in points]
                (line,) = axes.plot(rates, [cell[name]["median"] for cell in points], "o-", label=arm)
                axes.plot(rates, [cell[name]["p99"] for cell in points], ".:", color=line.get_color())
            axes.set(xlabel="tokens a second, in all", ylabel=label, xlim=(0, None), ylim=(0, None))
            axes.set_title(f"{title}, by {'streams' if by_streams else 'request rate'}")
    panels[0].legend()
    return figure


def _draw_curve(axes: Axes, compute_ms: dict[Any, float], table: dict[str, Any], label: str | None = None) -> None:
    points = sorted((int(size), ms + table["queue_ms"] + table["network_ms"]) for size, ms in compute_ms.items())
    axes.plot(*zip(*points, strict=True), ".-", label=label)


def _costs(calibration: dict[str, Any]) -> Figure:
    figure, (first, *others) = _panels(1 + len(calibration["drafters"]))
    _draw_curve(first, calibration["target"]["table"]["compute_ms"], calibration["target"]["table"])
    first.set(title="F: a target pass", xlabel="rows", ylabel="ms", ylim=(0, None))
    for axes, drafter in zip(others, calibration["drafters"], strict=True):
        for lanes, by_depth in drafter["table"]["compute_ms"].items():
            _draw_curve(axes, by_depth, drafter["table"], str(lanes))
        name = f"{drafter['subject']['model'].rpartition('/')[2]} {drafter['subject'].get('quantization', '')}"
        axes.set(title=f"H: {name.strip()}", xlabel="depth", ylabel="ms", ylim=(0, None))
        axes.legend(title="lanes")
    return figure


def _predictions(cells: Sequence[Cell]) -> Figure:
    figure, panels = _panels(2)
    for axes, (name, title) in zip(panels, {"step": "Target passes", "hold": "Holds"}.items(), strict=True):
        if pairs := [pair for cell in cells for pair in cell["predicted_and_actual_ms"][name]]:
            predicted, actual = zip(*pairs, strict=True)
            axes.scatter(predicted, actual, s=7, alpha=0.4)
        else:
            axes.text(0.5, 0.8, "none were priced", ha="center", transform=axes.transAxes)
        axes.axline((0, 0), slope=1, color="gray", linewidth=1)
        axes.set(title=title, xlabel="predicted ms", ylabel="actual ms", xlim=(0, None), ylim=(0, None))
    return figure


def draw_figures(report: dict[str, Any]) -> dict[str, bytes]:
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    drawn = {}
    with rc_context(style):  # a `$` in a file's or a model's name is not mathematics
        cells = report["cells"]
        figures = {}
        if by_streams := [cell for cell in cells if cell["streams"]]:
            figures["speed_up"] = _speed_up(by_streams)
        if timed := [cell for cell in cells if cell.get("per_token_ms")]:
            figures["latency"] = _latency(timed)
        if report["calibration"]:
            figures |= {"costs": _costs(report["calibration"]), "predictions": _predictions(cells)}
        for name, figure in figures.items():
            figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
            drawn[name] = svg.getvalue()
    return drawn
