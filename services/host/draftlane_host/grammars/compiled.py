"""One grammar of one tenant: its worker, and the replies that are waiting for that.

A pass waits only briefly for a worker. Whatever takes longer, or goes wrong, is left for `catch_up`, which runs outside
the passes when the coordinator puts the grammar again. Only there can a reply fail.
"""

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from draftlane_host.grammars.messages import Compile, Query, State, TryOut
from draftlane_host.grammars.process import WorkerFailedError, WorkerLateError, WorkerProcess
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.grammar import Grammar

# All are in a worker's processor time, for a vocabulary of up to _USUAL_VOCABULARY tokens. A larger one gets more.
_MAX_SECONDS = 0.5  # the limit for one request outside the passes
_PASS_SECONDS = 0.025  # how long a pass waits for one query
_AVERAGE_SECONDS = 0.002  # the limit on a grammar's average query in passes. Most take under a tenth of this.
_MOST_CREDIT_SECONDS = 0.2  # how far queries may exceed that average for a while
_USUAL_VOCABULARY = 65_536
_SECONDS_A_TOKEN = 1e-4  # allowed besides, for the tokens of a reply that a new worker has to read


class GrammarMissingError(Exception):
    """The coordinator must put the lane's grammar, and then repeat its call."""


def unenforceable(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"the schema or grammar cannot be enforced: {cause}")


@dataclass(eq=False)
class Reply:
    """One lane's tokens under a grammar. They only ever grow."""

    id: int
    tokens: list[int] = field(default_factory=list)
    prepared: tuple[int, State] | None = None  # the state after so many tokens, if it was worked out outside a pass
    failure: str = ""


