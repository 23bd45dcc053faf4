"""The protocol as plain data. Protobuf stops at links.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from draftlane.request import TokenLogprobs
from draftlane_proto.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class ServiceInfo:
    instance_id: str
    model: str
    revision: str
    tokenizer_fingerprint: str
    vocabulary_size: int
    max_context: int
    max_rows: int
    page_tokens: int
    total_pages: int
    numerics_id: str
    hardware: str
    inexact: bool = False
    shares_prefixes: bool = False
    has_chat_template: bool = True
    any_tokenizer: bool = False
    learns: bool = False
    quantization: str = ""
    drafts_ahead: bool = False
    device_id: str = ""
    takes_leaves: bool = False
    base_fingerprint: str = ""
    served_model_name: str = ""

    def suits(self, target: "ServiceInfo") -> bool:
        """Added tokens may differ: a drafter that misreads a few loses some drafts, and changes no reply."""
        same_base = bool(self.base_fingerprint) and self.base_fingerprint == target.base_fingerprint
        return self.any_tokenizer or same_base or self.tokenizer_fingerprint == target.tokenizer_fingerprint

    @property
    def cache_tokens(self) -> int:
        return self.total_pages * self.page_tokens

    @property
    def max_model_len(self) -> int:
        """The most tokens in a lane."""
        return min(self.max_context, self.cache_tokens)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer_json: bytes
    chat_template: str
    special_tokens: Mapping[str, str]
    eos_token_ids: frozenset[int]
    control_tokens: Sequence[str] = ()


@dataclass(slots=True)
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

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


Leaf = tuple[int, int]
"""How many drafts come before it, and its token."""


@dataclass(slots=True)
class Window:
    entry: Entry
    sample: bool
    drafts: Sequence[int]
    want_digests: bool
    leaves: Sequence[Leaf] = ()


@dataclass(slots=True)
class Ahead:
    drafts: Sequence[int]  # that are being verified
    guesses: Sequence[int]  # how many, for each number of them accepted


@dataclass(slots=True)
class Hold:
    entry: Entry
    depth: int
    min_chance: float = 0.0
    ahead: Ahead | None = None


class Outcome(Enum):
    OK = auto()
    HISTORY_MISSING = auto()
    NO_ROOM = auto()
    INVALID = auto()
    DRAINING = auto()


@dataclass(slots=True)
class Status:
    outcome: Outcome
    held_length: int = 0
    detail: str = ""
    cached_tokens: int = 0


@dataclass(slots=True)
class Verdict:
    status: Status
    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    digests: Sequence[str] = ()


@dataclass(slots=True)
class Guess:
    accepted: int
    token: int
    tokens: Sequence[int]
    chances: Sequence[float]
    runners_up: Sequence[int] = ()


@dataclass(slots=True)
class Chain:
    status: Status
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    runners_up: Sequence[int] = ()
    guesses: Sequence[Guess] = ()


@dataclass(slots=True)
class Timing:
    """Of one call. What the service does not account for is the network's, serialisation included."""

    total_ms: float
    queue_ms: float
    compute_ms: float

    @property
    def network_ms(self) -> float:
        return max(0.0, self.total_ms - self.queue_ms - self.compute_ms)


def hits_before_a_miss(drafts: Sequence[int], tokens: Sequence[int]) -> tuple[int, int]:
    """Returns hits and trials. The target's own last token also tests a draft, whether or not that one had a row."""
    hits = 0
    for draft, token in zip(drafts, tokens, strict=False):
        if draft != token:
            return hits, hits + 1
        hits += 1
    return hits, hits
