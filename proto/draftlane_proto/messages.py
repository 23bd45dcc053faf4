"""The messages of a round as plain data, for both ends. The .proto files say what each field means."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from draftlane_proto.fusion import Features
from draftlane_proto.sampling import Sampling


@dataclass(slots=True, kw_only=True)
class Entry:
    key: str
    sequence: int
    position: int
    history_hash: int
    tokens: Sequence[int]
    sampling: Sampling
    prompt_length: int
    salt: bytes = b""
    earlier: Sequence[int] = ()
    request_id: str = ""
    traceparent: str = ""
    grammar_digest: str = ""
    adapter_digest: str = ""

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Leaf(NamedTuple):
    accepted: int  # it stands in place of the draft after this many
    token: int


@dataclass(slots=True)
class Window:
    entry: Entry
    sample: bool
    drafts: Sequence[int] = ()
    leaves: Sequence[Leaf] = ()
    want_digests: bool = False
    max_length: int = 0
    stops_at_eos: bool = False
    fusion_digest: str = ""
    recompute: range = range(0)
    scored: Sequence[int] = ()
    scored_alternatives: int = 0
    defers_features: bool = False
    choices: int = 0


@dataclass(slots=True)
class Ahead:
    drafts: Sequence[int]  # the drafts that are being verified
    guesses: Sequence[int]  # how many guesses to make, for each number of those drafts accepted


@dataclass(slots=True)
class Hold:
    entry: Entry
    depth: int
    min_chance: float = 0.0
    ahead: Ahead | None = None
    features: Sequence[Features] = ()
    version: str = ""


class Outcome(Enum):
    OK = auto()
    HISTORY_MISSING = auto()
    NO_ROOM = auto()
    INVALID = auto()
    DRAINING = auto()
    GRAMMAR_MISSING = auto()
    ADAPTER_MISSING = auto()
    VERSION_MISSING = auto()


@dataclass(slots=True)
class Status:
    outcome: Outcome = Outcome.OK
    held_length: int = 0
    detail: str = ""
    cached_tokens: int = 0


@dataclass(frozen=True)
class TokenLogprobs:
    """A token's log-probability. See `Sampling.processed_logprobs` for the distribution."""

    logprob: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens, each as an id and a log-probability, with the likeliest first."""


@dataclass(slots=True)
class Verdict:
    status: Status = field(default_factory=Status)
    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    digests: Sequence[str] = ()  # in hex
    lane_key: str = ""
    position: int = 0
    features: Sequence[Features] = ()
    lacks_fusion: bool = False
    forced: Sequence[int] = ()
    scores: Sequence[TokenLogprobs] = ()
    features_ticket: int = 0
    choices: bytes = b""


@dataclass(slots=True, kw_only=True)
class Drafts:
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    runners_up: Sequence[int] = ()
    free: Sequence[int] = ()

    def fill(self, drafts: Sequence[tuple[int, float, int]]) -> None:
        self.tokens = [draft[0] for draft in drafts]
        self.chances = [draft[1] for draft in drafts]
        self.runners_up = [draft[2] for draft in drafts]


@dataclass(slots=True)
class Guess(Drafts):
    accepted: int
    token: int


@dataclass(slots=True)
class Chain(Drafts):
    status: Status = field(default_factory=Status)
    guesses: list[Guess] = field(default_factory=list)
    missing: range = range(0)
    num_missing: int = 0
    lacks_grammar: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """What one coordinator wants of a target's cache."""

    coordinator_id: str = ""
    held_pages: int = 0
    reserved_pages: int = 0
    waiting_pages: int = 0
    waiting_lane: str = ""
    decoding_lanes: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Share:
    """What the target's other coordinators are owed."""

    pages_set_aside: int = 0
    is_exceeded: bool = False
    other_decoding_lanes: int = 0


@dataclass(frozen=True, slots=True)
class WeightsVersion:
    """The default stands for the weights that a target started with."""

    serial: int = 0
    folder: str = ""
    digest: str = ""

    def is_behind(self, other: "WeightsVersion") -> bool:
        """Replicas that read one folder at different moments may have one serial, and other digests."""
        return self.serial < other.serial or (self.serial == other.serial and self.digest < other.digest)
