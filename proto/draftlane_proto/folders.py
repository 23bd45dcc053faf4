"""Confines the paths in requests to the folders that an operator has named."""

import os
from collections.abc import Sequence
from pathlib import Path

from draftlane_proto.errors import InvalidRequestError


def confined(path: str | Path, folders: Sequence[str], flag: str) -> Path:
    """Returns the path with its links followed, if it is then within one of the folders of this flag."""
    try:
        resolved = Path(os.path.realpath(path))
    except ValueError:
        raise InvalidRequestError(f"{str(path)!r} is not a path") from None
    if not any(resolved.is_relative_to(os.path.realpath(folder)) for folder in folders):
        raise InvalidRequestError(f"{str(path)!r} is outside the folders of {flag}")
    return resolved
