"""Appends a trace to a file. A trace is only an aid, so no stream fails for it."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from draftlane.log import log


class TraceFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = path.open("a", buffering=1)
        self._separator = "\n" if _ends_inside_a_line(path) else ""

    def write(self, record: dict[str, Any]) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(f"{self._separator}{json.dumps(record)}\n")
            self._separator = ""
        except OSError as error:
            log.error("tracing has stopped", file=str(self._path), cause=error.strerror)
            self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # it tries once more to write what failed
            self._file.close()


def _ends_inside_a_line(path: Path) -> bool:
    """Whether the file's last line is unfinished, as it is after a full disk."""
    if not (path.is_file() and path.stat().st_size):
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
