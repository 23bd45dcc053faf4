"""The results file of a batch, which is also the record of how far a run has got."""

import fcntl
import json
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from draftlane.cli.inputs.batch import BatchLine
from draftlane.errors import DraftlaneError
from draftlane_proto.stored import copy_aside


class Results:
    def __init__(self, file: BinaryIO) -> None:
        self.done_ids: set[str] = set()
        self.num_failed = 0
        self._file = file

    def add_reply(self, line: BatchLine, status: int, body: dict[str, Any]) -> None:
        error = None
        if status != 200:
            error = {"code": body["error"].get("code") or body["error"]["type"], "message": body["error"]["message"]}
        self._add(line, {"status_code": status, "request_id": line.id, "body": body}, error)

    def add_fault(self, line: BatchLine) -> None:
        self._add(line, None, {"code": "invalid_line", "message": line.fault})

    def _add(self, line: BatchLine, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._count(result)

    def _count(self, result: dict[str, Any]) -> None:
        self.done_ids.add(result["id"])
        self.num_failed += bool(result.get("error"))

    def resume(self, path: Path, line_ids: Container[str]) -> None:
        """Keeps the results that belong to these lines. If the file has anything else, a copy of it is put aside."""
        self._file.seek(0)
        kept_bytes = 0
        has_others = False
        for text in self._file:
            is_cut_short = not text.endswith(b"\n") and b'{"id": "batch_req_'.startswith(text[:18])
            if not is_cut_short and (result := self._new_result_in(text, line_ids)):
                self._count(result)
                kept_bytes += len(text)
            elif not is_cut_short:
                has_others = True
        if not has_others:
            self._file.truncate(kept_bytes)
            return
        copy = copy_aside(path)
        self._file.truncate(0)
        self.done_ids = set()
        self.num_failed = 0
        with copy.open("rb") as earlier:
            for text in earlier:
                if result := self._new_result_in(text, line_ids):
                    self._file.write(text.strip() + b"\n")
                    self._count(result)
        self._file.flush()

    def _new_result_in(self, text: bytes, line_ids: Container[str]) -> dict[str, Any] | None:
        try:
            result = json.loads(text)
            return result if result["id"] in line_ids and result["id"] not in self.done_ids else None
        except (ValueError, TypeError, KeyError, RecursionError):
            return None


@contextmanager
def open_results(path: Path, line_ids: Container[str]) -> Iterator[Results]:
    """Opens the file to add to it. One that is not a regular file, such as /dev/stdout, is only written."""
    can_resume = path.is_file() or not path.exists()
    with path.open("a+b" if can_resume else "ab") as file:
        results = Results(file)
        if can_resume:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DraftlaneError(f"another run is writing {path}") from None
            results.resume(path, line_ids)
        yield results
