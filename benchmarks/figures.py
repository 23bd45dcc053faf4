"""Runs one part of the benchmarks, and writes its table in docs/performance.md if the page has one for it."""

import shlex
import subprocess
import sys
from pathlib import Path

import typer

from draftlane_runtime.machine import processor_name, usable_threads

PAGE = Path(__file__).parents[1] / "docs/performance.md"
_SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PARTS = {
    "comparison": ["benchmarks.compare"],
    "gate": ["benchmarks.gate"],
    "never-slower": ["benchmarks.never_slower --temperature 0 --gate-margin 0 --max-seconds 240"],
    "verdicts": ["benchmarks.simulated_verdicts"],
    "canary": ["benchmarks.canary"],
    "hard-cases": ["benchmarks.hard_cases --temperature 1 --top-p 0.95 --tokens 64"],
    "pricing": ["benchmarks.simulated_pricing"],
    "overlap": ["benchmarks.simulated_overlap"],
    "fairness": ["benchmarks.fairness"],
    "passes": [f"benchmarks.pass_cost --rows 4,8,16,32,64 --rounds 9{more}" for more in ("", " --quantize int8")],
    "reading": ["benchmarks.reading_cost --rounds 15"],
    "arithmetics": ["benchmarks.arithmetics", "benchmarks.arithmetics --instruction-set avx2"],
    "experts": ["benchmarks.experts --streams 1,8,16 --temperature 0 --gate-margin 0 --max-seconds 150"],
    "ranks": ["benchmarks.ranks", "benchmarks.estimated_ranks"],
    "memory": ["benchmarks.peak_memory", "benchmarks.peak_memory --quantize int8"],
    "tiers": ["benchmarks.cache_tiers"],
    "adapters": [f"benchmarks.adapters {part}" for part in ("passes", "many", "update")],
    "coordinator": ["benchmarks.round_overhead"],
    "critical-path": ["benchmarks.critical_path"],
    "host": ["benchmarks.host_time"],
    "run-ahead": ["benchmarks.run_ahead"],
    "gateway": ["benchmarks.gateway_cost --rounds 4 --no-swaps"],
    "hostile-clients": ["benchmarks.bystander"],
    "two-teams": ["benchmarks.two_teams"],
    "drafters": [f"benchmarks.drafter_kinds {kind} --prompts 4 --tokens 32" for kind in ("int8", "suffix")],
    "head": [
        "benchmarks.head_prompts build/prompts.jsonl",
        f"draftlane train-head --target-model {_SMALL} --prompts build/prompts.jsonl --out build/head --max-minutes 40",
        "benchmarks.head_acceptance build/head",
    ],
    "learning": [
        "benchmarks.learning gain build/head --minutes 26 --checks 4 --plot docs/learning.svg",
        "benchmarks.learning cost build/head --pairs 30",
    ],
    "promotions": ["benchmarks.simulated_promotions"],
    "remote-heads": ["benchmarks.simulated_heads"],
    "grammars": [f"benchmarks.grammars {part}" for part in ("schemas", "cost", "refusals")],
    "probes": [f"draftlane probe {probe} --model {_SMALL}" for probe in ("prefix", "tree")],
}


def with_table(page: str, part: str, table: str) -> str:
    before, start, rest = page.partition(f"<!-- {part} -->\n")
    if not start:
        return page
    return before + start + table + rest[rest.index("<!-- end -->") :]


def _output(command: str) -> str:
    arguments = [sys.executable, "-m", *shlex.split(command)]
    printed = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, check=True).stdout
    return "\n".join([f"$ python -m {command}", *map(str.rstrip, printed.strip("\n").splitlines())])


def main(part: str = typer.Argument("", help=", ".join(PARTS)), flags: str = "") -> None:
    """FLAGS are added to the part's commands. The page changes only if those succeed."""
    if part not in PARTS:
        raise typer.BadParameter(f"PART must be one of {', '.join(PARTS)}")
    outputs = "\n\n".join(_output(f"{command} {flags}".strip()) for command in PARTS[part])
    table = f"On {usable_threads()} cores ({processor_name()}):\n\n```\n{outputs}\n```\n"
    print(table)
    PAGE.write_text(with_table(PAGE.read_text(), part, table))


if __name__ == "__main__":
    typer.run(main)
