"""`report.html`: one file, with nothing to fetch."""

import base64
from importlib import resources
from typing import Any

import jinja2

from draftlane.bench.plots import draw_figures
from draftlane.bench.report import gate_of
from draftlane.bench.table import table_of
from draftlane.bench.verdict import answer, assurance


def render_page(report: dict[str, Any]) -> str:
    template: jinja2.Template = jinja2.Template(
        (resources.files("draftlane.bench") / "report.html").read_text("utf-8"), autoescape=True
    )
    images = {name: base64.b64encode(svg).decode() for name, svg in draw_figures(report).items()}
    cells = report["cells"]
    headings, rows = table_of(cells)
    policy = report["settings"]["policy"]["kind"]
    sentences = [*answer(cells, policy), *assurance(cells, policy, gate_of(report))]
    return template.render(
        report, answer=sentences, images=images, headings=headings, rows=zip(cells, rows, strict=True)
    )
