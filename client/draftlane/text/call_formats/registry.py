"""Finds the formats, and chooses one."""

import importlib
import inspect
import pkgutil
from functools import cache

from draftlane.errors import InvalidRequestError
from draftlane.text import call_formats
from draftlane.text.call_formats.interface import CallFormat


@cache
def all_formats() -> list[CallFormat]:
    files = pkgutil.iter_modules(call_formats.__path__, f"{call_formats.__name__}.")
    return [
        kind()
        for module in (importlib.import_module(file.name) for file in files)
        for kind in vars(module).values()
        if inspect.isclass(kind) and issubclass(kind, CallFormat) and not inspect.isabstract(kind)
        if kind.__module__ == module.__name__
    ]


def choose_call_format(name: str, template_text: str) -> CallFormat | None:
    """Returns the named call format, or for `auto` the template's.

    Returns None if the template writes none that we know.
    """
    if not (named := [each for each in all_formats() if name in ("auto", each.name)]):
        names = ", ".join(sorted({each.name for each in all_formats()}))
        raise InvalidRequestError(f"the tool call parser must be auto or one of {names}, not {name!r}")
    return next((each for each in named if each.is_written_by(template_text)), None if name == "auto" else named[0])
