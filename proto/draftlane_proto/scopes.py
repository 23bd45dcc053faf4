"""What a learner and its coordinators tell each other, as plain data. learner.proto says what each field means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from draftlane_proto.errors import InvalidRequestError

FIRST_HEAD = ""  # as a version
FIRST_HEAD_NAME = "first"  # as people write it
SCOPE_PATTERN = r"[A-Za-z0-9_.@-]{1,64}"
MOST_TRANSIT_SECONDS = 10.0  # that a sample may be on its way to the learner, beyond the age that it states

Action = Literal["pin", "unpin", "roll-back", "forget"]


def check_scope(name: str) -> str:
    if not re.fullmatch(SCOPE_PATTERN, name):
        raise InvalidRequestError("a scope's name must be 1 to 64 letters, digits or any of _.@-")
    return name


@dataclass(frozen=True, kw_only=True)
class LaneResult:
    scope: str
    version: str
    rival: str | None = None
    tokens: int
    rounds: int
    hits: int
    trials: int
    plain_ms: float
    spent_ms: float


@dataclass(frozen=True, kw_only=True)
class Event:
    at_seconds: float
    kind: str
    version: str


@dataclass(frozen=True, kw_only=True)
class ScopeState:
    name: str
    version: str = FIRST_HEAD
    candidate: str = ""
    versions: Sequence[str] = ()
    is_pinned: bool = False
    activity: str = ""
    sample_tokens: int = 0
    acceptance: float | None = None
    tokens_a_round: float | None = None
    time_saved: float | None = None
    promotions: int = 0
    rollbacks: int = 0
    history: Sequence[Event] = ()
