"""The process that holds one compiled grammar, and the state of each reply that follows it."""

import json
import os
import random
import resource
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from draftlane_host.grammars.messages import Answer, Compile, Query, Request, State, TryOut
from draftlane_proto.grammar import Part, Syntax
from draftlane_proto.sampling import MAX_DEPTH

MAX_MIB = 128  # of address space, beyond what the launcher has

_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)
_TRIED_TOKENS = 48
_MOST_CHARACTERS = 250  # of each line of an error
_FAULTS_BETWEEN_MEASURES = 256  # measuring memory takes a millisecond, and it grows only by page faults
_PREFIXES = Syntax.PREFIX, Syntax.POSSIBLE_PREFIX


def serve(connection: Connection, tokenizer: LLTokenizer) -> None:
    """Answers requests until the service closes the connection. The service sees to the limits on time."""
    process = psutil.Process()
    _lower_limit(resource.RLIMIT_AS, process.memory_info().vms + MAX_MIB * 2**20)
    _lower_limit(resource.RLIMIT_CORE, 0)
    connection.send(os.getpid())
    worker = _Worker(tokenizer)
    size_bytes = 0
    measure_at = 0
    while True:
        request = connection.recv()
        state = State()
        error = ""
        try:
            state = worker.handle(request)
        except (ValueError, RecursionError) as failure:
            error = cause_in(str(failure))
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if faults >= measure_at:
            size_bytes = process.memory_full_info().uss
            measure_at = faults + _FAULTS_BETWEEN_MEASURES
        connection.send(Answer(state, error, time.process_time(), size_bytes))


def cause_in(error: str) -> str:
    """Shortens an error of llguidance's. Its other lines quote the grammar, and a gRPC status has room for little."""
    first, *rest = error.strip().split("\n")
    reasons = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join(line[:_MOST_CHARACTERS] for line in (first, *reasons[:1]))


def _lower_limit(limit: int, most: int) -> None:
    with suppress(ValueError):  # it is lower already
        resource.setrlimit(limit, (most, most))


class _Worker:
    """Answers the requests for one grammar. Its methods raise ValueError for whatever llguidance refuses."""

    _start: LLMatcher  # only ever copied. All its copies share one cache of the lexer's states.

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._replies: dict[int, LLMatcher] = {}

    def handle(self, request: Request) -> State:
        match request:
            case Compile():
                self._compile(request.parts)
            case TryOut():
                self._try_out()
            case Query():
                return self._look_up(request)
        return State()

    def _compile(self, parts: Sequence[Part]) -> None:
        grammars = [_converted(part) for part in parts if part.syntax not in _PREFIXES]
        self._start = LLMatcher(self._tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)
        _check(self._start)
        if warnings := self._start.get_grammar_warnings():  # each is of something that would go unenforced
            raise ValueError(warnings[0])
        for part in parts:
            if part.syntax in _PREFIXES:
                self._skip(part)
        first = self._start.deep_copy()
        first.compute_bitmask()
        if first.stop_reason() == "NoExtensionBias":
            raise ValueError("no text matches it")
        _check(first)

    def _skip(self, prefix: Part) -> None:
        after = self._start.deep_copy()
        if after.consume_tokens(self._tokenizer.tokenize_str(prefix.text)):
            self._start = after
        elif prefix.syntax == Syntax.PREFIX:
            raise ValueError("the message that is to be continued is not the start of anything that matches it")

    def _try_out(self) -> None:
        walker = self._start.deep_copy()
        generator = random.Random(0)
        ends = sum(1 << token for token in self._tokenizer.eos_tokens)
        for _ in range(_TRIED_TOKENS):
            allowed = int.from_bytes(walker.compute_bitmask(), "little") & ~ends
            _check(walker)
            if not allowed:
                return
            # The first allowed token from a random one on.
            skipped = generator.randrange(allowed.bit_length())
            allowed >>= skipped
            walker.consume_token(skipped + (allowed & -allowed).bit_length() - 1)

    def _look_up(self, query: Query) -> State:
        for reply_id in query.ended_reply_ids:
            self._replies.pop(reply_id, None)
        if query.reply_id not in self._replies:
            self._replies[query.reply_id] = self._start.deep_copy()
        matcher = self._replies[query.reply_id]
        _consume(matcher, query.new_tokens)
        if query.drafts:
            matcher = matcher.deep_copy()
            _consume(matcher, query.drafts)
        is_over = matcher.is_stopped()
        forced = matcher.compute_ff_tokens()[:MAX_DEPTH]
        usual = forced or self._tokenizer.tokenize_bytes(matcher.compute_ff_bytes())
        mask = matcher.compute_bitmask() if query.wants_mask else None
        _check(matcher)
        return State(is_over, forced, usual[0] if usual else None, mask)


def _consume(matcher: LLMatcher, tokens: Sequence[int]) -> None:
    """Gives the matcher the tokens.

    One that has reached its end goes on allowing the end-of-text token, however many follow.
    """
    for token in tokens:
        if not matcher.is_stopped():
            matcher.consume_token(token)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ValueError(matcher.get_error())


def _converted(part: Part) -> dict[str, Any]:
    match part.syntax:
        case Syntax.LARK:
            return {"name": part.name, "lark_grammar": part.text}
        case Syntax.JSON_SCHEMA:
            return {"name": part.name, "json_schema": json.loads(part.text)}
        case Syntax.REGEX:
            return {"name": part.name, "lark_grammar": f"start: /{regex_to_lark(part.text, 'd')}/"}
        case Syntax.LARK_OR_GBNF:
            return {"name": part.name, "lark_grammar": grammar_from("grammar", part.text)}
    raise ValueError(f"syntax {part.syntax} is unknown")
