"""Text that the gateway itself puts into a message, beside the client's."""

from dataclasses import dataclass


class Own(str):
    """Written by us, in the template's place. Like the template's text, it may hold control tokens."""


@dataclass(frozen=True)
class Composed:
    """A message's content, in pieces of which some are `Own`. They are joined only once the others are masked."""

    pieces: tuple[str, ...]

    def __str__(self) -> str:
        return "".join(self.pieces)
