"""The grammars that a service has compiled. Any thread may put one, while passes go on."""

import threading
import time
from functools import partial
from multiprocessing.connection import Connection

from llguidance import get_version

from draftlane_host.grammars.compiled import CompiledGrammar
from draftlane_host.grammars.launcher import Launcher
from draftlane_host.grammars.matcher import MaskLayout, Matcher
from draftlane_host.grammars.messages import Setup
from draftlane_host.uploads import UploadTable
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.grammar import Grammar
from draftlane_proto.messages import Entry
from draftlane_runtime.loading.tokenizer import Vocabulary
from draftlane_runtime.sampler import mask_bytes

ENGINE = f"{get_version()} rules 2"  # the number rises with any change of ours to a mask
MAX_CACHED = 512
MAX_CACHED_BYTES = 2**29
MAX_IDLE = 32  # the most cached grammars that no lane is following
_NEW_SECONDS = 30.0  # a grammar that has been put is expected to get its lanes within this time

_Key = tuple[bytes, str]  # a tenant's salt, and a grammar's digest


class Grammars:
    def __init__(self, vocabulary: Vocabulary, num_logits: int) -> None:
        self._setup = Setup(vocabulary.tokenizer_json, vocabulary.eos_token_ids)
        self._num_logits = num_logits
        self._layout = MaskLayout(mask_bytes(num_logits), sum(1 << token for token in vocabulary.eos_token_ids))
        self._work_lock = threading.Lock()  # work outside the passes takes one processor at most
        self._launcher: Launcher | None = None
        self._cache_lock = threading.Lock()  # for adding and dropping grammars
        self._cached = UploadTable[_Key, CompiledGrammar](time.monotonic)
        self._expected_until: dict[_Key, float] = {}  # for those that no lane has followed since they were put

    @property
    def size_bytes(self) -> int:
        with self._cache_lock:
            return sum(each.size_bytes for each in self._cached.by_last_use().values())

    def refusal(self) -> str:
        """Why this model's replies cannot be held to any grammar, or nothing. The first call may take seconds."""
        if not self._setup.eos_token_ids:
            return "it has no end-of-text token"
        if not self._launcher or not (self._launcher.is_alive or self._launcher.refusal):
            self._launcher = Launcher(self._setup)
        return self._launcher.refusal

    def put(self, salt: bytes, grammar: Grammar) -> float:
        """Compiles the grammar, or does the work that passes have left for it. Returns the seconds that this took."""
        key = salt, grammar.digest
        if (compiled := self._cached.use(key)) and not compiled.is_behind:
            return 0.0
        with self._work_lock:
            if cause := self.refusal():
                raise InvalidRequestError(f"this model's replies cannot be held to a schema or grammar: {cause}")
            started = time.monotonic()
            trim = partial(self._trim, key)
            compiled = self._cached.use(key) or CompiledGrammar(grammar, self._fork, self._num_logits, trim)
            compiled.catch_up()
            with self._cache_lock:
                if not compiled.is_closed:
                    self._cached.add(key, compiled)
                    self._expected_until[key] = time.monotonic() + _NEW_SECONDS
            trim()
            return time.monotonic() - started

    def follow(self, matcher: Matcher | None, entry: Entry, held: list[int], uncached: list[int]) -> Matcher | None:
        """Brings a lane's matcher to the end of an entry, or makes a new one. None if the grammar has not been put.

        `held` and `uncached` are the lane's tokens: those that the service had, and the rest.
        """
        key = entry.salt, entry.grammar_digest
        if not (compiled := self._cached.use(key)):
            return None
        self._expected_until.pop(key, None)
        start = entry.prompt_length
        tokens = held[start:] + uncached[max(0, start - len(held)) :]
        if matcher and (matcher.grammar is not compiled or tokens[: len(matcher.reply.tokens)] != matcher.reply.tokens):
            matcher = None
        if not matcher:
            matcher = Matcher(compiled, self._layout, compiled.new_reply())
        matcher.commit(tokens[len(matcher.reply.tokens) :])
        return matcher

    def close(self) -> None:
        """Ends every worker."""
        with self._cache_lock:
            for key in self._cached.by_last_use():
                self._drop(key)
        self._launcher = None

    def _fork(self) -> Connection:
        assert self._launcher
        return self._launcher.fork()

    def _trim(self, growing: _Key) -> None:
        """Drops idle grammars, longest unused first, and then the largest. A lane that needs one has it put again.

        The one that has just grown stays, or its reply would only grow it again, for ever.
        """
        with self._cache_lock:
            cached = self._cached.by_last_use()
            now = time.monotonic()
            others = [key for key in cached if key != growing]
            idle = [key for key in others if not cached[key].is_in_use and self._expected_until.get(key, 0) < now]
            while len(idle) > MAX_IDLE:
                self._drop(idle.pop(0))
            while len(self._cached) > MAX_CACHED:
                self._drop(idle.pop(0) if idle else next(key for key in self._cached.by_last_use() if key != growing))
            sizes = {key: each.size_bytes for key, each in self._cached.by_last_use().items()}
            excess = sum(sizes.values()) - MAX_CACHED_BYTES
            for key in dict.fromkeys([*idle, *sorted(sizes, key=sizes.__getitem__, reverse=True)]):
                if excess > 0 and key != growing:
                    self._drop(key)
                    excess -= sizes[key]

    def _drop(self, key: _Key) -> None:
        self._cached.remove(key).close()
        self._expected_until.pop(key, None)
