"""The grammars that a service has compiled. Any thread may put one, while passes go on."""

import random
import threading
from collections import OrderedDict
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, get_version

from draftlane_host.grammar_trial import LIMITS, GrammarTrials, cause_in
from draftlane_host.lane_table import CachedLane
from draftlane_host.matcher import Compiled, Matcher
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.grammar import Grammar
from draftlane_proto.messages import Entry
from draftlane_runtime.loading.tokenizer import Vocabulary
from draftlane_runtime.sampler import mask_bytes

ENGINE = f"{get_version()} rules 1"  # the number rises with any change of ours that could change a mask
MAX_CACHED, MAX_CACHED_BYTES = 1024, 2**28
_TRIED_TOKENS = 48


class Grammars:
    def __init__(self, vocabulary: Vocabulary, num_logits: int) -> None:
        self._vocabulary, self._mask_bytes = vocabulary, mask_bytes(num_logits)
        self._trials, self._lock = GrammarTrials(), threading.Lock()
        self._cached: OrderedDict[tuple[bytes, str], Compiled] = OrderedDict()  # least recently used first

    @cached_property
    def tokenizer(self) -> LLTokenizer | str:
        """Or why there is none. Making it holds the GIL for a third of a second."""
        if not (eos := list(self._vocabulary.eos_token_ids)):
            return "it has no end-of-text token"
        try:
            return LLTokenizer(self._vocabulary.tokenizer_json.decode(), eos_token=eos)
        except ValueError as error:
            return cause_in(str(error))

    def put(self, salt: bytes, grammar: Grammar) -> None:
        if self._find(salt, grammar.digest):
            return
        if isinstance(tokenizer := self.tokenizer, str):
            raise InvalidRequestError(f"this model's replies cannot be held to a schema or grammar: {tokenizer}")
        text, size_bytes = self._trials.run(grammar)
        compiled = Compiled(
            digest=grammar.digest,
            start=LLMatcher(tokenizer, text, log_level=0, limits=LIMITS),
            tokenizer=tokenizer,
            eos_mask=sum(1 << token for token in self._vocabulary.eos_token_ids),
            mask_bytes=self._mask_bytes,
            size_bytes=size_bytes,
        )
        _try_out(Matcher(compiled))
        with self._lock:
            cached = self._cached
            cached[salt, grammar.digest] = compiled
            while len(cached) > MAX_CACHED or sum(each.size_bytes for each in cached.values()) > MAX_CACHED_BYTES:
                cached.popitem(last=False)

    def follow(self, lane: CachedLane, entry: Entry, uncached: list[int]) -> Matcher | None:
        """Brings the matcher of a lane that has just been opened to the entry's end. None without its grammar."""
        if not (lane.matcher and lane.matcher.grammar.digest == entry.grammar_digest):
            compiled = self._find(entry.salt, entry.grammar_digest)
            lane.matcher = Matcher(compiled) if compiled else None
        if lane.matcher:
            held, start = lane.history.tokens, entry.prompt_length
            lane.matcher.move_to(held[start:] + uncached[max(0, start - len(held)) :])
        return lane.matcher

    def _find(self, salt: bytes, digest: str) -> Compiled | None:
        with self._lock:
            if compiled := self._cached.get((salt, digest)):
                self._cached.move_to_end((salt, digest))
            return compiled


def _try_out(walker: Matcher) -> None:
    """A regex's states are made only as they are needed. One that explodes mostly does so within a few tokens."""
    generator = random.Random(0)
    for _ in range(_TRIED_TOKENS):
        words = np.frombuffer(walker.mask(may_end=False), "<u4")
        if walker.is_over or not len(filled := words.nonzero()[0]):
            return
        word = int(generator.choice(filled))
        walker.advance([32 * word + generator.choice([bit for bit in range(32) if int(words[word]) >> bit & 1])])
