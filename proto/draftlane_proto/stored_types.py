"""Reads a stored file into the dataclass that describes it. It stands apart, since few processes need pydantic."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from draftlane_proto.errors import DraftlaneError
from draftlane_proto.stored import read_stored

Shape = TypeVar("Shape")


def read_stored_as(shape: type[Shape], path: Path, kind: str, version: int) -> Shape:
    try:
        return TypeAdapter(shape).validate_python(read_stored(path, kind, version))
    except ValidationError as error:
        first = error.errors()[0]
        raise DraftlaneError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
