"""The peers that are libraries, and the settings that each may choose from."""

import asyncio
import json
import signal
import sys
from contextlib import AsyncExitStack, suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import IO

from benchmarks.compare.engine import Engine, EngineError, Job, Outcome, Setting
from benchmarks.compare.peers.worker import Setup
from draftlane_runtime.backend.cpu.kernels import has_bf16_instructions

STOPPED = "it was stopped, as far slower than another setting"
_DEPTHS = 1, 2, 3, 4, 6, 8


class Library(StrEnum):
    OPENVINO = "OpenVINO GenAI"
    LLAMA_CPP = "llama.cpp"
    TRANSFORMERS = "transformers"


class Worker:
    """A process that starts with its first job, and again after it has failed or been stopped."""

    def __init__(self, python: Path, module: str, setup: Setup, log: IO[bytes]) -> None:
        self._command = [python, "-m", module, setup.target, setup.drafter, setup.converted, setup.threads]
        self._log = log
        self._process: asyncio.subprocess.Process | None = None

    async def run(self, setting: Setting, job: Job) -> Outcome:
        process = self._process = self._process or await self._start()
        assert process.stdin
        assert process.stdout
        terms = {"streams": job.streams, "tokens": job.tokens, "temperature": job.temperature, "limit": job.limit}
        line = json.dumps({"setting": setting, "prompts": [prompt.tokens for prompt in job.prompts], **terms})
        process.stdin.write(f"{line}\n".encode())
        if not (answer := await process.stdout.readline()):
            self._process, code = None, await process.wait()
            if code == -signal.SIGALRM:
                raise EngineError(STOPPED)
            words = Path(self._log.name).read_text(errors="replace").strip().rpartition("\n")[2]
            raise EngineError(words if code > 0 else f"it was killed by signal {-code}")
        found = json.loads(answer)
        return Outcome(tokens=sum(map(len, found["replies"])), **found)

    async def _start(self) -> asyncio.subprocess.Process:
        pipe, root = asyncio.subprocess.PIPE, Path(__file__).parents[2]
        try:
            return await asyncio.create_subprocess_exec(
                *map(str, self._command), stdin=pipe, stdout=pipe, stderr=self._log, cwd=root, limit=2**28
            )
        except OSError as error:
            raise EngineError(f"its Python did not start: {error.strerror}") from None

    async def stop(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
        self._process = None


def library_engines(stack: AsyncExitStack, peers_python: Path, setup: Setup, logs: Path) -> list[Engine]:
    """transformers runs in this environment, since OpenVINO's exporter holds the peers' one to an old version."""
    pythons = {"openvino": peers_python, "llama_cpp": peers_python, "transformers": Path(sys.executable)}
    workers: dict[str, Worker] = {}
    for name, python in pythons.items():
        log = stack.enter_context((logs / f"{name}.log").open("wb"))
        workers[name] = Worker(python.absolute(), f"benchmarks.compare.peers.with_{name}", setup, log)
        stack.push_async_callback(workers[name].stop)

    async def alone(name: str, setting: Setting, job: Job) -> Outcome:
        """With every model in memory, a peer could be timed while its weights are paged in."""
        for other in workers.keys() - {name}:
            await workers[other].stop()
        return await workers[name].run(setting, job)

    openvino, llama_cpp, transformers = (partial(alone, name) for name in workers)
    native = has_bf16_instructions()
    # The likeliest setting goes first, so that slow ones are stopped early.
    pairs = [("bf16", "bf16"), ("bf16", "u8"), ("f32", "f16")] if native else [("f32", "f16"), ("f32", "u8")]
    weights, types = (
        (("bf16", "f16"), ("bfloat16", "float32")) if native else (("f16", "bf16"), ("float32", "bfloat16"))
    )
    precisions = [{"precision": precision, "cache": cache} for precision, cache in pairs]
    formats = [{"weights": each, "flash_attention": on} for each in weights for on in (True, False)]
    dtypes = [{"dtype": each} for each in types]
    return [
        Engine(Library.OPENVINO, "plain", openvino, precisions),
        Engine(Library.OPENVINO, "drafted", openvino, [each | {"drafted": True} for each in precisions], _DEPTHS),
        Engine(Library.LLAMA_CPP, "plain", llama_cpp, formats),
        Engine(Library.TRANSFORMERS, "plain", transformers, dtypes),
        Engine(Library.TRANSFORMERS, "drafted", transformers, dtypes, _DEPTHS, max_streams=1),
    ]
