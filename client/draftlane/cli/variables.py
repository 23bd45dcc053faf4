"""Each flag's environment variable, and what to do about the others under a command's prefix."""

import difflib
import os
import re
from collections.abc import Collection

from typer import BadParameter

from draftlane.cli import keys

# Kubernetes gives every pod these for each Service in its namespace, and a Service may be named like a command.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?$")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://")


def variable_for(command: str, flag: str = "") -> str:
    """Names a flag's variable. The name includes the command, or Kubernetes's own DRAFTLANE_PORT would be a flag's."""
    return f"DRAFTLANE_{command}_{flag.removeprefix('--')}".upper().replace("-", "_")


def check_variables(command: str, known: Collection[str]) -> None:
    """Refuses unknown variables under the command's prefix.

    A misspelt setting must not pass for an absent one, which may leave an API open. No value is ever shown.
    """
    prefix = variable_for(command)
    causes = []
    for name in sorted(name for name in os.environ if name.startswith(prefix)):
        if _SERVICE_LINK.search(name) or (name.endswith("_PORT") and _SERVICE_URL.match(os.environ[name])):
            del os.environ[name]  # or DRAFTLANE_SERVE_PORT would be read as --port
        elif name not in known:
            meant = _likely_meant(name.removeprefix(prefix), {each.removeprefix(prefix): each for each in known})
            causes.append(f"{name} is not a setting of this command" + (f" (did you mean {meant}?)" if meant else ""))
    if causes:
        raise BadParameter("; ".join(causes))


def _likely_meant(ending: str, by_ending: dict[str, str]) -> str | None:
    for variable in keys.VARIABLES:
        if f"{(own := variable.removeprefix('DRAFTLANE_'))}_FILE" in by_ending:
            by_ending[own] = variable
    return next((by_ending[match] for match in difflib.get_close_matches(ending, by_ending, n=1)), None)
