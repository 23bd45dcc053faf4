"""A single token's bytes. The tokenizer gives only text, and a token may end inside a character."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

from tokenizers import Tokenizer

_SHOWN_AS_THEMSELVES = frozenset((*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)))


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        stand_ins = count(0x100)
        self._byte_level = {chr(b if b in _SHOWN_AS_THEMSELVES else next(stand_ins)): b for b in range(0x100)}
        self._is_byte_level = tokenizer.decoder is not None and tokenizer.decoder.decode(["Ã©"]) == "é"
        self._own: dict[int, bytes] = {}
        self._in_text: dict[int, bytes] = {}

    def of(self, token: int) -> bytes:
        """Empty for an id that only pads the vocabulary."""
        if token not in self._own:
            self._own[token] = self._read(token)
        return self._own[token]

    def _read(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level and token not in self._added and set(piece) <= self._byte_level.keys():
            return bytes(map(self._byte_level.__getitem__, piece))
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's fallback
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def in_text(self, token: int) -> bytes:
        """What it adds to a text that has begun. A special token adds nothing."""
        if token not in self._in_text:
            alone = self._tokenizer.decode([token])
            self._in_text[token] = self._as_bytes(token, self._tokenizer.decode([token, token])[len(alone) :])
        return self._in_text[token]

    def at_start(self, token: int) -> bytes:
        """Some tokenizers drop the space that starts a text."""
        return self._as_bytes(token, self._tokenizer.decode([token]))

    def joined(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self.pieces(tokens))

    def pieces(self, tokens: Iterable[int]) -> Iterator[bytes]:
        """What each adds to their text."""
        rest = iter(tokens)
        for token in rest:
            yield self.at_start(token) if self.in_text(token) else b""
            if self.in_text(token):
                yield from map(self.in_text, rest)

    def _as_bytes(self, token: int, text: str) -> bytes:
        if token in self.special_ids:
            return b""
        return self.of(token) if "\ufffd" in self._tokenizer.decode([token]) else text.encode()
