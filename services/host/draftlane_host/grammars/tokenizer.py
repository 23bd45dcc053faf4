"""A model's vocabulary, as llguidance is to see it."""

import json
from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper


def grammar_tokenizer(tokenizer_json: str, eos_token_ids: Sequence[int]) -> LLTokenizer:
    eos = list(eos_token_ids)
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer_json, eos)), eos_token=eos)


class _Vocabulary:
    """Mends two things in llguidance's own reading of a tokenizer.

    It takes every added token in angle brackets for a special one, which no text may hold, though a reply shows
    `<table>` as text. And it encodes forced text that spells a special token as that token, which the grammar refuses.
    """

    bos_token_id = None

    def __init__(self, tokenizer_json: str, eos_token_ids: list[int]) -> None:
        self._native = LLTokenizer(tokenizer_json, eos_token=eos_token_ids, slices=[])
        self.eos_token_id = eos_token_ids[0]
        self.tokens = [self._native.decode_bytes([token]) for token in range(self._native.vocab_size)]
        self._special = set(eos_token_ids)
        for added in json.loads(tokenizer_json)["added_tokens"]:
            if added["special"]:
                self._special.add(added["id"])
            elif not self.tokens[added["id"]]:
                self.tokens[added["id"]] = added["content"].encode()
        self.special_token_ids = sorted(self._special)

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, which the tokenizer's own may not if it normalises."""
        tokens = self._native.tokenize_bytes(text)
        if self._special.isdisjoint(tokens) and b"".join([self.tokens[token] for token in tokens]) == text:
            return tokens
        return self._native.greedy_tokenize(text.decode())
