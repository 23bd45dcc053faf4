"""Writes the one grammar that holds a whole reply: its thinking, and then its answer or its tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from draftlane.chat.options import ChatOptions, Tool
from draftlane.chat.structured import StructuredOutput
from draftlane.errors import InvalidRequestError
from draftlane.text.call_formats.interface import CallFormat, literal
from draftlane.text.call_formats.tagged import TaggedFormat, loosened, with_definitions
from draftlane.text.reasoning import Thinking
from draftlane.text.schemas import narrowed
from draftlane_proto.grammar import MAX_GRAMMAR_BYTES, Grammar, Part, Syntax

MAX_CALLS = 16  # that a grammar allows in one reply
_ANY = "/(?s:.*)/"


def write_grammar(
    answer: StructuredOutput | None,
    chat: ChatOptions,
    call_format: CallFormat | None,
    thinking: Thinking | None,
    marker_ids: Mapping[str, int],
) -> Grammar | None:
    """None if nothing is enforced. `marker_ids` has the tokens that llguidance never takes for text."""
    tools = chat.callable_tools if call_format else ()
    must_call = bool(tools) and chat.tool_choice != "auto"
    if not (answer or must_call or any(tool.strict for tool in tools)):
        return None
    writer, options = _Writer(marker_ids), []
    if answer and not must_call:
        options.append(writer.add_part(*_answer(answer)))
    if tools and call_format:
        options += writer.calls(chat, call_format, must_call=must_call, after_text=not (answer or must_call))
    return writer.finish(f"{writer.thought(thinking) if thinking else ''} ({' | '.join(options)})")


def _schema(schema: Mapping[str, Any] | str) -> tuple[Syntax, str]:
    assert not isinstance(schema, str)
    return _as_part(narrowed(schema))


def _as_part(schema: Mapping[str, Any]) -> tuple[Syntax, str]:
    return Syntax.JSON_SCHEMA, json.dumps(schema, ensure_ascii=False, separators=(",", ":"))


def _answer(answer: StructuredOutput) -> tuple[Syntax, str]:
    if answer.json is not None:
        return _schema(answer.json)
    if answer.choice:
        return Syntax.LARK, f"start: CHOICE\nCHOICE: {' | '.join(map(literal, answer.choice))}"
    return (Syntax.LARK_OR_GBNF, answer.grammar or "") if answer.regex is None else (Syntax.REGEX, answer.regex)


def _arguments(tool: Tool) -> dict[str, Any]:
    if tool.parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"the parameters of {tool.name} must have the type object")
    return {**(tool.parameters or {"properties": {}}), "type": "object"}


class _Writer:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._rules: list[str] = []
        self._parts: dict[tuple[Syntax, str], Part] = {}
        self._texts_up_to: dict[str, str] = {}
        self._tool_schema: Mapping[str, Any] = {}  # of the call that is being written
        self._size = 0  # of the parts

    def finish(self, start: str) -> Grammar:
        return Grammar(
            (Part("reply", Syntax.LARK, "\n".join([f"start: {start}", *self._rules])), *self._parts.values())
        )

    def add_part(self, syntax: Syntax, text: str) -> str:
        if (syntax, text) not in self._parts:
            self._parts[syntax, text], self._size = (
                Part(f"part{len(self._parts)}", syntax, text),
                self._size + len(text),
            )
        if self._size > MAX_GRAMMAR_BYTES:  # refused now, since each argument may bring all the definitions again
            self.finish("")
        return f"@{self._parts[syntax, text].name}"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.add_part(*_as_part(with_definitions(schema, self._tool_schema)))

    def named(self, rule: str) -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}: {rule}")
        return name

    def thought(self, thinking: Thinking) -> str:
        markers, label = thinking.format, literal(thinking.format.label) if thinking.format.label else ""
        rest = f"{self.up_to(markers.closer)} {literal(markers.gap) if markers.gap else ''}"
        return rest if thinking.is_open else f"({self.spell(markers.marker)} {label} {rest})?"

    def calls(self, chat: ChatOptions, form: CallFormat, *, must_call: bool, after_text: bool) -> list[str]:
        """The ways that the reply may go. With `after_text`, one is to make no call."""
        each = [self._call(form, tool, is_strict=must_call or tool.strict) for tool in chat.callable_tools]
        self._rules.append(f"call: {' | '.join(each)}")
        is_single = isinstance(chat.tool_choice, Tool) or not chat.parallel_tool_calls
        calls = form.calls_rule(self.spell, lambda rule: "" if is_single else f" ({rule}){{0,{MAX_CALLS - 1}}}")
        if not form.needs_opener:
            return [calls, *[self._text(form.opener, r"~/\s*\{(?s:.*)/")] * after_text]
        if after_text:
            return [f"{self.up_to(form.opener)} {calls}", self._text(form.opener)]
        return [f"{self.spell(form.opener)} {calls}"]

    def _call(self, form: CallFormat, tool: Tool, *, is_strict: bool) -> str:
        if not isinstance(form, TaggedFormat):
            arguments = self.add_part(*_schema(_arguments(tool) if is_strict else {"type": "object"}))
            return form.call_rule(self.spell, tool.name, arguments)
        self._tool_schema = narrowed(_arguments(tool) if is_strict else loosened(tool.parameters))
        return form.tagged_rule(self, tool.name, self._tool_schema)

    def spell(self, marker: str) -> str:
        return f"<[{self._marker_ids[marker]}]>" if marker in self._marker_ids else literal(marker)

    def _text(self, without: str, *conditions: str) -> str:
        """The parsers go by text, so a marker may not be spelt out either."""
        escaped = re.sub(r"([\[\]|/])", r"\\\1", without)
        terms = " & ".join([_ANY, f"~/(?s:.*){escaped}(?s:.*)/", *conditions])
        self._rules.append(f"{(name := f'TEXT{len(self._rules)}')}: {terms}")
        return name

    def up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        if marker in self._texts_up_to:
            return self._texts_up_to[marker]
        if marker in self._marker_ids:
            rule = f"{self._text(marker)} {self.spell(marker)}"
        else:
            self._rules.append(f"{(rule := f'lazy{len(self._rules)}')}[lazy]: {_ANY} {literal(marker)}")
        return self._texts_up_to.setdefault(marker, rule)
