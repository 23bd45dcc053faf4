"""Reads one argument's value, as JSON. Numbers keep the digits that were written."""

import ast
import json
import re
from typing import Any

from pydantic_core import from_json

from draftlane.text.lark import literal
from draftlane.text.schemas.types import SchemaTypes, kind_of

# One that is left open matches too, or each quote would scan to the end.
PYTHON_STRING = r"""(?P<prefix>[rRuU]?)(?P<quote>'{3}|"{3}|'|")(?:\\.|(?!(?P=quote))[^\\])*+(?:(?P=quote)|\\?\Z)"""

_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}
_FROM_JSON = {"true": True, "false": False, "null": None}
_STRING_OR_ZEROS = re.compile(rf"{PYTHON_STRING}|(?<![\w.])0+(?=[0-9])", re.DOTALL)
_TO_MEND = re.compile(r"""\\[\n\\'"abfnrtvxNuU0-7]|[\\\n\r\0]""")
_NOT_A_VALUE = object()


def from_python(text: str) -> str:
    """Converts a Python literal to JSON, and passes JSON through. Raises ValueError for anything else."""
    text = text.strip()
    if _parsed(text) is not _NOT_A_VALUE:
        return text
    try:
        tree = ast.parse(f"({_STRING_OR_ZEROS.sub(_mended, text)}\n)", mode="eval")
        value = ast.literal_eval(_AsJson().visit(tree))
        written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        return written.encode("utf-16", "surrogatepass").decode("utf-16")  # which joins surrogate pairs
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError("not a literal") from None


def from_unquoted(text: str, schema: Any, types: SchemaTypes) -> str:
    """A value in a format that writes a string as it is, so that only the schema tells "1" from 1."""
    may_be_string = "string" in types.kinds(schema)
    written = _FROM_PYTHON.get(text, text) if may_be_string else _other_than_string(text)
    value = _parsed(written)
    if value is _NOT_A_VALUE:
        return literal(text)
    if may_be_string and (isinstance(value, str) or text != text.strip() or not types.fits(value, schema)):
        return literal(text)
    return written


def from_quoted(written: str, schema: Any, types: SchemaTypes) -> str:
    """A value in a format that quotes its strings. A model may still forget the quotes, or add them to a number."""
    value = _parsed(written)
    kinds = types.kinds(schema)
    if value is _NOT_A_VALUE or kind_of(value) in kinds:
        return written
    if isinstance(value, str):
        inner = _other_than_string(value)
        return inner if (meant := _parsed(inner)) is not _NOT_A_VALUE and kind_of(meant) in kinds else written
    return literal(written) if "string" in kinds and kind_of(value) in ("integer", "number") else written


def _other_than_string(text: str) -> str:
    try:
        return from_python(text) if text.strip() else text
    except ValueError:
        return text


def _parsed(text: str) -> object:
    try:
        return from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError):
        return _NOT_A_VALUE


def _mended(found: re.Match[str]) -> str:
    """Models write zeros before a number, and line breaks within one pair of quotes, though Python takes neither."""
    if not found["quote"]:
        return ""
    if found["prefix"].lower() == "r":
        return found[0]
    return _TO_MEND.sub(lambda each: each[0] if each[0][1:] else repr(each[0])[1:-1], found[0])


class _AsJson(ast.NodeTransformer):
    """Takes JSON's own constants, and a set as a list in the order that it was written."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_FROM_JSON[node.id]) if node.id in _FROM_JSON else node

    def visit_Set(self, node: ast.Set) -> ast.AST:
        return ast.List([self.visit(item) for item in node.elts])
