"""A model's chat template, in the dialect that transformers defines. That is not imported, since it imports torch."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftlane.errors import InvalidRequestError
from draftlane.request import DeveloperMessage, Message


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.literal_text = ""  # all its strings, with a null character between each two
        self.fault: str | None = None  # why it cannot render the simplest chat
        self._special_tokens, self._knows_developer = special_tokens, False
        self._template: jinja2.Template | None = None
        if not source:
            return
        try:
            tree = (environment := _environment()).parse(source)
            literals = {node.data for node in tree.find_all(nodes.TemplateData)}
            literals |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
            self.literal_text, self._knows_developer = "\0".join(literals), "developer" in literals
            self._template = environment.from_string(source)
            self.render([Message("user", "Hello")])
        except jinja2.TemplateSyntaxError as error:
            self.fault = f"the model's chat template is not valid: line {error.lineno}: {error.message}"
        except InvalidRequestError as error:
            self.fault = str(error)

    def render(self, messages: Sequence[Message]) -> str:
        if not self._template:
            cause = self.fault or "the model has no chat template"
            raise InvalidRequestError(f"{cause}, so it needs a raw prompt (--raw, or /v1/completions)")
        variables = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._template.render(messages=list(map(self._as_seen, messages)), **variables)
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).encode(errors="replace").decode()  # it may quote a masked message
            raise InvalidRequestError(f"the chat template refused the messages: {cause}") from None

    def _as_seen(self, message: Message) -> dict[str, str]:
        if isinstance(message, DeveloperMessage) and not self._knows_developer:
            return message.as_dict() | {"role": "system"}
        return message.as_dict()


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only writes what it encloses."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _format_now}
    return environment


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
