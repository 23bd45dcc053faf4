"""The files that outlive a release. Each names its format and version, and is replaced whole or not at all."""

import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from draftlane_proto.errors import DraftlaneError


def write_stored(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    text = json.dumps({"format": f"draftlane-{kind}", "format_version": version, **content}, indent=1) + "\n"
    if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout, which a rename would replace
        path.write_text(text)
        return
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text)
    draft.replace(path)


def move_aside(*paths: Path) -> None:
    """Keeps an earlier run's files as NAME.1.EXTENSION, under the first number that is free for all of them."""
    for path, new_name in _free_names(paths).items():
        if path.is_symlink() and path.is_file() and not path.is_relative_to("/dev"):
            shutil.copyfile(path, new_name)  # the link stays, to be written through
        elif path.is_file() and not path.is_symlink():
            path.rename(new_name)


def copy_aside(path: Path) -> Path:
    """Copies a file to the name that `move_aside` would give it, and returns that."""
    return Path(shutil.copy(path, _free_names([path])[path]))


def _free_names(paths: Sequence[Path]) -> dict[Path, Path]:
    numbered = ({path: path.with_name(f"{path.stem}.{n}{path.suffix}") for path in paths} for n in itertools.count(1))
    return next(names for names in numbered if not any(name.exists() for name in names.values()))


def read_stored(path: Path, kind: str, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DraftlaneError(f"cannot read the {kind} file {path}: {error}") from None
    if not isinstance(content, dict) or content.get("format") != f"draftlane-{kind}":
        raise DraftlaneError(f"{path} is not a Draftlane {kind} file")
    if (found := content.get("format_version")) not in range(1, version + 1):
        raise DraftlaneError(f"{path} has format version {found!r}, and this release reads up to {version}")
    return content
