"""Walks a request's grammar with llguidance, in this process and with no model."""

from functools import cache

import numpy as np

from draftlane.text.reply_format import ReplyFormat
from draftlane_host.grammars.messages import Compile, Query
from draftlane_host.grammars.tokenizer import grammar_tokenizer
from draftlane_host.grammars.worker import _Worker
from tests.support.formats import IDS, tokenizer
from tests.support.models import EOS

_CLOSING = [*b"\"']}),\n<", IDS['<|"|>'], EOS]


@cache
def _vocabulary():
    return grammar_tokenizer(tokenizer().to_str(), [EOS])


class Walker:
    def __init__(self, request, encoder):
        self.format = ReplyFormat.of(request, encoder.encode(request.prompt, 10**6, request.chat), encoder)
        self._tokenizer = encoder.tokenizer
        self._worker = _Worker(_vocabulary())
        self._walks = 0
        self._worker.handle(Compile(self.format.constraint.grammar.parts))

    def _allowed(self, tokens):
        mask = self._worker.handle(Query(self._walks, tokens, (), True, ())).mask
        return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")

    def accepts(self, text):
        self._walks += 1
        last = []
        for token in [*self._tokenizer.encode(text).ids, EOS]:
            if not self._allowed(last)[token]:
                return False
            last = [token]
        return True

    def sample(self, generator, endings=(), most_tokens=600):
        """A whole reply, or None if it goes on too long. It often tries one of `endings`, as chance would never do."""
        self._walks += 1
        tokens = []
        wanted = []
        while len(tokens) < most_tokens:
            weights = self._allowed(tokens[-1:]).astype(float)
            if not wanted and endings and generator.random() < 0.2:
                wanted = self._tokenizer.encode(generator.choice(endings)).ids
            if wanted and weights[wanted[0]]:
                token = wanted.pop(0)
            else:
                weights[128:256] *= 0.02
                weights[_CLOSING] *= 12
                token = generator.choices(range(len(weights)), weights)[0]
                wanted = []
            if token == EOS:
                return self._tokenizer.decode(tokens, skip_special_tokens=False)
            tokens.append(token)
        return None
