"""The steps that run a command against a target and a drafter, each in a process of its own."""

import asyncio
import sys
from typing import Any

from benchmarks.gpu_check.bench import Bench, is_interpreted
from draftlane.cli.processes import Child
from draftlane.errors import DraftlaneError


def oracle(bench: Bench) -> None:
    _run(bench, "oracle", f"--out={bench.path}", "--run-ahead=on", *bench.scale.oracle.split())


def calibration(bench: Bench) -> None:
    _run(bench, "calibrate", f"--out={bench.path}", *["--depth=2"] * is_interpreted())


def load_test(bench: Bench) -> None:
    """Runs the load test with no leaves, so that the drafter is right exactly as often as the goals say."""
    (prompts := bench.models / "prompts.txt").write_text("".join(f"Prompt {number}.\n" for number in range(500)))
    flags = [f"--out={bench.results}", f"--prompts={prompts}", "--fixed-depth=0", "--trees=off"]
    if (stored := bench.results / "calibration.json").exists():
        flags.append(f"--calibration={stored}")
    _run(bench, "bench", *flags, *bench.scale.bench.split())


def _run(bench: Bench, *arguments: str) -> None:
    scale = bench.scale
    flags = "--device=cuda", "--kv-cache-fraction=0.25", f"--max-rows={scale.max_rows}", "--max-context=2048"
    target = Child("target", ["target", f"--model={bench.folder_of(scale.target)}", *flags], _log)
    theirs = [f"--model={bench.folder_of(scale.drafter)}", "--device-rank=1", *flags]
    drafter = Child("drafter", theirs, _log, module="benchmarks.synthetic_drafter")

    async def run() -> int:
        try:
            await asyncio.gather(target.start(), drafter.start())
            addresses = f"--target={target.address}", f"--drafter={drafter.address}"
            return await (
                await asyncio.create_subprocess_exec(sys.executable, "-m", "draftlane", *arguments, *addresses)
            ).wait()
        finally:
            await asyncio.gather(target.stop(), drafter.stop())

    if code := asyncio.run(run()):
        raise DraftlaneError(f"draftlane {arguments[0]} exited with {code}")


def _log(name: str, record: dict[str, Any]) -> None:
    if "total_bytes" not in record:
        print(name, record, flush=True)
