"""Which tokens only a chat template may write, and how the same characters from anyone else stay ordinary text.

A token needs its first character and its last. So a message is masked by putting stand-ins for every such character,
and whatever the template then joins, trims or removes, any control token that comes out is the template's own.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from tokenizers import AddedToken, Tokenizer

from draftlane.errors import InvalidRequestError

# As in <|im_start|>. Brackets alone say nothing: Gemma has <table> for a word.
_BARRED = re.compile(r"\s*(<[|\uff5c].*>|<.*[|\uff5c]>)\s*")


def stand_in(index: int) -> str:
    """A lone surrogate, which valid text never holds."""
    return chr(0xD800 + index)


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template_text: str, listed: Collection[str]) -> None:
        """`listed` is the model's own list, if it has one. Other added tokens, such as runs of spaces, are words."""

        def is_control(token: AddedToken) -> bool:
            text = token.content
            by_name = text in listed if listed else bool(_BARRED.fullmatch(text))
            return not text.isspace() and (token.special or by_name or text in template_text)

        added = tokenizer.get_added_tokens_decoder()
        self.ids = {token.content: token_id for token_id, token in added.items() if is_control(token)}
        self.pattern = re.compile(_longest_of(sorted(self.ids)) or "(?!)")
        edges = sorted({text.strip()[place] for text in self.ids for place in (0, -1)})
        self._stand_ins = {character: stand_in(index) for index, character in enumerate(edges)}
        # The token for unknown characters is how ordinary text is encoded.
        unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", "<unk>") or "")
        self._guarded_ids = frozenset(self.ids.values()) - {unknown}

        # A twin of the tokenizer, in which each control token answers only to a secret name.
        secret = secrets.token_hex(16)
        self._secret_names = {text: f"\ue000{secret}{token_id}\ue001" for text, token_id in self.ids.items()}
        self._twin = Tokenizer(tokenizer.model)
        self._twin.normalizer = tokenizer.normalizer
        self._twin.pre_tokenizer = tokenizer.pre_tokenizer
        renamed = {
            token_id: AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if (name := self._secret_names.get(token.content))
            else token
            for token_id, token in added.items()
        }
        self._twin.add_tokens(list(renamed.values()))
        self._from_twin = {self._twin.token_to_id(token.content): token_id for token_id, token in renamed.items()}

    def mask(self, text: str) -> str:
        for character, replacement in self._stand_ins.items():
            text = text.replace(character, replacement)
        return text

    def mend_escapes(self, masked: str, plain: str) -> str:
        """A template that writes a message as JSON in ASCII, or as a repr, has escaped the stand-ins in it."""
        for replacement in self._stand_ins.values():
            if (escape := ascii(replacement)[1:-1]) not in plain:
                masked = masked.replace(escape, replacement)
        return masked

    def written_in(self, text: str) -> list[int]:
        return [self.ids[match[0]] for match in self.pattern.finditer(text)]

    def are_among(self, tokens: Iterable[int], written: Sequence[int]) -> bool:
        """Whether each control token in `tokens` is one of those written, in order."""
        remaining = iter(written)
        return all(token in remaining for token in tokens if token in self._guarded_ids)

    def encode(self, masked: str) -> list[int]:
        """Gives the control tokens that are spelt out in `masked`, and no others."""
        text = self.pattern.sub(lambda match: self._secret_names[match[0]], masked)
        for character, replacement in self._stand_ins.items():
            text = text.replace(replacement, character)
        tokens = []
        for token in self._twin.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            if token in self._from_twin:
                tokens.append(self._from_twin[token])
            else:
                tokens += self._spelt_out(token) if token in self._guarded_ids else [token]
        return tokens

    def _spelt_out(self, token: int) -> list[int]:
        """Some vocabularies build a control token from its characters, as they would a word."""
        model = self._twin.model
        tokens = [part.id for character in model.id_to_token(token) for part in model.tokenize(character)]
        if not self._guarded_ids.isdisjoint(tokens):
            raise InvalidRequestError(f"this tokenizer cannot encode {model.id_to_token(token)!r} as ordinary text")
        return tokens


def _longest_of(words: Sequence[str]) -> str:
    """A pattern for sorted words, as a trie: a model may have thousands, and a flat list would try each in turn."""
    branches = [
        re.escape(first) + _longest_of([word[1:] for word in group]) if first else ""
        for first, group in groupby(words, key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})" if len(branches) > 1 else "".join(branches)
