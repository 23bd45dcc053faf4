"""Finds stop strings in text that arrives a token at a time, at a cost that does not grow with their length."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from re import Match

from draftlane.text.control_tokens import ControlTokens, stand_in


class StopStrings:
    """It holds no state, so a request's choices share one.

    A special token has no text in a reply. One that a stop string names is therefore matched as a stand-in character.
    """

    def __init__(self, stops: Sequence[str], controls: ControlTokens, special_ids: Collection[int]) -> None:
        self.stand_ins: dict[int, str] = {}  # by token id

        def replace(match: Match[str]) -> str:
            if (token := controls.ids[match[0]]) not in special_ids:
                return match[0]
            return self.stand_ins.setdefault(token, stand_in(len(self.stand_ins)))

        self._stops = sorted({*stops, *(controls.pattern.sub(replace, stop) for stop in stops)})
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._without_stand_ins = dict.fromkeys(map(ord, self.stand_ins.values()))

    def may_start_in(self, text: str) -> bool:
        return not self._first_characters.isdisjoint(text)

    def find(self, text: str, num_seen: int) -> range | None:
        """The earliest stop string that ends after the first `num_seen` characters."""
        fitting = (stop for stop in self._stops if len(stop) <= len(text))
        starts = ((text.find(stop, max(0, num_seen - len(stop) + 1)), len(stop)) for stop in fitting)
        start, length = min((each for each in starts if each[0] >= 0), default=(0, 0))
        return range(start, start + length) or None

    def partial_start(self, text: str) -> int:
        """Where the longest ending that may still become a stop string starts."""
        for start in range(len(text)):
            after = bisect_right(self._stops, ending := text[start:])
            if after < len(self._stops) and self._stops[after].startswith(ending):
                return start
        return len(text)

    def visible(self, text: str) -> str:
        return text.translate(self._without_stand_ins) if self.stand_ins else text
