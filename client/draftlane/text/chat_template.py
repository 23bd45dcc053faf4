"""A model's chat template, in the dialect that transformers defines. That is not imported, since it imports torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftlane.chat.messages import DeveloperMessage, Message
from draftlane.chat.options import PLAIN_CHAT, ChatOptions
from draftlane.errors import InvalidRequestError
from draftlane.text.call_formats.hermes import Hermes
from draftlane.text.call_formats.interface import CallFormat
from draftlane.text.call_formats.registry import choose_call_format
from draftlane.text.tool_prompt import arguments_of, with_tools_as_text

_END = "\ue002the message ends here\ue003"


@dataclass(frozen=True)
class Chat:
    """As a template sees it."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any]  # the caller's, and `tools`
    options: ChatOptions


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.literal_text = ""  # all its strings, with a null character between each two
        self.fault: str | None = None  # why it cannot render the simplest chat
        self._special_tokens, self._literals, self._reads_tools = special_tokens, set[str](), False
        self._template: jinja2.Template | None = None
        if not source:
            return
        try:
            tree = (environment := _environment()).parse(source)
            own = choose_call_format("auto", "\0".join(_literals(tree)))
            if own and own.preamble and "tool_calls" not in source:
                tree = environment.parse(source := " ".join(own.preamble.split()) + source)
            self._literals = _literals(tree)
            self.literal_text = "\0".join(self._literals)
            # One that lists tools but never writes a message's calls would lose them.
            names = {node.name for node in tree.find_all(nodes.Name)}
            self._reads_tools = "tools" in names and "tool_calls" in source
            self._template = environment.from_string(source)
            self.render(self.prepare([Message("user", "Hello")]))
        except jinja2.TemplateSyntaxError as error:
            self.fault = f"the model's chat template is not valid: line {error.lineno}: {error.message}"
        except InvalidRequestError as error:
            self.fault = str(error)

    def call_format(self, options: ChatOptions) -> CallFormat:
        return self._own_format(options) or Hermes()

    def prepare(self, messages: Sequence[Message], options: ChatOptions = PLAIN_CHAT) -> Chat:
        tools, call_format = options.offered_tools, None
        has_tools = tools or any(each.tool_calls or each.tool_call_id for each in messages)
        if has_tools and not (call_format := self._own_format(options)):
            messages, tools = with_tools_as_text(messages, tools), ()
        variables = {"documents": None, **options.template_kwargs, "tools": [each.as_dict() for each in tools] or None}
        return Chat([self._as_seen(each, call_format) for each in messages], variables, options)

    def render(self, chat: Chat) -> str:
        if not self._template:
            cause = self.fault or "the model has no chat template"
            raise InvalidRequestError(f"{cause}, so it needs a raw prompt (--raw, or /v1/completions)")
        messages, continues = chat.messages, chat.options.continue_final_message
        if continues:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _END}]
        own = {"messages": messages, "add_generation_prompt": chat.options.add_generation_prompt and not continues}
        try:
            text = self._template.render({**chat.variables, **self._special_tokens, **own})
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).encode(errors="replace").decode()  # it may quote a masked message
            raise InvalidRequestError(f"the chat template refused the messages: {cause}") from None
        if continues and _END not in text:
            raise InvalidRequestError("the chat template leaves out the final message, so it cannot be continued")
        return text.rpartition(_END)[0] if continues else text

    def _own_format(self, options: ChatOptions) -> CallFormat | None:
        chosen = choose_call_format(options.tool_call_parser, self.literal_text)
        return chosen if self._reads_tools else None

    def _as_seen(self, message: Message, call_format: CallFormat | None) -> dict[str, Any]:
        seen = message.as_dict()
        if isinstance(message, DeveloperMessage) and "developer" not in self._literals:
            seen["role"] = "system"
        if call_format:
            for call, fields in zip(message.tool_calls, seen.get("tool_calls", ()), strict=True):
                fields["id"], fields["function"]["arguments"] = call_format.id_for_template(call.id), arguments_of(call)
            if message.tool_call_id:
                seen["tool_call_id"] = call_format.id_for_template(message.tool_call_id)
        return seen


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only writes what it encloses."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _literals(tree: nodes.Template) -> set[str]:
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return constants | {node.data for node in tree.find_all(nodes.TemplateData)}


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
