"""A pass in bf16 arithmetic beside one in fp32 and one in int8, all in turn, with the size of their weights."""

import statistics
from collections.abc import Callable
from functools import partial

import typer

from benchmarks.pass_cost import matrices
from benchmarks.timing import alternate, median_ratio
from draftlane.cli.services import DEFAULT_TARGET
from draftlane.cli.tables import print_table
from draftlane_proto.sampling import Sampling
from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.model import Model, ModelOptions
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest

_CONTEXT = 128


def _passes(model: Model, counts: list[int]) -> dict[int, Callable[[], object]]:
    pages = PageTable()
    tokens = [37 * i % model.runner.config.vocabulary_size for i in range(_CONTEXT + max(counts))]
    model.pages.resize(pages, len(tokens))
    model.runner.forward([Span(tokens[:_CONTEXT], 0, pages, 0)])

    def run(rows: int) -> None:
        launches = model.runner.stage([Span(tokens[_CONTEXT : _CONTEXT + rows], _CONTEXT, pages, rows)])
        model.sampler.sample([SampleRequest(Sampling(), _CONTEXT + rows, _CONTEXT, rows)], launches)

    return {rows: partial(run, rows) for rows in counts}


def main(
    model: str = DEFAULT_TARGET, instruction_set: str | None = None, rows: str = "1,4,16,64", rounds: int = 9
) -> None:
    counts = list(map(int, rows.split(",")))
    options = partial(ModelOptions, device="cpu", cache_fraction=0.1)
    models = {
        "bf16": load_model(model, options(instruction_set=instruction_set, cpu_arithmetic="bf16")),
        "fp32": load_model(model, options(instruction_set=instruction_set, cpu_arithmetic="fp32")),
        "int8": load_model(model, options(instruction_set=instruction_set, quantize="int8")),
    }
    passes = {name: _passes(each, counts) for name, each in models.items()}
    times = alternate({(name, count): passes[name][count] for count in counts for name in models}, rounds)
    print(f"{model} on {models['int8'].backend.hardware}")
    sizes = [sum(matrix.nbytes for kind in matrices(each).values() for matrix in kind) for each in models.values()]
    table = [
        [
            str(count),
            *(f"{statistics.median(times[name, count]):.1f}" for name in models),
            *(f"{median_ratio(times[a, count], times[b, count]):.2f}" for a, b in (("bf16", "fp32"), ("int8", "bf16"))),
        ]
        for count in counts
    ]
    table.append(["weights, GB", *(f"{size / 1e9:.2f}" for size in sizes), "", ""])
    print_table(["rows", *(f"{name}, ms" for name in models), "bf16 / fp32", "int8 / bf16"], table)


if __name__ == "__main__":
    typer.run(main)
