"""What a service and its grammar workers say to each other."""

from collections.abc import Sequence
from typing import NamedTuple

from draftlane_proto.grammar import Part


class Setup(NamedTuple):
    """The first message to the launcher, which answers with the reason why it cannot serve, or with an empty string."""

    tokenizer_json: bytes
    eos_token_ids: Sequence[int]


class Compile(NamedTuple):
    """The first request to a worker."""

    parts: Sequence[Part]


class TryOut(NamedTuple):
    """Asks for a random walk. A regex's states are made only as needed, and most that explode do so in a few tokens."""


class Query(NamedTuple):
    """Asks what may follow one reply."""

    reply_id: int
    new_tokens: Sequence[int]  # the tokens that the reply has gained since the worker last heard of it
    drafts: Sequence[int]  # drafts that follow those, which the worker does not keep
    wants_mask: bool
    ended_reply_ids: Sequence[int]  # replies that the worker can forget


class State(NamedTuple):
    """What a grammar allows at one place in a reply."""

    is_over: bool = False
    forced: Sequence[int] = ()  # the tokens that must come next
    likely: int | None = None  # the usual first token of any bytes that must come, which a longer token could cover
    mask: bytes | None = None


class Answer(NamedTuple):
    state: State
    error: str  # after one, the worker is of no more use
    processor_seconds: float  # the processor time that the worker has used in all
    size_bytes: int  # the memory that the worker shares with no other


Request = Compile | TryOut | Query
