"""The start of an answer that a client has written itself, for the model to continue."""

import re
from dataclasses import dataclass

from draftlane.chat.structured import StructuredOutput
from draftlane_proto.grammar import Syntax

_STRING = r'"(?:\\.|[^"\\])*+(?:"|\\?\Z)'  # one that is still open runs to the end
_IN_JSON = re.compile(rf"{_STRING}|[{{}}\[\]]", re.DOTALL)
_SPACING = re.compile(rf"{_STRING}|\s*+([,:])(\s*)|(?<=[{{\[])\s+|\s++(?=[}}\]])|\s+", re.DOTALL)
_BRACKET = re.compile(r"[{\[]")


@dataclass(frozen=True)
class Prefill:
    text: str  # as it was written
    matched_text: str  # as the grammar would have it
    syntax: Syntax

    @classmethod
    def of(cls, text: str, answer: StructuredOutput) -> "Prefill | None":
        """Finds the part of the answer that the text has begun.

        Returns None if it only leads up to the answer, as "Here is the JSON:" does.
        """
        if answer.schema is None:
            return cls(text, text, Syntax.POSSIBLE_PREFIX) if text else None
        if (start := _start_of_json(text)) is None:
            return None
        return cls(text[start:], _SPACING.sub(_in_our_layout, text[start:]), Syntax.PREFIX)


def _start_of_json(text: str) -> int | None:
    """Finds the start of the JSON value that the text leaves open, or that is all of the text."""
    first = len(text) - len(text.lstrip())
    if re.fullmatch(rf"{_STRING}|-?[0-9.]+", text[first:], re.DOTALL):
        return first
    position = 0
    while bracket := _BRACKET.search(text, position):
        depth = 0
        for token in _IN_JSON.finditer(text, bracket.start()):
            depth += (token[0] in "{[") - (token[0] in "}]")
            position = token.end()
            if not depth:
                break
        if depth or (bracket.start() == first and position == len(text)):
            return bracket.start()
    return None


def _in_our_layout(found: re.Match[str]) -> str:
    """White space means nothing to JSON, so a prefill may have any. A number must not go on after some, though."""
    is_last = found.end() == len(found.string)
    if separator := found[1]:
        return separator if is_last and not found[2] else f"{separator} "
    is_after_number = found.string[found.start() - 1].isdigit()
    return found[0] if found[0][0] == '"' or (is_last and is_after_number) else ""
