"""Checks a finished reply against the whole of a schema, in bounded time and memory."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from draftlane.text.schemas.formats import FORMATS, STANDARD_FORMATS
from draftlane.text.schemas.walk import Schema

MAX_SECONDS = 1.0  # of a processor
_MAX_BYTES = 2**28
_PROGRAM = Path(__file__).with_name("check_process.py")


class SchemaChecker:
    """Checks replies against schemas, in a process that starts at the first check.

    It blocks, so it is for one worker thread.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def fault_in(self, text: str, schema: Schema) -> str:
        """Why the JSON is not valid, or an empty string."""
        if not self._process or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                (sys.executable, "-P", _PROGRAM, str(MAX_SECONDS), str(_MAX_BYTES)),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                start_new_session=True,  # which keeps Ctrl+C from it
            )
        process = self._process
        assert process.stdout
        request = {
            "text": text,
            "schema_text": json.dumps(schema),
            "formats": FORMATS,
            "standard_formats": sorted(STANDARD_FORMATS),
        }
        with suppress(OSError, ValueError):  # the process has ended
            print(json.dumps(request), file=process.stdin, flush=True)
            return str(json.loads(process.stdout.readline()))
        self.close()
        return f"it could not be checked in {MAX_SECONDS:g} s and {_MAX_BYTES // 2**20} MiB"

    def close(self) -> None:
        process = self._process
        self._process = None
        if process:
            with suppress(OSError), process:
                process.kill()
