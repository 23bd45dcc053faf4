"""The folder in which versions and records outlive the learner. No sample is ever written here.

It has a folder for each scope, and in that one for each head that the scope has been learnt for.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from draftlane_learner.online.scope import Record
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.stored import write_stored
from draftlane_proto.stored_types import read_stored_as

_RECORD_FILE = "scope.json"
_FORMAT_VERSION = 1
_SUFFIX = ".safetensors"


@dataclass
class _Stored:
    scope: Record


def lock_store(folder: Path) -> int:
    """Makes the folder this process's own. It stays so until the descriptor that is returned has been closed."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError as error:
        raise DraftlaneError(f"cannot write to --store {folder}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise DraftlaneError(f"another learner is using --store {folder}") from None
    return descriptor


class Store:
    def __init__(self, folder: Path, head_digest: str) -> None:
        self._folder = folder
        self._head = head_digest[:16]

    def records(self) -> Iterator[Record]:
        for path in sorted(self._folder.glob(f"*/{self._head}/{_RECORD_FILE}")):
            yield read_stored_as(_Stored, path, "scope", _FORMAT_VERSION).scope

    def save(self, record: Record) -> None:
        """Writes the record, and then deletes the versions that it no longer names."""
        folder = self._make_folder(record.name)
        write_stored(folder / _RECORD_FILE, "scope", _FORMAT_VERSION, {"scope": record.as_json()})
        for path in folder.glob(f"*{_SUFFIX}"):
            if path.stem not in record.digests:
                path.unlink()

    def write_version(self, scope: str, digest: str, content: bytes) -> None:
        (self._make_folder(scope) / f"{digest}{_SUFFIX}").write_bytes(content)

    def read_version(self, scope: str, digest: str) -> bytes | None:
        """Returns None if the file is missing or damaged."""
        try:
            content = (self._folder_of(scope) / self._head / f"{digest}{_SUFFIX}").read_bytes()
        except FileNotFoundError:
            return None
        return content if hashlib.sha256(content).hexdigest() == digest else None

    def forget(self, scope: str) -> bool:
        """Deletes all that the scope has, for any head. Returns whether there was anything."""
        if has_folder := self._folder_of(scope).exists():
            shutil.rmtree(self._folder_of(scope))
        return has_folder

    def _folder_of(self, scope: str) -> Path:
        """The digest keeps apart names that differ only in case."""
        return self._folder / f"scope-{scope}-{hashlib.sha256(scope.encode()).hexdigest()[:8]}"

    def _make_folder(self, scope: str) -> Path:
        self._folder_of(scope).mkdir(mode=0o700, exist_ok=True)
        (folder := self._folder_of(scope) / self._head).mkdir(exist_ok=True)
        return folder
