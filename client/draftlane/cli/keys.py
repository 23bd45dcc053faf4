"""Keys come from a file or the environment. A flag would show them to anyone who can list processes."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from draftlane.cli.inputs.text import BadLineError, reading
from draftlane.errors import DraftlaneError

VARIABLES = "DRAFTLANE_API_KEY", "DRAFTLANE_API_KEYS", "DRAFTLANE_ADMIN_KEY"
_NAMED_KEY = re.compile(r"(?P<name>[\w.@-]{1,64})\s*=\s*(?!=)(?P<quote>[\"']?)(?P<key>[!-~]{1,4096}?)(?P=quote)")

ApiKeyFile = Annotated[
    Path | None, Option(metavar="FILE", help="A file with the API key. [default: $DRAFTLANE_API_KEY]")
]


@dataclass(frozen=True)
class KeyOptions:
    api_key_file: ApiKeyFile = None
    admin_key_file: Annotated[
        Path | None, Option(metavar="FILE", help="A file with the key for swaps. [default: $DRAFTLANE_ADMIN_KEY]")
    ] = None

    @property
    def api_key(self) -> str | None:
        return _read_key(self.api_key_file, "DRAFTLANE_API_KEY")

    @property
    def admin_key(self) -> str | None:
        return _read_key(self.admin_key_file, "DRAFTLANE_ADMIN_KEY")


@dataclass(frozen=True)
class GatewayKeyOptions(KeyOptions):
    api_keys_file: Annotated[
        Path | None, Option(metavar="FILE", help="A file with a NAME=KEY on each line. [default: $DRAFTLANE_API_KEYS]")
    ] = None

    def read(self) -> tuple[dict[str, str], str | None]:
        """Every API key with its name, and the admin key."""
        names: dict[str, str] = {}
        if self.api_keys_file:
            with reading(self.api_keys_file, 16) as text:
                names = _named_keys(text)
        elif (given := os.environ.get("DRAFTLANE_API_KEYS")) is not None:
            try:
                names = _named_keys(given.removeprefix("\ufeff"))
            except BadLineError as error:
                raise DraftlaneError(f"DRAFTLANE_API_KEYS, {error}") from None
        if key := self.api_key:
            names.setdefault(key, "default")
        if (admin_key := self.admin_key) in names:
            raise BadParameter("the admin key must differ from every API key")
        return names, admin_key


def _named_keys(text: str) -> dict[str, str]:
    """Reads NAME=KEY lines, and returns each key's name.

    A name may have several keys, as while one replaces another. No error quotes a line, which may hold a key.
    """
    names: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if line and not line.startswith("#"):
            if not (match := _NAMED_KEY.fullmatch(line)) or match["key"] in ("''", '""'):
                raise BadLineError(number, "it must be NAME=KEY, with the key in ASCII and no spaces in either")
            if names.setdefault(match["key"], match["name"]) != match["name"]:
                raise BadLineError(number, "this key already has another name")
    if not names:
        raise BadLineError(1, "there is no key")
    return names


def _read_key(file: Path | None, variable: str) -> str | None:
    """Reads a key from its file or its variable.

    An empty key is an error, or a secret that failed to arrive would leave a gateway open.
    """
    key = file.read_text("utf-8-sig", "replace") if file else os.environ.get(variable)
    if key is not None and not re.fullmatch(r"[!-~]{1,4096}", key := key.strip()):
        raise DraftlaneError(f"{file or variable} must hold one key, in ASCII with no spaces")
    return key
