"""Reads a user's text file, with errors that name the file and the line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from draftlane.errors import DraftlaneError

_SPACE = re.compile(r"\s*")
_SPACE_OR_COMMA = re.compile(r"\s*,?\s*")
_NOT_UTF8 = "this is not UTF-8 text; save the file as UTF-8"


class BadLineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@contextmanager
def reading(path: Path, most_mib: int) -> Iterator[str]:
    try:
        if path.stat().st_size > most_mib * 2**20:
            raise DraftlaneError(f"{path} is larger than the limit of {most_mib} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if (nul := text.find("\0")) >= 0:
            raise BadLineError(text.count("\n", 0, nul) + 1, _NOT_UTF8)
        yield text
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DraftlaneError(f"{path}, line {line}: {_NOT_UTF8}") from None
    except BadLineError as error:
        raise DraftlaneError(f"{path}, {error}") from None
    except OSError as error:
        raise DraftlaneError(f"cannot read {path}: {error.strerror}") from None


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The items of one array, or values one after another, each with the line that it starts on."""
    decoder = json.JSONDecoder()
    line = 1
    counted = 0
    in_array = text.lstrip().startswith("[")
    position = text.index("[") + 1 if in_array else 0
    gap = _SPACE_OR_COMMA if in_array else _SPACE
    while (space := gap.match(text, position)) and (position := space.end()) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if in_array and text[position] == "]":
            if text[position + 1 :].strip():
                raise BadLineError(line, "there is more after the array ends")
            return
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f" (at line {error.lineno})" if error.lineno != line else ""
            raise BadLineError(line, f"not valid JSON: {error.msg}{where}") from None
        except (RecursionError, ValueError):
            raise BadLineError(line, "not valid JSON: it is nested too deeply, or a number is too long") from None
        yield line, value
    if in_array:
        raise BadLineError(line, "not valid JSON: the array is never closed")
