"""What the gateway's flags say of its API."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.errors import InvalidRequestError
from draftlane.text.call_formats.registry import choose_call_format
from draftlane.text.reasoning import choose_reasoning_format


@dataclass(frozen=True, kw_only=True)
class ApiOptions:
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    uses_generation_config: bool = True
    allowed_origins: Sequence[str] = ()
    processed_logprobs: bool = False
    names_scopes: bool = False  # in the metrics
    # With none of these, the routes that would read them are off.
    adapter_folders: Sequence[str] = ()
    weights_folders: Sequence[str] = ()

    def __post_init__(self) -> None:
        choose_call_format(self.tool_call_parser, "")
        choose_reasoning_format(self.reasoning_parser, "")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\"A-Z]+", origin):
                raise InvalidRequestError(f"an allowed origin must be * or like https://example.com, not {origin!r}")
