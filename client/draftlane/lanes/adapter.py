"""One version of a LoRA adapter, as the coordinator keeps it."""

import asyncio
import json
import os
import re
import tempfile
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path

from draftlane.errors import InvalidRequestError, NoSuchFileError
from draftlane_proto.adapter import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILE,
    MAX_CONFIG_BYTES,
    MAX_WEIGHTS_BYTES,
    begin_digest,
)
from draftlane_proto.folders import confined

_PIECE_BYTES = 2**20
_FINGERPRINT_CHARACTERS = 20
_NAME = re.compile(r"[^\s,]{1,256}")  # a metric lists names with commas
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Adapter:
    """Keeps a private copy of an adapter's files for as long as a name or a lane refers to it.

    So any target can still be sent this version after its folder has been overwritten or removed.
    """

    def __init__(self, name: str, path: str, folders: Sequence[str] | None = None) -> None:
        """Reads a folder, which blocks. Unless it must be within some `folders`, `path` may be a name on the hub."""
        if not (_NAME.fullmatch(name) and name.isprintable()):
            raise InvalidRequestError("an adapter's name must have 1 to 256 characters, with no spaces or commas")
        self.name = name
        find = _finder(path, folders)
        try:
            self.config, self.base = _read_config(find(ADAPTER_CONFIG_FILE))
            self._weights = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._weights.close)
            self.digest = self._copy(find(ADAPTER_WEIGHTS_FILE))
        except OSError as error:
            raise InvalidRequestError(f"cannot read the adapter in {path}: {error}") from None
        self.size_bytes = self._weights.tell()

    async def pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size_bytes, _PIECE_BYTES):
            yield await asyncio.to_thread(os.pread, self._weights.fileno(), _PIECE_BYTES, start)

    def _copy(self, file: Path) -> str:
        """Copies the weights, and returns the adapter's digest."""
        _require_at_most(MAX_WEIGHTS_BYTES, file)
        hashed = begin_digest(self.config)
        with file.open("rb") as source:
            for piece in iter(partial(source.read, _PIECE_BYTES), b""):
                hashed.update(piece)
                self._weights.write(piece)
        self._weights.flush()
        return hashed.hexdigest()


def fingerprint_of(numerics_id: str, adapter: Adapter | None) -> str:
    """Names all that decides a reply."""
    return f"{numerics_id}-lora-{adapter.digest[:_FINGERPRINT_CHARACTERS]}" if adapter else numerics_id


def _finder(path: str, folders: Sequence[str] | None) -> Callable[[str], Path]:
    """Returns what finds one of the adapter's files by its name."""
    folder = Path(path).expanduser() if folders is None else confined(path, folders, "--lora-dir")
    if folders is None and not folder.is_dir() and HUB_NAME.fullmatch(path):
        folder = _download(path)

    def find(name: str) -> Path:
        file = folder / name if folders is None else confined(folder / name, folders, "--lora-dir")
        if not file.is_file():
            hint = "; only safetensors are read" * (folder / "adapter_model.bin").exists()
            raise NoSuchFileError(f"there is no {name} in {path}{hint}")
        return file

    return find


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # which is slow to import

    try:
        folder = Path(hf_hub_download(name, ADAPTER_CONFIG_FILE)).parent
        hf_hub_download(name, ADAPTER_WEIGHTS_FILE, revision=folder.name)  # the folder is named after its commit
    except Exception as error:
        cause = " ".join(str(error).split())
        raise NoSuchFileError(f"{name} is no folder, and the hub did not supply it as an adapter: {cause}") from None
    return folder


def _read_config(file: Path) -> tuple[bytes, str]:
    """Returns the config in one spelling, so that its layout is no part of the digest, and the base that it names."""
    _require_at_most(MAX_CONFIG_BYTES, file)
    try:
        config = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidRequestError(f"{file} is not a JSON object")
    return json.dumps(config).encode(), str(config.get("base_model_name_or_path") or "")


def _require_at_most(limit: int, file: Path) -> None:
    if file.stat().st_size > limit:
        raise InvalidRequestError(f"{file} is over the limit of {limit} bytes")
