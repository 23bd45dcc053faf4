"""Option types and groups that several commands share."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from draftlane.errors import DraftlaneError, InvalidRequestError
from draftlane_proto.options import split_address

_SIZE_UNITS = {"": 1, "b": 1} | {
    f"{letter}{suffix}": base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
MAX_STREAMS = 1024

LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], typer.Option(case_sensitive=False, help="The lowest level to log.")
]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter as options, and hands the command the dataclass."""
    parameters = []
    groups = {}
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
        else:
            parameters.append(parameter)
    for group in groups.values():
        parameters += inspect.signature(group).parameters.values()

    @functools.wraps(command)
    def flat(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{field.name: options.pop(field.name) for field in dataclasses.fields(group)})
        command(**options)

    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def import_service_code(module: str) -> Any:
    """Imports a module that needs torch, which a coordinator may have been installed without."""
    try:
        return import_module(module)
    except ImportError as error:
        fix = "install draftlane[services]"
        raise DraftlaneError(f"the services are not installed ({error.name} is missing): {fix}") from error


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SIZE_UNITS:
        raise typer.BadParameter(f"{text!r} is not a size, such as 512MiB or 4GB")
    return int(float(match[1]) * _SIZE_UNITS[match[2]])


def parse_address(text: str) -> str:
    try:
        split_address(text)
    except InvalidRequestError as error:
        raise typer.BadParameter(str(error)) from None
    return text


def parse_url(text: str) -> str:
    """Parses a gateway's URL, with or without `/v1`. The text is never quoted back, in case it holds a password."""
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", text):
        raise typer.BadParameter("it must be like http://HOST:PORT, with no user name or query")
    return text.rstrip("/").removesuffix("/v1")


def parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", text):
        raise typer.BadParameter(f"{text!r} is not auto, cpu, cuda or cuda:N")
    return text


def parse_fraction(text: str) -> float:
    if not re.fullmatch(r"[0-9]?\.?[0-9]+", text) or not 0 < float(text) < 1:
        raise typer.BadParameter(f"{text!r} is not a fraction above 0 and below 1, such as 0.8")
    return float(text)


def parse_streams(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and 1 <= int(word) <= MAX_STREAMS for word in words):
        cause = f"{text!r} is not a list of numbers from 1 to {MAX_STREAMS}, such as 1,4,8,16"
        raise typer.BadParameter(cause, param_hint="'--streams'")
    return sorted(set(map(int, words)))


def parse_output_file(text: str) -> Path:
    """Checks that a file can be written, so that a long run does not fail at its end."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write a file at {text}")
    return path
