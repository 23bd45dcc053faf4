"""Checks of what callers give."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from draftlane.errors import InvalidRequestError


def json_object(name: str, value: Mapping[str, Any] | str) -> dict[str, Any]:
    """A copy that is plain JSON, nested no deeper than recursion can follow."""
    try:
        copy = from_json(value if isinstance(value, str) else json.dumps(value), allow_inf_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"{name} must be a JSON object: {error}") from None
    if not isinstance(copy, dict):
        raise InvalidRequestError(f"{name} must be a JSON object")
    return copy


def require_text(what: str, *values: object) -> None:
    if not all(isinstance(value, str) for value in values):
        raise InvalidRequestError(f"{what} must be text")
