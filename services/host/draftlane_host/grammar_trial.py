"""Compiles each new grammar first in a process of its own, whose time and memory the kernel limits.

llguidance has limits for some of its work, but a schema can still take minutes, gigabytes or the whole stack. The
trials are forked from one small helper, which runs this module, since a service has threads and perhaps a GPU.
"""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from, regex_to_lark

from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.grammar import Grammar, Part, Syntax

MAX_SECONDS, MAX_MIB = 0.5, 128  # of processor time; of address space, beyond the helper's own
LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)

_STUCK_SECONDS = 5  # on the clock, for one that has stopped without using the processor
_MOST_CHARACTERS = 250
_TOKEN_IDS = re.compile(r"<\[[\d\s,^-]+\]>")


class GrammarTrials:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._helper: subprocess.Popen[str] | None = None

    def run(self, grammar: Grammar) -> tuple[str, int]:
        """The grammar as llguidance takes it, and the bytes that compiling it took."""
        with self._lock:
            if not self._helper or self._helper.poll() is not None:
                self._helper = self._start()
            assert self._helper.stdout
            print(json.dumps(grammar.parts), file=self._helper.stdin, flush=True)
            answer = json.loads(self._helper.stdout.readline())
        if "error" in answer:
            raise unenforceable(answer["error"])
        return answer["text"], answer["size_bytes"]

    def _start(self) -> "subprocess.Popen[str]":
        """It ends when its input does. A session of its own keeps Ctrl+C from it."""
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        environment = os.environ | {"RUST_BACKTRACE": "0"}  # printing one when memory has run out can deadlock
        command = sys.executable, "-P", "-m", __name__
        helper = subprocess.Popen(command, **pipes, env=environment, text=True, start_new_session=True)
        weakref.finalize(self, helper.communicate).atexit = False
        return helper


def unenforceable(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"the schema or grammar cannot be enforced: {cause}")


def cause_in(error: str) -> str:
    """Its other lines quote the grammar, and a gRPC status has room for little."""
    first, *rest = error.strip().split("\n")
    reasons = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join(line[:_MOST_CHARACTERS] for line in (first, *reasons[:1]))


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


def _compile(parts: Sequence[Part], any_bytes: LLTokenizer) -> dict[str, Any]:
    """With a vocabulary of single bytes, in which one special token stands for all that the grammar names by id."""
    before = psutil.Process().memory_info()
    for limit, most in ((resource.RLIMIT_AS, before.vms + MAX_MIB * 2**20), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    signal.alarm(_STUCK_SECONDS)
    text = json.dumps({"grammars": list(map(_converted, parts))})
    matcher = LLMatcher(any_bytes, _TOKEN_IDS.sub("<[256]>", text), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()
    if matcher.stop_reason() == "NoExtensionBias":
        return {"error": "no text matches it"}
    if matcher.is_error():
        return {"error": cause_in(matcher.get_error())}
    if warnings := matcher.get_grammar_warnings():  # each is of something that would go unenforced
        return {"error": cause_in(warnings[0])}
    return {"text": text, "size_bytes": len(text) + max(0, psutil.Process().memory_info().vms - before.vms)}


def _serve() -> None:
    any_bytes = LLTokenizer("byte")
    for line in sys.stdin:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                answer = _compile([Part(*each) for each in json.loads(line)], any_bytes)
            except (ValueError, RecursionError) as error:
                answer = {"error": cause_in(str(error))}
            except BaseException:
                os._exit(1)
            with os.fdopen(writing, "w") as pipe:
                json.dump(answer, pipe)
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as pipe:
            output = pipe.read()
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            spent = f"{MAX_SECONDS} seconds" if status == -signal.SIGPROF else f"{MAX_MIB} MiB, or nests too deeply"
            output = json.dumps({"error": f"it is too complex: compiling it takes over {spent}"})
        print(output, flush=True)


if __name__ == "__main__":
    _serve()
