"""What a format says, for both the parser and the grammar.

A group of calls is an opener, a head, one JSON value and a closer. Only the JSON is never empty. tagged.py has
the formats that are not JSON.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from draftlane.chat.checks import json_object

Call = tuple[str, str]  # a name and its arguments
Schema = Mapping[str, Any]
Spell = Callable[[str], str]
"""Gives a marker in Lark: its token, if it has one."""
Repeat = Callable[[str], str]
"""Gives a further call's Lark as often as one is allowed."""

_BETWEEN_VALUES = re.compile(r"[\s,:]*")


class CallFormat(ABC):
    name: ClassVar[str]
    opener: ClassVar[str]
    closer: ClassVar[str] = ""
    inner_markers: ClassVar[tuple[str, ...]] = ()
    json_starts: ClassVar[str] = "{["
    longest_head: ClassVar[int] = 0  # apart from whitespace
    needs_opener: ClassVar[bool] = True  # if not, a JSON object that starts the reply is a call, and only that
    separators: ClassVar[str] = ""  # between groups, besides whitespace
    arguments_key: ClassVar[str] = "arguments"
    preamble: ClassVar[str] = ""  # in Jinja, for a template that writes no calls: it puts them in the messages' text

    @abstractmethod
    def is_written_by(self, template_text: str) -> bool: ...

    @abstractmethod
    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        """In Lark, all that follows the first opener. `call` is one call."""

    def call_rule(self, spell: Spell, name: str, arguments: str) -> str:
        return f"""{literal(f'{{"name": "{name}", "{self.arguments_key}": ')} {arguments} "}}\""""

    def read_json(self, head: str, value: str) -> list[Call]:
        json_object("a call", f'{{"": {value}}}')
        return self.read(head, value)

    def read(self, head: str, value: str) -> list[Call]:
        """The names and arguments in valid JSON, as they were written. Raises ValueError if it holds no calls."""
        return list(map(_read_call, _values_in(value) if value.startswith("[") else [value]))

    def new_id(self, digest: str) -> str:
        return f"call_{digest[:24]}"

    def id_for_template(self, call_id: str) -> str:
        return call_id


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _values_in(container: str) -> Iterator[str]:
    """An object's keys count as values. Parsing and writing them again would round their numbers."""
    decoder, end = json.JSONDecoder(parse_int=str), 1
    while (start := end + len(_BETWEEN_VALUES.match(container, end)[0])) < len(container) - 1:  # type: ignore[index]
        yield container[start : (end := decoder.raw_decode(container, start)[1])]


def _read_call(text: str) -> tuple[str, str]:
    values = _values_in(text if text.startswith("{") else "{}")
    fields = {json.loads(key): next(values) for key in values}
    name, arguments = json.loads(fields.get("name", "null")), fields.get("arguments") or fields.get("parameters")
    if not (isinstance(name, str) and (arguments or len(fields) == 1)):
        raise ValueError("not a call")
    return name, json.loads(arguments) if arguments and arguments.startswith('"') else arguments or "{}"
