"""Reads a user's prompts: plain lines, JSON Lines, ShareGPT JSON or CSV. Errors name the line."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftlane.bench.workloads import Workload
from draftlane.chat.messages import Message
from draftlane.cli.inputs.text import BadLineError, json_values, reading
from draftlane.errors import DraftlaneError

MAX_FILE_MIB = 1024
MAX_PROMPTS = 10_000

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant"),
    "human": "user",
}

_Row = tuple[int, list[Message]]


def read_workloads(paths: list[Path]) -> list[Workload]:
    """Reads a workload from each file. It is named after the file, or by the whole path if two files share a name."""
    stems = [path.stem for path in set(paths)]
    return [
        replace(read_workload(path), name=path.stem if stems.count(path.stem) == 1 else str(path))
        for path in dict.fromkeys(paths)
    ]


def read_workload(path: Path, most_prompts: int = MAX_PROMPTS) -> Workload:
    """Takes the first distinct prompts, since a repeated one would flatter a benchmark."""
    found: dict[tuple[Message, ...], int] = {}
    with reading(path, MAX_FILE_MIB) as text:
        for line, messages in _rows(path.suffix.lower(), text):
            if messages:
                found.setdefault(tuple(messages), line)
            if len(found) == most_prompts:
                break
    if not found:
        raise DraftlaneError(f"{path} has no prompts")
    return Workload(path.stem, list(found), [f"{path}, line {line}" for line in found.values()])


def _rows(suffix: str, text: str) -> Iterator[_Row]:
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return ((line, _messages(line, value)) for line, value in json_values(text))
    return ((line, _said_by_user(words.strip())) for line, words in enumerate(text.split("\n"), 1))


def _said_by_user(text: str) -> list[Message]:
    return [Message("user", text)] if text.strip() else []


def _csv_header(text: str) -> tuple[int, str, list[str]]:
    """Finds a CSV's header: its line, delimiter and names. Spreadsheets may put a title or a `sep=` line above it."""
    for line, words in enumerate(text.split("\n", 20)[:20], 1):
        for delimiter in ",;\t|":
            names = [
                name.strip().lower()
                for name in next(csv.reader([words], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if names.count("prompt") > 1:
                raise BadLineError(line, "two columns are named prompt")
            if "prompt" in names:
                return line, delimiter, names
    raise BadLineError(1, "no column is named prompt")


def _csv_rows(text: str) -> Iterator[_Row]:
    line = 1
    try:
        header_line, delimiter, names = _csv_header(text)
        body = "".join(text.split("\n", header_line)[header_line:])
        column = names.index("prompt")
        line = header_line + 1
        reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise BadLineError(line, f"more cells than the header has; put quotes around text with a {delimiter!r}")
            if len(cells) <= column and "".join(cells).strip():
                raise BadLineError(line, "it ends before the prompt column")
            yield line, _said_by_user("".join(cells[column : column + 1]).strip())
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise BadLineError(line, f"not valid CSV: {error}") from None


def _messages(line: int, value: Any) -> list[Message]:
    """Reads one prompt.

    It ends with a user's message: the last of `messages`, or the first of a recorded conversation.
    """
    row = {name: field for name, field in value.items() if field is not None} if isinstance(value, dict) else value
    match row:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]}:
            return _said_by_user(text)
        case {"messages": list(items)} | {"prompt": list(items)}:
            messages = [_message(line, item) for item in items]
            if not (users := [index for index, message in enumerate(messages) if message.role == "user"]):
                raise BadLineError(line, "no message is from the user")
            return messages[: users[-1] + 1]
        case {"conversations": list(items)}:
            messages = [_message(line, item) for item in items]
            first = [message for message in messages if message.role == "user" and message.content.strip()][:1]
            return first and [message for message in messages[:1] if message.role == "system"] + first
    raise BadLineError(line, "expected an object with prompt (text), turns, messages or conversations (lists)")


def _message(line: int, item: Any) -> Message:
    match item:
        case {"role": str(role), "content": str(text)} | {"from": str(role), "value": str(text)}:
            if (known := _ROLES.get(role.strip().lower())) is None:
                raise BadLineError(line, f"unknown role {role!r}; expected user, assistant, system, human or gpt")
            return Message(known, text)
        case {"role": str(role), "content": list(parts)} if all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
        ):
            return _message(line, {"role": role, "content": "".join(part["text"] for part in parts)})
    raise BadLineError(line, "each message needs a role and text content (or from and value)")
