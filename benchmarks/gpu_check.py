"""`make gpu-check`: everything that only a GPU can show, on random weights of real shapes, in one JSON file.

With TRITON_INTERPRET=1 the same steps run on tiny shapes with no GPU. That tests this script, and its times mean
nothing.
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch
import typer

from benchmarks.random_models import write_model
from benchmarks.synthetic_drafter import ACCEPTANCE
from draftlane.cli.processes import Child
from draftlane.errors import DraftlaneError
from draftlane.stored import move_aside, write_stored
from draftlane_runtime.backend.select import open_backend

FORMAT_VERSION = 1
_ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Scale:
    target: str
    drafter: str
    dtype: torch.dtype
    device: str  # where the weights are drawn
    seconds: float  # for everything
    tests: str
    pass_cost: str
    oracle: str
    bench: str


FULL = Scale(
    *("8B", "1B", torch.bfloat16, "cuda", 460),
    tests="-k=not(fp32)",
    pass_cost="--rows=2,4,8,16,32,64,65,128,256 --context=512",
    oracle="--tokens=32 --streams=1,4,8,16",
    bench="--tokens=128 --streams=1,4,8,16 --rounds=3",
)
REDUCED = Scale(
    *("tiny", "tiny", torch.float16, "cpu", 1200),
    tests="-k=norm",
    pass_cost="--rows=2 --context=16 --rounds=1",
    oracle="--tokens=6 --streams=2 --depth=2",
    bench="--tokens=6 --streams=1,2 --max-seconds=1 --temperature=1 --depth=2",
)


class Check:
    def __init__(self, scale: Scale, folder: Path, out: Path) -> None:
        self.scale, self.folder, self.out, self.started = scale, folder, out, time.monotonic()
        self.found: dict[str, Any] = {"synthetic": True, "acceptance": ACCEPTANCE, "failures": [], "seconds": {}}

    async def step(self, name: str, work: Callable[[], Awaitable[object]]) -> bool:
        """A failure is recorded and the other steps go on, since time on a GPU is scarce."""
        print(f"== {name}", flush=True)
        started, failure = time.monotonic(), None
        try:
            async with asyncio.timeout(self.started + self.scale.seconds - started):
                await work()
        except Exception as error:
            self.found["failures"].append(failure := f"{name}: {str(error) or type(error).__name__}")
        self.found["seconds"][name] = round(time.monotonic() - started, 1)
        self.save(complete=False)
        return not failure

    def save(self, *, complete: bool) -> None:
        passed = complete and not self.found["failures"]
        write_stored(self.out, "gpu-check", FORMAT_VERSION, {"passed": passed, **self.found})

    async def command(self, name: str, file: str, read: Callable[[bytes], object], *arguments: str) -> None:
        """Runs a module, and keeps what it wrote to `file`, even if it failed."""
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", *arguments, cwd=_ROOT)
        try:
            code = await process.wait()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
            if (self.folder / file).exists():
                self.found[name] = read((self.folder / file).read_bytes())
        if code:
            raise DraftlaneError(f"it exited with {code}")

    def run(self, name: str, file: str, read: Callable[[bytes], object], *arguments: str) -> Awaitable[bool]:
        return self.step(name, partial(self.command, name, file, read, *arguments))

    def write_models(self) -> None:
        for role in ("target", "drafter"):
            write_model(self.folder / role, getattr(self.scale, role), self.scale.dtype, self.scale.device)
        torch.cuda.empty_cache()

    async def all_steps(self) -> None:
        scale, folder = self.scale, self.folder
        files = ["tests/runtime/backend/gpu/test_kernels.py", "tests/runtime/backend/gpu/test_model.py"]
        files += "tests/runtime/test_sampler.py", "tests/runtime/test_drafting.py", "tests/target/test_score.py"
        tests = "pytest", "-q", "-m=triton", "--tb=short", f"--junit-xml={folder}/tests.xml", scale.tests, *files
        _, written = await asyncio.gather(
            self.run("kernel_tests", "tests.xml", _count_tests, *tests),
            self.step("models", partial(asyncio.to_thread, self.write_models)),
        )
        if not written:
            return
        costs = "benchmarks.pass_cost", f"--model={folder}/target", "--device=cuda", f"--out={folder}/costs.json"
        await self.run("pass_cost", "costs.json", json.loads, *costs, *scale.pass_cost.split())

        flags = "--device=cuda", "--kv-cache-fraction=0.25"
        target = Child("target", ["target", f"--model={folder}/target", *flags], _log)
        theirs = [f"--model={folder}/drafter", "--device-rank=1", *flags]
        drafter = Child("drafter", theirs, _log, module="benchmarks.synthetic_drafter")
        try:
            if await self.step("start", lambda: asyncio.gather(target.start(), drafter.start())):
                await self.through_services(f"--target={target.address}", f"--drafter={drafter.address}")
        finally:
            await asyncio.gather(target.stop(), drafter.stop())

    async def through_services(self, *addresses: str) -> None:
        scale, folder = self.scale, self.folder
        oracle = "draftlane", "oracle", *addresses, f"--out={folder}/oracle.json", *scale.oracle.split()
        await self.run("oracle", "oracle.json", json.loads, *oracle)
        (prompts := folder / "synthetic.txt").write_text("".join(f"Prompt {number}.\n" for number in range(500)))
        bench = "draftlane", "bench", *addresses, f"--out={folder}", f"--prompts={prompts}", "--fixed-depth=0"
        await self.run("load_test", "report.json", json.loads, *bench, *scale.bench.split())


def _log(name: str, record: dict[str, Any]) -> None:
    if "total_bytes" not in record:
        print(name, record, flush=True)


def _count_tests(junit: bytes) -> dict[str, int]:
    suite = next(ElementTree.fromstring(junit).iter("testsuite"))
    return {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}


def goals(found: dict[str, Any]) -> list[dict[str, Any]]:
    """The speeds that the kernels aim for on an H100. A miss is reported, and does not fail the check."""
    measured = []
    if costs := found.get("pass_cost"):
        slowest = max(ratios["all"] for ratios in costs["matmuls_over_cublas"].values())
        measured.append(("a 1-row pass over reading the weights", costs["passes"]["1"]["over_reading"], "most", 1.4))
        measured.append(("matmuls over cuBLAS, at the worst of 1 to 64 rows", slowest, "most", 1.15))
    if cells := [cell for cell in found.get("load_test", {}).get("cells", ()) if cell["arm"] != "plain"]:
        alone = min(cell["ratio_to_plain"] for cell in cells if cell["streams"] == 1)
        measured.append(("synthetic drafting over plain, at one stream", alone, "least", 1.9))
        measured.append(("the same, in the worst cell", min(cell["ratio_to_plain"] for cell in cells), "least", 0.99))
    return [
        {
            "goal": name,
            "measured": value,
            f"at_{end}": limit,
            "met": value <= limit if end == "most" else value >= limit,
        }
        for name, value, end, limit in measured
    ]


def main(out: Path = Path("gpu-check.json")) -> None:
    try:
        kernels = open_backend("cuda", 0, None, None)
    except DraftlaneError as error:
        sys.exit(f"error: {error}. `make gpu-check-reduced` needs none.")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    move_aside(out)
    with tempfile.TemporaryDirectory() as folder:
        check = Check(REDUCED if interpreted else FULL, Path(folder), out)
        check.found |= {"hardware": kernels.hardware, "kernels": kernels.numerics, "torch": torch.__version__}
        check.found["interpreted"] = interpreted
        asyncio.run(check.all_steps())
    check.found["goals"] = goals(check.found)
    check.save(complete=True)
    for goal in () if interpreted else check.found["goals"]:
        print(f"{'met   ' if goal['met'] else 'MISSED'} {goal['goal']}: {goal['measured']:.2f}")
    print(f"{time.monotonic() - check.started:.0f} s. Written to {out}")
    if check.found["failures"]:
        sys.exit("error: " + "; ".join(check.found["failures"]))


if __name__ == "__main__":
    typer.run(main)
