"""What the coordinator knows of a service, and of a call. The messages of a round are in draftlane_proto.messages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from draftlane_proto.fusion import Fusion
from draftlane_proto.messages import Share, Verdict, WeightsVersion


@dataclass(frozen=True, kw_only=True)
class ServiceInfo:
    """A service's answer to Info. model.proto describes each field."""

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
    base_fingerprint: str = ""
    served_model_name: str = ""
    runs_ahead: bool = False
    fusion: Fusion | None = None
    max_depth: int = 0
    hidden_size: int = 0
    num_layers: int = 0
    max_taps: int = 0
    grammar_engine: str = ""
    window_pages: int = 0
    lane_window_pages: int = 0
    max_pass_rows: int = 0
    has_states: bool = False
    tier_pages: int = 0
    adapter_bytes: int = 0
    processes_logprobs: bool = False
    weights: WeightsVersion = field(default_factory=WeightsVersion)
    first_numerics_id: str = ""
    gives_samples: bool = False
    head_digest: str = ""
    # These change all the time. They hold for the moment of the call, and take no part in comparisons.
    free_pages: int = field(default=0, compare=False)
    fusion_digests: Sequence[str] = field(default=(), compare=False)
    head_versions: Sequence[str] = field(default=(), compare=False)

    def suits(self, target: "ServiceInfo") -> bool:
        """Whether this drafter can draft for the target."""
        return self.shares_tokens_with(target) and not self.head_misfit(target)

    def head_misfit(self, target: "ServiceInfo") -> str | None:
        """Why this head cannot read the target's hidden states, or None if it can or is no head."""
        return self.fusion.misfit(target.hidden_size, target.num_layers, target.max_taps) if self.fusion else None

    def shares_tokens_with(self, target: "ServiceInfo") -> bool:
        """Whether token ids mean the same to this drafter as to the target.

        Added tokens may differ: a drafter that misreads a few loses some drafts, and changes no reply.
        """
        same_base = bool(self.base_fingerprint) and self.base_fingerprint == target.base_fingerprint
        return self.any_tokenizer or same_base or self.tokenizer_fingerprint == target.tokenizer_fingerprint

    @property
    def cache_tokens(self) -> int:
        return self.total_pages * self.page_tokens

    @property
    def max_model_len(self) -> int:
        """The most tokens that one lane can have, by the context and the size of the cache."""
        return min(self.max_context, self.cache_tokens)

    def pages_for(self, tokens: int) -> int:
        """The pages that a lane of this length is charged for. See `window_pages` in model.proto."""
        pages = -(-tokens // self.page_tokens)
        if not self.window_pages:
            return pages
        return max(pages, min(pages, self.lane_window_pages) * self.total_pages // self.window_pages)

    def most_prompts(self, free_pages: int) -> int:
        """How many lanes may bring several tokens to one pass. See `has_states` in model.proto."""
        if not self.has_states:
            return self.max_rows
        return 1 + free_pages // self.pages_for(self.lane_window_pages * self.page_tokens)

    def can_recompute(self, tokens: int) -> bool:
        """Whether the target can compute any earlier row of a lane this long again, with the same bits."""
        return not self.inexact and (not self.window_pages or tokens <= (self.lane_window_pages - 1) * self.page_tokens)


@dataclass(slots=True, kw_only=True)
class StateReport:
    """What one reply says about the state of its service. A field is None if that reply does not carry it."""

    free_pages: int
    draining: bool | None = None
    share: Share | None = None


ReportListener = Callable[[StateReport], None]


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer_json: bytes
    chat_template: str
    special_tokens: Mapping[str, str]
    eos_token_ids: frozenset[int]
    control_tokens: Sequence[str] = ()
    defaults: Mapping[str, float] = field(default_factory=dict)
    tool_chat_template: str = ""


@dataclass(slots=True)
class Timing:
    """The parts of one call's time. What the service does not account for, serialisation included, is the network's."""

    total_ms: float
    queue_ms: float
    compute_ms: float
    device_ms: float = 0.0  # the part of compute_ms that the device was busy, if the service reports it
    features_ms: float = 0.0  # the part of compute_ms that went on a head's features

    @property
    def network_ms(self) -> float:
        return max(0.0, self.total_ms - self.queue_ms - self.compute_ms)

    @property
    def host_ms(self) -> float:
        """The part of compute_ms during which the device waited."""
        return max(0.0, self.compute_ms - self.device_ms) if self.device_ms else 0.0


@dataclass(slots=True, kw_only=True)
class RunReply:
    """One pass of a run. See StepStream in target.proto."""

    num_answered: int
    verdicts: Sequence[Verdict]
    ahead: Sequence[Verdict]
    is_running: bool
    timing: Timing  # only a run's first pass has waited for the network


def hits_before_a_miss(drafts: Sequence[int], tokens: Sequence[int]) -> tuple[int, int]:
    """Counts the drafts that matched before the first mismatch, and the drafts that were tested.

    The target's own last token also tests a draft, whether or not that draft had a row.
    """
    hits = 0
    for draft, token in zip(drafts, tokens, strict=False):
        if draft != token:
            return hits, hits + 1
        hits += 1
    return hits, hits
