"""Reads a user's questions: JSON Lines, or a JSON array."""

from pathlib import Path
from typing import Any

from draftlane.cli.inputs.text import BadLineError, json_values, reading
from draftlane.decisions import MAX_QUESTIONS, Question
from draftlane.errors import DraftlaneError, InvalidRequestError

MAX_FILE_MIB = 16


def read_questions(path: Path) -> list[Question]:
    questions: list[Question] = []
    with reading(path, MAX_FILE_MIB) as text:
        for line, value in json_values(text):
            if len(questions) == MAX_QUESTIONS:
                raise BadLineError(line, f"the limit is {MAX_QUESTIONS} questions")
            questions.append(_question(line, value))
    if not questions:
        raise DraftlaneError(f"{path} has no questions")
    return questions


def _question(line: int, value: Any) -> Question:
    match value:
        case {"question": str(text), "candidates": list(candidates)}:
            try:
                # bool is an int, and would be spelt as Python does.
                return Question(text, [str(each) if type(each) is int else each for each in candidates])
            except InvalidRequestError as error:
                raise BadLineError(line, str(error)) from None
    raise BadLineError(line, "expected an object with question (text) and candidates (a list)")
