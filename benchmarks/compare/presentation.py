"""The summary as Markdown tables, and as a plot."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.compare.servers import OURS
from draftlane.cli.tables import printable


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        texts = (re.sub(r"([\\|<\[*`&])", r"\\\1", printable(str(cell))) for cell in cells)
        return f"| {' | '.join(texts)} |\n"

    return line(headings) + "|---" * len(headings) + "|\n" + "".join(map(line, rows))


def _title(cell: Mapping[str, Any]) -> str:
    return f"{cell['workload']}, " + (f"T = {cell['temperature']:g}" if cell["temperature"] else "greedy")


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _ratio(found: Mapping[str, Any] | None) -> str:
    if not found:
        return ""
    rounds = found["by_round"]
    return f"{found['ratio']:.2f}" + f" ({min(rounds):.2f} to {max(rounds):.2f})" * (len(rounds) > 1)


def tables(summary: Mapping[str, Any], engines: Sequence[str]) -> str:
    cells, ran = summary["cells"], [name for name in engines if name in summary["changed_replies"]]
    speeds = [
        [
            *(_title(cell), cell["streams"]),
            *(f"{rate:.1f}" if (rate := cell["tokens_per_second"].get(name)) else "" for name in ran),
            *(_ratio(cell[name]) for name in ("over_best_peer", "over_transformers")),
        ]
        for cell in cells
    ]
    facts = [
        [
            name,
            f"{ms:.0f}" if (ms := summary["first_token_ms"].get(name)) else "",
            *(
                f"{counts[0]} of {counts[1]}" if counts and counts[1] else ""
                for counts in map(summary["changed_replies"].get(name, {}).get, ("with_width", "with_drafting"))
            ),
            summary["failures"].get(name, ""),
        ]
        for name in engines
    ]
    settings = {
        (name, cell["workload"], cell["streams"]): _pairs(cell["settings"][name])
        for name in ran
        for cell in cells
        if cell["settings"].get(name)
    }
    changes = "Greedy replies changed by width", "by drafting"
    return "\n".join(
        [
            _table(["Tokens a second", "Streams", *ran, "Over the best peer", "Over transformers"], speeds),
            _table(["Engine", "First token, ms", *changes, "Why it did not run"], facts),
            _table(["Engine", "Workload", "Streams", "Setting"], ([*key, text] for key, text in settings.items())),
            _table(["Engine", "Versions"], ([name, _pairs(each)] for name, each in summary["versions"].items())),
        ]
    )


def plot(summary: Mapping[str, Any], engines: Sequence[str], path: Path) -> None:
    titles = list(dict.fromkeys(map(_title, summary["cells"])))
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    with rc_context(style | {"svg.fonttype": "none", "svg.hashsalt": ""}):
        rows = -(-len(titles) // 2)
        figure, lines = Figure((8, 0.6 + 2.6 * rows), layout="constrained"), {}
        for place, title in enumerate(titles, 1):
            axes, cells = figure.add_subplot(rows, 2, place), [c for c in summary["cells"] if _title(c) == title]
            families = list(dict.fromkeys(name.partition(",")[0] for name in engines))
            for name in engines:
                points = {at: rate for at, cell in enumerate(cells) if (rate := cell["tokens_per_second"].get(name))}
                if points:
                    colour, shape = f"C{families.index(name.partition(',')[0])}", ".--" if "plain" in name else "o-"
                    width = 2.2 if name == f"{OURS}, drafted" else 1.1
                    (lines[name],) = axes.plot(list(points), list(points.values()), shape, color=colour, lw=width)
            axes.set_xticks(range(len(cells)), [str(cell["streams"]) for cell in cells])
            axes.set(title=title, xlabel="streams", ylabel="tokens a second", ylim=(0, None))
        figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, metadata={"Date": None})
