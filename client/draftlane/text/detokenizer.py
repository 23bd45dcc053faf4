"""A reply's text, built a token at a time, so that it never depends on how many tokens a round gave."""

from codecs import utf_8_decode
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import islice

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
    def __init__(self, token_bytes: TokenBytes, prompt_end: PromptEnd, *, shown_ids: Container[int] = ()) -> None:
        """`shown_ids` are the special tokens that have text."""
        self.token_bytes = token_bytes
        self.num_characters = 0  # decoded so far
        self.continues_character = False  # the prompt ends inside a character, which the reply has taken over
        self._shown_ids = shown_ids
        self._prompt_end = prompt_end
        self._has_text = prompt_end.has_text
        self._is_first = True
        self._partial = b""  # of a character

    def add(self, token: int) -> str:
        """Returns the characters that the token completes."""
        piece = self._decode(token)
        self.num_characters += len(piece)
        return piece

    def finish(self) -> str:
        """What is left of a character that was never completed."""
        return self._partial.decode(errors="replace")

    def _decode(self, token: int) -> str:
        data = self.token_bytes.in_text(token)
        if data and not self._has_text:
            data = self.token_bytes.at_start(token)
            self._has_text = True
        elif not data and token in self._shown_ids:
            data = self.token_bytes.of(token)
        if self._is_first:
            partial = self._prompt_end.partial_character
            self._is_first = False
            if partial and utf_8_decode(partial + data[:1], "replace")[0][:1] != "\ufffd":
                self._partial = partial
                self.continues_character = True
        text, used = utf_8_decode(data := self._partial + data, "replace")
        self._partial = data[used:]
        return text