class CompiledGrammar:
    def __init__(
        self, grammar: Grammar, fork: Callable[[], Connection], vocabulary_size: int, on_growth: Callable[[], None]
    ) -> None:
        """The grammar has no worker until the first `catch_up`."""
        self.is_closed = False
        self.seconds_spent = 0.0  # the time that its workers have spent on queries
        self._grammar = grammar
        self._fork = fork
        self._on_growth = on_growth
        self._scale = max(1.0, vocabulary_size / _USUAL_VOCABULARY)
        self._credit_seconds = _MOST_CREDIT_SECONDS
        self._reply_ids = itertools.count()
        self._replies: weakref.WeakSet[Reply] = weakref.WeakSet()
        self._ended_reply_ids: deque[int] = deque()

        self._lock = threading.Lock()  # for all that follows
        self._worker: WorkerProcess | None = None
        self._tokens_sent: weakref.WeakKeyDictionary[Reply, int] = weakref.WeakKeyDictionary()
        self._is_paused = False  # the worker is in the middle of a query
        self._paused_reply: Reply | None = None  # the reply that this query is for, unless it is about drafts
        self._waiting: deque[Reply] = deque()

    @property
    def size_bytes(self) -> int:
        worker = self._worker
        return self._grammar.size_bytes + (worker.size_bytes if worker else 0)

    @property
    def is_in_use(self) -> bool:
        return bool(len(self._replies))

    @property
    def is_behind(self) -> bool:
        """Whether `catch_up` has anything to do."""
        return not self._worker or self._is_paused or bool(self._waiting) or self._lock.locked()

    def new_reply(self) -> Reply:
        reply = Reply(next(self._reply_ids))
        self._replies.add(reply)
        weakref.finalize(reply, self._ended_reply_ids.append, reply.id).atexit = False
        return reply

    def look_up(self, reply: Reply, drafts: Sequence[int], *, wants_mask: bool) -> State:
        """Returns the state after the reply and these drafts, for a pass.

        Raises GrammarMissingError if that must wait.
        """
        if reply.failure:
            raise unenforceable(reply.failure)
        if not drafts and reply.prepared and reply.prepared[0] == len(reply.tokens):
            return reply.prepared[1]
        if self._lock.acquire(blocking=False):
            try:
                if state := self._look_up_quickly(reply, drafts, wants_mask):
                    return state
            finally:
                self._lock.release()
        raise GrammarMissingError

    def _look_up_quickly(self, reply: Reply, drafts: Sequence[int], wants_mask: bool) -> State | None:
        worker = self._worker
        if not worker or self._is_paused:
            return None
        if self._credit_seconds > 0:
            query = self._query(reply, len(reply.tokens), drafts, wants_mask=wants_mask)
            try:
                return self._metered(worker, lambda: worker.ask(query, _PASS_SECONDS * self._scale))
            except WorkerLateError:
                self._is_paused = True
                self._paused_reply = None if drafts else reply
                return None
            except WorkerFailedError:
                self._discard_worker()
        if not drafts and reply not in self._waiting:
            self._waiting.append(reply)
        return None

    def catch_up(self) -> None:
        """Does what the passes have left, for one reply. Raises InvalidRequestError if the grammar does not compile."""
        with self._lock:
            if self._is_paused:
                self._finish_paused_query()
            if self._waiting:
                self._prepare(self._waiting.popleft())
            elif not self._worker:
                self._start_worker()

    def close(self) -> None:
        self.is_closed = True
        if worker := self._worker:
            worker.kill()

    def _finish_paused_query(self) -> None:
        worker = self._worker
        reply = self._paused_reply
        assert worker
        try:
            self._metered(worker, lambda: worker.resume(self._seconds_for(reply)))
        except WorkerLateError:
            self._discard_worker()
            if reply:
                reply.failure = self._too_slow("one token")
        except WorkerFailedError:
            self._discard_worker()
        self._is_paused = False
        self._paused_reply = None
        if reply:
            self._waiting.appendleft(reply)

    def _prepare(self, reply: Reply) -> None:
        """Works out a reply's next state.

        Other replies may have filled the worker's memory or its cache of states, so a reply fails only if it fails in a
        new worker.
        """
        length = len(reply.tokens)
        if self._worker and not reply.failure:
            with suppress(WorkerFailedError):
                self._prepare_with(self._worker, reply, length)
                return
        if not reply.failure:
            try:
                self._prepare_with(self._start_worker(), reply, length)
            except WorkerFailedError as error:
                reply.failure = "" if self.is_closed else str(error)

    def _prepare_with(self, worker: WorkerProcess, reply: Reply, length: int) -> None:
        query = self._query(reply, length, (), wants_mask=True)
        try:
            reply.prepared = length, self._metered(worker, lambda: worker.ask(query, self._seconds_for(reply)))
        except WorkerLateError:
            self._discard_worker()
            reply.failure = self._too_slow("one token")
        except WorkerFailedError:
            self._discard_worker()
            raise

    def _start_worker(self) -> WorkerProcess:
        worker = WorkerProcess(self._fork())
        try:
            for request, what in ((Compile(self._grammar.parts), "compiling it"), (TryOut(), "trying it out")):
                try:
                    worker.ask(request, self._seconds_for(None))
                except WorkerLateError:
                    raise unenforceable(self._too_slow(what)) from None
                except WorkerFailedError as error:
                    raise unenforceable(str(error)) from None
        except BaseException:
            worker.kill()
            raise
        self._worker = worker
        self._tokens_sent.clear()
        if self.is_closed:
            worker.kill()
        return worker

    def _discard_worker(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker = None

    def _query(self, reply: Reply, length: int, drafts: Sequence[int], *, wants_mask: bool) -> Query:
        new_tokens = reply.tokens[self._tokens_sent.get(reply, 0) : length]
        self._tokens_sent[reply] = length
        ended = [self._ended_reply_ids.popleft() for _ in range(len(self._ended_reply_ids))]
        return Query(reply.id, new_tokens, drafts, wants_mask, ended)

    def _metered(self, worker: WorkerProcess, ask: Callable[[], State]) -> State:
        """Counts the time and the memory that a query has taken."""
        seconds_before = worker.processor_seconds
        bytes_before = worker.size_bytes
        try:
            state = ask()
        finally:
            if worker.size_bytes > bytes_before:
                self._on_growth()
        seconds = worker.processor_seconds - seconds_before
        self.seconds_spent += seconds
        credit = self._credit_seconds + _AVERAGE_SECONDS * self._scale - seconds
        self._credit_seconds = max(-_MOST_CREDIT_SECONDS, min(_MOST_CREDIT_SECONDS, credit))
        return state

    def _seconds_for(self, reply: Reply | None) -> float:
        return _MAX_SECONDS * self._scale + (_SECONDS_A_TOKEN * len(reply.tokens) if reply else 0)

    def _too_slow(self, what: str) -> str:
        return f"it is too complex: {what} takes over {_MAX_SECONDS * self._scale:.2g} seconds"
