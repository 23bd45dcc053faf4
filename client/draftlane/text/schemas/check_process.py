"""Validates JSON against schemas, as a program of its own, since a client's pattern can run for ever.

It reads a request from each line of its input, and writes why that is invalid, or an empty string. It is run by its
path, and imports nothing of ours, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import jsonschema
import regex
from referencing import Registry

_MOST_CHARACTERS = 200
_MOST_DIGITS = 400


def _pattern(validator: Any, pattern: str, instance: object, schema: object) -> Iterator[jsonschema.ValidationError]:
    """The `regex` package knows more of JavaScript's syntax than Python's own does."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def _unique_items(
    validator: Any, is_wanted: bool, instance: object, schema: object
) -> Iterator[jsonschema.ValidationError]:
    """The library's own compares every pair of objects."""
    if is_wanted and isinstance(instance, list) and len(set(map(_hashable, instance))) < len(instance):
        yield jsonschema.ValidationError("its items are not unique")


def _hashable(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _dialect(schema: dict[str, Any]) -> Any:
    """A schema that names none is in the latest, unless it writes tuples as earlier ones did."""
    is_old = bool(regex.search(r'"(?:items": \[|dependencies":)', json.dumps(schema, default=str)))
    named = jsonschema.validators.validator_for(
        schema, default=jsonschema.Draft7Validator if is_old else jsonschema.Draft202012Validator
    )
    schema.pop("$schema", None)  # or a reference to the root would go back to the library's own keywords
    return named


def fault_in(text: str, schema_text: str, formats: Mapping[str, str], standard_formats: list[str]) -> str:
    def check_format(validator: Any, name: str, instance: object, part: Any) -> Iterator[jsonschema.ValidationError]:
        is_enforced = name in standard_formats or (name in formats and "pattern" not in part)
        if is_enforced and isinstance(instance, str) and not regex.fullmatch(formats[name], instance):
            yield jsonschema.ValidationError(f"{instance!r} is not a {name}")

    def number(digits: str) -> int | Decimal:
        """Exact, since 0.3 is no multiple of 0.1 in floating point."""
        value = Decimal(digits)
        return int(value) if value.adjusted() < _MOST_DIGITS and value == value.to_integral_value() else value

    schema = json.loads(schema_text, parse_float=number)
    keywords = {"pattern": _pattern, "uniqueItems": _unique_items, "format": check_format}
    kind = jsonschema.validators.extend(_dialect(schema), keywords)  # type: ignore[no-untyped-call]
    validator = kind(schema, registry=Registry())  # with which it fetches nothing
    error = next(validator.iter_errors(json.loads(text, parse_int=number, parse_float=number)), None)
    return f"{error.json_path} fails {error.validator}: {error.message}"[:_MOST_CHARACTERS] if error else ""


def _serve(most_seconds: float, most_bytes: int) -> None:
    with suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, most_seconds)  # which ends the process
        try:
            fault = fault_in(**json.loads(line))
        except Exception as error:  # a schema that is not valid may raise anything
            fault = f"it could not be checked: {type(error).__name__}: {error}"[:_MOST_CHARACTERS]
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
