"""Does top-p keep the right tokens at large vocabularies, and beside a huge logit?"""

from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.interface import Backend
from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import Sampler, SampleRequest
from draftlane_target.probes.finding import Finding
from draftlane_target.probes.texts import UNRELATED, Texts

VOCABULARIES = (131_072, 154_856)
ROWS = (4, 64)
FORCED_TOKENS = (13, 154_842)
_TOP_P = 0.95
_FORCED_LOGITS = (1e9, 1e9 / 0.6)
_SEEDS = (0, 1)
_ROUNDING = 1e-6  # of the mass: fp32 weights may put the cut on the other side of a token that ends this near it


class _Bench:
    def __init__(self, kernels: Backend, rows: int, vocabulary: int) -> None:
        self._logits = kernels.activations(rows, vocabulary)
        self._trace = kernels.zeros(rows, vocabulary, dtype=torch.int32)
        no_history = kernels.zeros(1, dtype=torch.int32)
        self._sampler = Sampler(InputBatch(kernels, rows, 2), self._logits, token_pages=no_history, trace=self._trace)

    def case(self, seed: int, forced: tuple[int, float] | None = None) -> dict[str, Any]:
        rows, vocabulary = self._logits.shape
        generator = np.random.default_rng(seed)
        # From nearly flat, where most tokens are kept, to so peaked that a few are.
        logits = (generator.standard_normal((rows, vocabulary)) * generator.uniform(0.5, 8, (rows, 1))).astype("f4")
        if forced:
            logits[:, forced[0]] = forced[1]
        self._logits.copy_(torch.from_numpy(logits))
        self._trace.zero_()
        draws = [SampleRequest(Sampling(temperature=1, top_p=_TOP_P, seed=row), 1, 1) for row in range(rows)]
        choices = self._sampler.sample(draws)
        kept = self._trace.cpu().numpy().astype(bool)
        counts, masses, holes, cuts_right = zip(*map(_against_float64, logits, kept), strict=True)
        right = [
            bool(
                choice and row[choice.token] and choice.kept == row.sum() and (not forced or choice.token == forced[0])
            )
            for choice, row in zip(choices, kept, strict=True)
        ]
        unchanged = np.array_equal(self._logits.cpu().numpy(), logits)
        return {
            "case": f"{forced[1]:.3g} on {forced[0]}" if forced else f"seed {seed}",
            "forced": bool(forced),
            "vocabulary": vocabulary,
            "rows": rows,
            "kept": int(kept.sum()),
            "reference_kept": sum(counts),
            "rows_with_another_count": int((kept.sum(1) != counts).sum()),
            "least_mass": min(masses),
            "holes": sum(holes),
            "input_unchanged": unchanged,
            "passed": all(right) and all(cuts_right) and unchanged and not any(holes),
        }


def _against_float64(logits: NDArray[np.float32], kept: NDArray[np.bool_]) -> tuple[int, float, int, bool]:
    """The reference's count, the mass that was kept, the likelier tokens left out, and whether the cut is right."""
    order = np.argsort(-logits, kind="stable")
    weights = np.exp(logits[order].astype("f8") - logits.max())
    weights = weights / weights.sum()
    kept = kept[order]
    running = np.append(0, weights.cumsum())
    end = int(np.flatnonzero(kept).max(initial=0)) + 1
    cut_right = running[end - 1] < _TOP_P + _ROUNDING and running[end] >= _TOP_P - _ROUNDING
    return int(np.searchsorted(running, _TOP_P)), float(weights[kept].sum()), int(end - kept.sum()), bool(cut_right)


def _tracing_changes_nothing(model: Model) -> bool:
    """One real pass with the service's sampler, and one with a sampler that records what it keeps."""
    runner = model.runner
    tokens = Texts(model).encode(UNRELATED)[:40]
    pages = PageTable()
    trace = model.backend.zeros(*runner.logits.shape, dtype=torch.int32)
    tracing = Sampler(runner.inputs, runner.logits, token_pages=runner.cache.tokens, trace=trace)
    draws = SampleRequest(Sampling(temperature=1, top_p=_TOP_P), len(tokens), 0, len(tokens))
    outcomes = []
    model.pages.resize(pages, len(tokens))
    for sampler in (model.sampler, tracing):
        for group in runner.cache.groups:
            group[:, pages] = 0
        choices = sampler.sample([draws], runner.stage([Span(tokens, 0, pages, len(tokens))]))
        tensors = runner.logits[: len(tokens)], *(group[:, pages] for group in runner.cache.groups)
        outcomes.append([choices, *(each.cpu().contiguous().view(torch.uint8).numpy().tobytes() for each in tensors)])
    model.pages.resize(pages, 0)
    return bool(trace.any()) and outcomes[0] == outcomes[1]


def run(model: Model, repeats: int | None) -> Finding:
    cases = []
    for vocabulary, rows in product(VOCABULARIES, ROWS):
        bench = _Bench(model.backend, rows, vocabulary)
        cases += [bench.case(0, each) for each in product(FORCED_TOKENS, _FORCED_LOGITS) if each[0] < vocabulary]
        cases += map(bench.case, _SEEDS)
    harmless = _tracing_changes_nothing(model)
    failed = [case for case in cases if not case["passed"]]
    failures = [f"the case {case['case']} fails at {case['rows']} rows of {case['vocabulary']}" for case in failed]
    columns = "case vocabulary rows kept reference_kept least_mass holes input_unchanged passed"
    return Finding(
        failure=next(iter(failures), None if harmless else "tracing changed the logits, the cache or a token"),
        facts={"top_p": _TOP_P, "tracing_changes_nothing": harmless, "cases": cases},
        headings=[name.replace("_", " ") for name in columns.split()],
        rows=[[f"{v:.6f}" if isinstance(v, float) else str(v) for v in map(c.get, columns.split())] for c in cases],
        summary=[
            f"{len(cases) - len(failed)} of {len(cases)} cases pass. Counts are sums over the rows.",
            f"Tracing {'changes neither the logits nor' if harmless else 'changes the logits or'} the cache.",
        ],
    )
