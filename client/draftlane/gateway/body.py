"""Reads a JSON body within limits, and says what is wrong with it."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError, from_json

from draftlane.gateway.errors import ApiError

MAX_FIELDS = 256
MAX_NODES = 2**17  # arrays, objects and fields together
ANY = ()
_SLICE_BYTES = 2**16


class Body(BaseModel):
    """A JSON object in a request.

    A null field counts as absent. A field that we lack is refused, unless it is known to leave the answer as it is.
    In an open body, at any depth, one that we have never heard of is ignored.
    """

    model_config = ConfigDict(strict=True)
    harmless: ClassVar[Mapping[str, Sequence[object]]] = {}  # by field, the values that change nothing
    cures: ClassVar[Mapping[str, str]] = {}  # by a field that we lack, what to send in its place
    is_open: ClassVar[bool] = False
    _unknown_names: Collection[str] = ()

    @property
    def unknown_names(self) -> Collection[str]:
        """The names of the fields that were ignored, in a body that `parse` made."""
        return self._unknown_names

    @classmethod
    def parse(cls, content: bytes) -> Self:
        if _count_nodes(content) > MAX_NODES and _count_nodes_outside_strings(content) > MAX_NODES:
            raise ApiError(400, f"the body may have at most {MAX_NODES} arrays, objects and fields")
        try:
            fields = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields = cls._flattened(fields)
        cls._check_sizes(fields)
        unknown_names: dict[str, None] = {}
        try:
            body = cls.model_validate(fields, context=unknown_names if cls.is_open else None)
        except ValidationError as error:
            raise _explain(error) from None
        body._unknown_names = unknown_names
        return body

    @classmethod
    def _flattened(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Lifts up any fields that this API nests, and that the others have at the top."""
        return fields

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        """Refuses lists that are too long.

        It runs before validation, whose time and memory grow with every item, and far more with every wrong one.
        """

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise PydanticCustomError("too_many_fields", f"an object may have at most {MAX_FIELDS} fields")
        _require_known_type(cls, fields.get("type"))
        for name in [name for name in fields if name not in _field_names(cls)]:
            if info.context is not None and name not in cls.harmless and name not in cls.cures:
                info.context[name] = None
            elif cls.harmless.get(name) != ANY and fields[name] not in (None, [], *cls.harmless.get(name, ())):
                raise unsupported(name, "is not supported" + (f": {cls.cures[name]}" if name in cls.cures else ""))
        return {name: _whole(value) for name, value in fields.items() if value is not None}


def unsupported(name: str, message: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported_parameter", "{message}", {"name": name, "message": message})


def _require_known_type(kind: type[Body], given: object) -> None:
    """Refuses an unknown `type` first. Such an object has unknown fields too, and none of those is the real cause."""
    known = get_args(field.annotation) if (field := kind.model_fields.get("type")) else ()
    if known and isinstance(given, str) and given not in known:
        cure = f": {kind.cures['type']}" if "type" in kind.cures else ""
        raise unsupported("type", f"{given[:64]!r} is not supported (supported: {', '.join(known)}){cure}")


@cache
def _field_names(kind: type[Body]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def _whole(value: object) -> object:
    """Turns a whole float into an int. JSON has one kind of number, and some clients write 4 as 4.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


def _count_nodes(content: bytes) -> int:
    return sum(map(content.count, (b"[", b"{", b":")))


def _count_nodes_outside_strings(content: bytes) -> int:
    """Counts a body's arrays, objects and fields without parsing it.

    The parser holds the GIL, and takes 0.4 s and 100 MB for a million arrays. This lets go of the GIL between slices.
    """
    content = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = 0
    in_string = 0
    for start in range(0, len(content), _SLICE_BYTES):
        parts = content[start : start + _SLICE_BYTES].split(b'"')
        count += _count_nodes(b"".join(parts[in_string::2]))
        in_string = (in_string + len(parts) - 1) % 2
    return count


def require_at_most(limit: int, count: int, what: str, param: str) -> None:
    if count > limit:
        raise ApiError(400, f"{param} may have at most {limit} {what}, not {count}", param=param)


def length_of(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _explain(error: ValidationError) -> ApiError:
    """Makes one API error from pydantic's many.

    A union has an error for each form that it allows, and the deepest belongs to the form that was meant.
    """
    found = max(error.errors(include_input=False), key=lambda e: (e["type"] == "unsupported_parameter", len(e["loc"])))
    steps = [
        step
        for step in found["loc"]
        if isinstance(step, int) or (step.isidentifier() and step != "str" and not step[0].isupper())
    ]
    if found["type"] == "unsupported_parameter":
        steps.append(found["ctx"]["name"])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    if found["type"] == "unsupported_parameter":
        return ApiError(400, f"{param} {found['msg']}", param=param, code=found["type"])
    return ApiError(400, f"{param or 'the body'}: {found['msg']}", param=param or None)
