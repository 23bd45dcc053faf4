"""A lane's place in one service's cache."""

import secrets
from dataclasses import dataclass, field

from draftlane.protocol import Entry, Outcome, Status
from draftlane_proto.history import History
from draftlane_proto.sampling import Sampling


@dataclass
class CacheCursor:
    """A lane's place in one service's cache. Each new cursor has a new key, so a released key is never used again."""

    key: str = field(default_factory=lambda: secrets.token_hex(12))
    sequence: int = 0
    held: int = 0  # tokens that the service has acknowledged, unless
    guessed: bool = False  # it is only expected to have them, from other lanes
    missed: bool = False  # it has lacked tokens that it was expected to have
    noted_pages: int = 0  # in prefixes.py

    def entry(self, history: History, count: int, sampling: Sampling, prompt_length: int, salt: bytes) -> Entry:
        """The next `count` tokens that the service lacks."""
        self.sequence += 1
        held, earlier = self.held, history.tokens[: self.held] if self.guessed else ()
        place = self.key, self.sequence, held, history.hash_before(held)
        return Entry(*place, history.tokens[held : held + count], sampling, prompt_length, salt, earlier)

    def record(self, entry: Entry, status: Status) -> None:
        if status.outcome is Outcome.OK:
            self.held, self.guessed = entry.end, False
        elif status.outcome is Outcome.HISTORY_MISSING:
            self.held = status.held_length if status.held_length < entry.position else 0
            self.guessed, self.missed = False, True
