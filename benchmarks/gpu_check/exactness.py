"""The steps that check results, in one process."""

import random
import shutil
import subprocess
import sys
from importlib.util import find_spec
from xml.etree import ElementTree

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check.bench import Bench, is_interpreted
from benchmarks.pass_cost import measure
from draftlane.errors import DraftlaneError
from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.cache.pages import PAGE_TOKENS, PageTable
from draftlane_runtime.invariance import find_variance
from draftlane_runtime.model import Model
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from draftlane_target.probes.quality import read_logits

_LARGEST_ERROR = 0.05  # of the logits' own size, in the worst row. The rehearsal's small bf16 model gives 0.006.
_LARGEST_INT8_ERROR = 0.1
_TESTS = "runtime/backend/gpu/test_kernels runtime/backend/gpu/test_model runtime/test_sampler runtime/test_drafting"
_TESTS += " runtime/test_increments target/test_score target/test_run target/test_features drafter/test_head"
_TESTS += " runtime/backend/gpu/test_rounded runtime/test_records runtime/test_fp8_cache"
_TESTS += " runtime/test_adapters runtime/loading/test_update"
_TESTS += " runtime/backend/test_routing runtime/models/test_families target/test_family_state"
_SAMPLING = Sampling(temperature=1, top_p=0.9, top_k=40, seed=1, frequency_penalty=0.5, logit_bias={1: 2}, logprobs=2)


def model(bench: Bench) -> None:
    """Two layers of the target's width, against transformers in fp32, and then the start-up check."""
    ours = bench.load(folder := bench.folder_of(bench.scale.target, layers=2, loud=True))
    pages = PageTable()
    assert isinstance(ours.backend, GpuBackend)
    bench.record(tilings_give_same_bits=ours.backend.tilings.same_bits)
    tokens = random.Random(0).choices(range(ours.runner.config.vocabulary_size), k=ours.runner.max_rows + 9)
    ours.pages.resize(pages, len(tokens))
    starts = [0, *range(ours.runner.max_rows, len(tokens), 4)]
    chunks = [(start, tokens[start:end]) for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True)]
    logits = torch.cat([ours.runner.forward([Span(chunk, at, pages, len(chunk))]).clone() for at, chunk in chunks])
    ours.pages.resize(pages, 0)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    expected = torch.nn.Module.to(reference, logits.device)(torch.tensor([tokens], device=logits.device)).logits[0]
    error = float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())
    bench.record(largest_error=error, same_top_token=float((logits.argmax(1) == expected.argmax(1)).float().mean()))
    bench.record(variance=(variance := find_variance(ours.runner, ours.sampler, ours.pages, ours.backend.proof_tokens)))
    if variance or not error < _LARGEST_ERROR:
        raise DraftlaneError(variance or f"a row of logits is {error:.1%} from transformers'")


def quantized(bench: Bench) -> None:
    """int8 at the target's width, against its own 16 bits, and then its speed. `kernel_tests` has the other formats."""
    folder = bench.folder_of(bench.scale.target, layers=2, loud=True)
    tokens = list(range(40))
    expected = read_logits(bench.load(folder), tokens)
    ours = bench.load(folder, quantize="int8")
    assert isinstance(ours.backend, GpuBackend)
    error = float(((read_logits(ours, tokens) - expected).norm(dim=1) / expected.norm(dim=1)).max())
    variance = find_variance(ours.runner, ours.sampler, ours.pages, ours.backend.proof_tokens)
    bench.record(largest_error=error, variance=variance, tilings_give_same_bits=ours.backend.tilings.same_bits)
    if variance or not error < _LARGEST_INT8_ERROR:
        raise DraftlaneError(variance or f"a row of logits is {error:.1%} from the 16-bit model's")
    repeat_passes(ours, bench.scale.repeats, bench)
    whole = bench.load(bench.folder_of(bench.scale.target), quantize="int8")
    bench.record(**measure(whole, list(bench.scale.rows), bench.scale.contexts[0], bench.scale.rounds))


def kernel_tests(bench: Bench) -> None:
    """Some of the tests compare with the CPU's kernels, which a kit has only as source."""
    if not is_interpreted() and not find_spec("draftlane_runtime._kernels"):
        subprocess.check_call([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"])
    # pytest loses a folder's fixtures if its files are not named together.
    files = sorted(f"tests/{name}.py" for name in _TESTS.split())
    junit = bench.results / "kernel_tests.xml"
    flags = "-v", "-m=triton", "--tb=short", "-pno:cacheprovider", f"--junit-xml={junit}", *bench.scale.tests.split()
    code = subprocess.call([sys.executable, "-m", "pytest", *flags, *files])
    suite = next(ElementTree.parse(junit).iter("testsuite"))
    bench.record(**(counts := {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}))
    if code:
        raise DraftlaneError(f"{counts['failures'] + counts['errors']} of {counts['tests']} tests failed")


def repeats(bench: Bench) -> None:
    repeat_passes(bench.load(bench.folder_of(bench.scale.target)), bench.scale.repeats, bench)


def sanitizer(bench: Bench) -> None:
    """The interpreter has no such tool, and only makes the passes."""
    command = [sys.executable, "-m", "benchmarks.gpu_check.step", "sanitized", str(bench.results), str(bench.models)]
    if not is_interpreted() and not shutil.which("compute-sanitizer"):
        raise DraftlaneError("compute-sanitizer is not on PATH")
    codes = {}
    for tool in ("none",) if is_interpreted() else ("memcheck", "racecheck"):
        prefix = [] if is_interpreted() else ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
        # Otherwise many tensors share an allocation, and one may overrun into another unseen.
        codes[tool] = subprocess.call(["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *prefix, *command])
        bench.record(exit_codes=codes)
    if any(codes.values()):
        raise DraftlaneError(f"the exit codes were {codes}")


def sanitized(bench: Bench) -> None:
    rows = min(512, bench.scale.max_rows)
    repeat_passes(
        bench.load(bench.folder_of(bench.scale.sanitized), max_rows=rows, max_context=1024, cache_bytes=2**24), 3, bench
    )


def repeat_passes(model: Model, count: int, bench: Bench) -> None:
    """Passes of one row, of many lanes and of many rows take turns. It raises if any changes."""
    runner = model.runner
    kinds = []
    firsts = dict[int, object]()
    differing = 0
    for lanes, rows in ((1, 1), (min(64, runner.max_rows // 16), 2), (1, min(512, runner.max_rows))):
        tables = [PageTable() for _ in range(lanes)]
        if not all(model.pages.resize(table, rows) for table in tables):
            raise DraftlaneError("the cache is too small")
        kinds.append([Span([(7 * row + n) % 256 for row in range(rows)], 0, t, 1) for n, t in enumerate(tables)])
    model.pages.resize(copied := PageTable(), 2 * PAGE_TOKENS)
    for number in range(count):
        spans = kinds[number % len(kinds)]
        model.pages.copy(*copied)
        choices = model.sampler.sample([SampleRequest(_SAMPLING, len(s.tokens), 0) for s in spans], runner.stage(spans))
        found = choices, runner.logits[: len(spans)].cpu().numpy().tobytes()
        differing += firsts.setdefault(number % len(kinds), found) != found
        if number % 100 == 0 or number == count - 1:
            bench.record(passes=number + 1, differing=differing)
    if differing:
        raise DraftlaneError(f"{differing} of {count} passes gave other bits than the first like them")
