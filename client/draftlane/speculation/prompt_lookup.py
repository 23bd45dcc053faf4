"""Drafts looked up in a lane's own context: what followed the last time its latest tokens appeared."""

from draftlane.pricing.constants import LONGEST_MATCH

_SEARCHED_TOKENS = 2**15
_SPARE_TOKENS = 2**10


class PromptLookup:
    """Searches one lane's tokens as a string.

    An index would take 300 bytes a token, and building it would block the event loop.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each of the latest tokens
        self._length = 0  # of the lane, when that was made
        self._distance = 0  # back to the last copy's source

    def look_up(self, tokens: list[int], depth: int) -> tuple[list[int], int]:
        """Returns a copy and the length of the match behind it, or ([], 0).

        From call to call, `tokens` may only grow.
        """
        end = len(tokens)
        new = "".join(map(chr, tokens[max(self._length, end - _SEARCHED_TOKENS) :]))
        text = self._text
        self._text = ""
        text += new  # in place, as nothing else refers to it
        if len(text) > _SEARCHED_TOKENS + _SPARE_TOKENS:
            text = text[-_SEARCHED_TOKENS:]
        self._text = text
        self._length = end
        source = 0
        search_end = len(text) - 1
        for length in (1, 2, 4):  # a longer match ends no later than a shorter one does
            start = text.rfind(text[-length:], -_SEARCHED_TOKENS, search_end)
            if start < 0:
                break
            search_end = start + length
            source = end - len(text) + search_end
        if not source:
            return [], 0
        match = _match_length(tokens, source)
        # A passage that is being copied may match for longer than the latest occurrence of its last few tokens.
        if match >= 4 and self._distance and (longer := _match_length(tokens, end - self._distance)) > match:
            source = end - self._distance
            match = longer
        self._distance = end - source
        copy = tokens[source : source + depth]
        if len(copy) < depth:  # it has run into the end of the lane, so it repeats
            copy = (copy * depth)[:depth]
        return copy, match


def _match_length(tokens: list[int], source: int) -> int:
    length = 0
    limit = min(source, LONGEST_MATCH)
    while length < limit and tokens[source - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
