"""A reply's text, built a token at a time, so that it never depends on how many tokens a round gave."""

from codecs import utf_8_decode
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import islice

from draftlane.text.stops import StopStrings
from draftlane.text.token_bytes import TokenBytes

_LONGEST_PARTIAL_CHARACTER = 3  # bytes


@dataclass(frozen=True)
class PromptEnd:
    """What the reply must know for the two texts to join to the decoding of all their tokens."""

    has_text: bool
    partial_character: bytes

    @classmethod
    def of(cls, prompt: Sequence[int], token_bytes: TokenBytes) -> "PromptEnd":
        last = list(islice(filter(None, map(token_bytes.in_text, reversed(prompt))), _LONGEST_PARTIAL_CHARACTER))
        tail = b"".join(reversed(last))
        return cls(bool(tail), tail[utf_8_decode(tail, "replace")[1] :])


class Detokenizer:
    def __init__(
        self,
        token_bytes: TokenBytes,
        prompt_end: PromptEnd,
        stops: StopStrings,
        *,
        shown_ids: Container[int] = (),
        keeps_stops: bool = False,
    ) -> None:
        """`shown_ids` are the special tokens that have text."""
        self.keeps_stops, self._shown_ids = keeps_stops, shown_ids
        self.num_characters = 0  # decoded so far, those held back included
        self.continues_character = False  # the prompt ends inside a character, which the reply has taken over
        self.token_bytes, self._stops, self._prompt_end = token_bytes, stops, prompt_end
        self._has_text, self._is_first = prompt_end.has_text, True
        self._partial = b""  # of a character
        self._held = ""  # may still become a stop string

    def add(self, token: int, *, may_stop: bool) -> tuple[str, bool]:
        """Returns the text that is now certain, and whether a stop string ends the reply."""
        piece, stops = self._decode(token), self._stops
        self.num_characters += len(piece)
        piece += stops.stand_ins.get(token, "")
        if not (self._held or stops.may_start_in(piece)):
            return stops.visible(piece), False
        text = self._held + piece
        if may_stop and (found := stops.find(text, len(self._held))):
            self._held, self._partial = "", b""
            return stops.visible(text[: found.stop if self.keeps_stops else found.start]), True
        start = stops.partial_start(text)
        self._held = text[start:]
        return stops.visible(text[:start]), False

    def finish(self) -> str:
        """The text that was held back."""
        return self._stops.visible(self._held) + self._partial.decode(errors="replace")

    def _decode(self, token: int) -> str:
        data = self.token_bytes.in_text(token)
        if data and not self._has_text:
            data, self._has_text = self.token_bytes.at_start(token), True
        elif not data and token in self._shown_ids:
            data = self.token_bytes.of(token)
        if self._is_first:
            self._is_first, partial = False, self._prompt_end.partial_character
            if partial and utf_8_decode(partial + data[:1], "replace")[0][:1] != "\ufffd":
                self._partial, self.continues_character = partial, True
        text, used = utf_8_decode(data := self._partial + data, "replace")
        self._partial = data[used:]
        return text
