"""Services that a command starts for itself, as child processes on loopback, and stops again."""

import asyncio
import contextlib
import json
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from draftlane.errors import ServiceUnavailableError

_STOP_SECONDS = 10

OnEvent = Callable[[str, dict[str, Any]], None]
"""Called with a child's name and each of its log records."""


@dataclass
class Lifecycle:
    ready: bool = False
    ready_seconds: float | None = None
    shutdown: str | None = None  # "terminated", "killed" if it ignored that, or "exited" if it had gone already
    exit_code: int | None = None


class Child:
    def __init__(self, name: str, arguments: Sequence[str], on_event: OnEvent, module: str = "draftlane") -> None:
        self.name = name
        self.lifecycle = Lifecycle()
        self.address = ""
        self.process: asyncio.subprocess.Process | None = None
        self._arguments = [module, *arguments]
        self._on_event = on_event
        self._last_words: deque[str] = deque(["it exited without a word"], maxlen=1)
        self._settled = asyncio.Event()
        self._reader: asyncio.Task[None] | None = None

    async def start(self) -> None:
        started = time.monotonic()
        # -P: a folder named like one of our packages, where the user happens to be, must not shadow it.
        command = sys.executable, "-P", "-m", *self._arguments, "--listen=127.0.0.1:0", "--exit-with-stdin"
        self.process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is the parent's to handle
            # Settings meant for a service of its own, such as its certificate or ports, would break a child.
            env={name: value for name, value in os.environ.items() if not name.startswith("DRAFTLANE_")},
            limit=2**24,
        )
        self._reader = asyncio.create_task(self._read_log(self.process))
        await self._settled.wait()
        if not self.address:
            code = await self.process.wait()
            cause = self._last_words[0] if code >= 0 else f"it was killed by signal {-code}"
            raise ServiceUnavailableError(f"the {self.name} did not start: {cause}")
        self.lifecycle.ready = True
        self.lifecycle.ready_seconds = round(time.monotonic() - started, 2)

    async def _read_log(self, process: asyncio.subprocess.Process) -> None:
        """Reads the child's log to its end, or the child would block on a full pipe."""
        while process.stdout and (line := (await process.stdout.readline()).decode(errors="replace")):
            try:
                record = dict(json.loads(line))
            except (ValueError, TypeError):
                record = {"cause": line.strip().removeprefix("error: ")}
            if record.get("cause"):
                self._last_words.append(record["cause"])
            if record.get("event") == "ready":
                self.address = record["address"]
                self._settled.set()
            self._on_event(self.name, record)
        self._settled.set()

    async def stop(self) -> None:
        if not (process := self.process):
            return
        self.lifecycle.shutdown = "terminated" if process.returncode is None else "exited"
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        except TimeoutError:
            self.lifecycle.shutdown = "killed"
            process.kill()
        self.lifecycle.exit_code = await process.wait()
        if self._reader:
            await self._reader
