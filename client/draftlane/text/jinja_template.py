"""Runs a template in the dialect of Jinja that transformers defines. That is not imported, since it imports torch."""

import itertools
import json
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftlane.errors import InvalidRequestError
from draftlane.text.abandonment import stop_if_abandoned

MAX_SECONDS = 3  # of a processor, for one rendering. Some templates go through all the messages for each one.
_STEPS_BETWEEN_CHECKS = 1024


class Verbatim(str):
    """Text that `tojson` leaves as it is."""


class JinjaTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises jinja2.TemplateSyntaxError."""
        self._environment = _Environment()
        self._special_tokens = special_tokens
        tree = self._environment.parse(source)
        self.literals = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        self.literals |= {node.data for node in tree.find_all(nodes.TemplateData)}
        self._template = self._environment.from_string(source)

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any], *, generation_prompt: bool) -> str:
        own = {"messages": messages, "add_generation_prompt": generation_prompt}
        self._environment.thread.deadline = time.thread_time() + MAX_SECONDS
        try:
            return self._template.render({"documents": None, "tools": None, **variables, **self._special_tokens, **own})
        except TemplateTooSlowError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).encode(errors="replace").decode()  # it may quote a masked message
            raise InvalidRequestError(f"the chat template refused the messages: {cause}") from None


class TemplateTooSlowError(InvalidRequestError):
    pass


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with a time limit.

    Each look-up of a field or an item can end a rendering that is too long, or no longer wanted.
    """

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
        self.filters["tojson"] = _to_json
        self.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
        self.thread = threading.local()
        self._steps = itertools.count(1)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def _step(self) -> None:
        if next(self._steps) % _STEPS_BETWEEN_CHECKS == 0:
            stop_if_abandoned()
            if time.thread_time() > getattr(self.thread, "deadline", float("inf")):
                raise TemplateTooSlowError(f"the chat template takes over {MAX_SECONDS} seconds for so many messages")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only writes what it encloses."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if isinstance(value, Verbatim):
        return value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
