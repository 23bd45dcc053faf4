"""Finds markers in text that arrives in pieces."""

from collections.abc import Sequence
from typing import NamedTuple


class Split(NamedTuple):
    before: str
    marker: str = ""  # the first that is there, if any is
    after: str = ""
    partial: str = ""  # if none is, the ending that may still become one


def split_at(markers: Sequence[str], text: str) -> Split:
    if found := [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]:
        start, marker = min(found)
        return Split(text[:start], marker, text[start + len(marker) :])
    starts = range(max(0, len(text) - max(map(len, markers)) + 1), len(text))
    start = next((at for at in starts if any(marker.startswith(text[at:]) for marker in markers)), len(text))
    return Split(text[:start], partial=text[start:])
