"""Runs the steps, and gathers what they found in one JSON file."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.gpu_check.bench import is_interpreted
from benchmarks.gpu_check.goals import goals
from benchmarks.gpu_check.step import STEPS
from benchmarks.synthetic_drafter import ACCEPTANCE
from draftlane.errors import DraftlaneError
from draftlane_proto.stored import move_aside, write_stored
from draftlane_runtime.backend.select import open_backend

FORMAT_VERSION = 1
_ROOT = Path(__file__).parents[2]
_INTERPRETER_SLOWNESS = 3


def run_step(name: str, results: Path, models: Path, seconds: float) -> str | None:
    """Returns why it failed, if it did. Whatever it started ends with it."""
    command = [sys.executable, "-um", "benchmarks.gpu_check.step", name, str(results), str(models)]
    path = results / f"{name}.log"
    with path.open("w") as log:
        process = subprocess.Popen(command, cwd=_ROOT, stdout=log, stderr=log, start_new_session=True)
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"it was stopped after {seconds:g} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    last_words = path.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
    return None if not code else last_words if code > 0 else f"it was killed by signal {-code}"


def _steps(names: str) -> list[str]:
    if unknown := [name for name in names.split(",") if name not in STEPS]:
        raise typer.BadParameter(f"there is no step {unknown[0]!r}: choose from {', '.join(STEPS)}")
    return list(dict.fromkeys(names.split(",")))


def _new_folder(out: Path) -> Path:
    names = (out.with_name(f"{out.stem}-steps{f'.{number}' * bool(number)}") for number in itertools.count())
    (folder := next(name for name in names if not name.exists())).mkdir(parents=True)
    return folder.resolve()


def main(
    out: Annotated[Path, typer.Option(help="Each step's own files go in a new folder beside it.")] = Path(
        "gpu-check.json"
    ),
    steps: Annotated[str, typer.Option(help="Which to run, in this order.")] = ",".join(STEPS),
    models: Annotated[Path | None, typer.Option(help="Keep the random models here, for another run.")] = None,
    deadline: Annotated[float | None, typer.Option(min=0.1, help="Seconds for each step, in place of its own.")] = None,
) -> None:
    """Check a GPU. A step that fails is reported, and the others still run."""
    names = _steps(steps)
    started = time.monotonic()
    try:
        backend = open_backend("cuda", 0, None, None)
    except DraftlaneError as error:
        sys.exit(f"error: {error}. With TRITON_INTERPRET=1 it needs none, and runs on tiny shapes.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the step ends too
    results = _new_folder(out)
    move_aside(out)
    found: dict[str, Any] = {"hardware": backend.hardware, "kernels": backend.numerics, "torch": torch.__version__}
    found |= {"interpreted": is_interpreted(), "synthetic": True, "acceptance": ACCEPTANCE, "steps": names}
    found |= {"folder": results.name, "failures": [], "seconds": {}}
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (models or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        for name in names:
            step = STEPS[name]
            began = time.monotonic()
            seconds = deadline or step.seconds * (_INTERPRETER_SLOWNESS if is_interpreted() else 1)
            print(f"{name}: at most {seconds:g} s", flush=True)
            if failure := run_step(name, results, folder, seconds):
                found["failures"].append(f"{name}: {failure}")
            found["seconds"][name] = round(time.monotonic() - began, 1)
            if (file := results / f"{step.file or name}.json").exists():
                found[name] = json.loads(file.read_bytes())
            untested = found.get(name, {}).get("not_tested")
            outcome = f"FAILED: {failure}" if failure else f"NOT TESTED: {untested}" if untested else "passed"
            print(f"{name}: {outcome}, in {found['seconds'][name]} s", flush=True)
            passed = name == names[-1] and not found["failures"]
            write_stored(out, "gpu-check", FORMAT_VERSION, {"passed": passed, **found, "goals": goals(found)})
    for goal in () if is_interpreted() else goals(found):
        print(f"{'met   ' if goal['met'] else 'MISSED'} {goal['goal']}: {goal['measured']:.3f}")
    print(f"{time.monotonic() - started:.0f} s. Written to {out}, with logs in {results}")
    if found["failures"]:
        sys.exit("error: " + "; ".join(found["failures"]))


if __name__ == "__main__":
    typer.run(main)
