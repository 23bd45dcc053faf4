"""What a caller asks for, and what comes back."""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from draftlane.chat.checks import require_text
from draftlane.chat.messages import Message, ToolCall
from draftlane.chat.options import PLAIN_CHAT, ChatOptions
from draftlane.chat.structured import StructuredOutput
from draftlane.errors import InvalidRequestError
from draftlane_proto.messages import TokenLogprobs
from draftlane_proto.sampling import MAX_TOP_LOGPROBS, Sampling, check_integer, check_range

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256

FinishReason = Literal["stop", "length", "tool_calls"]


def salt_of(cache_salt: str) -> bytes:
    """What the services are sent. They never see the salt itself, which may be a tenant's secret."""
    if not isinstance(cache_salt, str):
        raise InvalidRequestError("cache_salt must be text")
    return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()[:16] if cache_salt else b""


def is_request_id(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch("[!-~]{1,128}", text))


def fresh_salt() -> str:
    """For a measurement, which no cache may flatter."""
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Request:
    prompt: str | Sequence[Message] | Sequence[int]
    """Messages go through the model's chat template. Text and token ids are continued as they are."""
    max_tokens: int | None = field(default=None, kw_only=True)
    """If None, as many as the context holds."""
    sampling: Sampling = field(default_factory=Sampling, kw_only=True)
    choice: int = field(default=0, kw_only=True)
    """Which of several replies for one seed this is. Each choice after 0 derives a seed of its own."""
    stop: Sequence[str] = field(default=(), kw_only=True)
    stop_token_ids: Collection[int] = field(default=(), kw_only=True)
    include_stop_str_in_output: bool = field(default=False, kw_only=True)
    ignore_eos: bool = field(default=False, kw_only=True)
    skip_special_tokens: bool = field(default=True, kw_only=True)
    structured_output: StructuredOutput | None = field(default=None, kw_only=True)
    chat: ChatOptions = field(default=PLAIN_CHAT, kw_only=True)
    """For a prompt of messages."""
    add_special_tokens: bool | None = field(default=None, kw_only=True)
    """Whether the tokenizer adds its own, such as one that starts a text. If None, only to a prompt of text."""
    truncate_prompt_tokens: int | None = field(default=None, kw_only=True)
    """Keeps only the prompt's last so many tokens; with -1, as many as leave room for `max_tokens`."""
    prompt_logprobs: int | None = field(default=None, kw_only=True)
    """As `Sampling.logprobs`, for the prompt's tokens after the first."""
    model_defaults: Collection[str] = field(default=(), kw_only=True)
    """Names of Sampling's fields, or `max_tokens`, for which any value in the model's generation config is taken."""
    priority: int = field(default=0, kw_only=True)
    """Lower goes first, among the requests of one tenant."""
    draft: bool = field(default=True, kw_only=True)
    """False turns all drafting off for this request. The tokens are the same either way."""
    prediction: str = field(default="", kw_only=True, repr=False)
    """What the reply is expected to be, in whole or in part. It supplies drafts, and changes no token."""
    timeout: float | None = field(default=None, kw_only=True)
    """Seconds for the whole request, waiting included."""
    logits_digests: bool = field(default=False, kw_only=True)
    cache_salt: str = field(default="", kw_only=True, repr=False)
    """Requests share cached prefixes, and what a drafter has learnt, only with those that have the same salt."""
    model: str | None = field(default=None, kw_only=True)
    """A model or an adapter. It is needed only for an adapter, or if the targets serve several models."""
    system_fingerprint: str = field(default="", kw_only=True)
    """If given, the reply has this fingerprint, or else the request is refused."""
    request_id: str = field(default="", kw_only=True)
    """For the logs of the coordinator and the services."""

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        if self.timeout is not None:
            check_range("timeout", self.timeout, 0, above=True)
        salt_of(self.cache_salt)
        require_text("prediction", self.prediction)
        require_text("system_fingerprint", self.system_fingerprint)
        if self.request_id != "" and not is_request_id(self.request_id):
            raise InvalidRequestError("request_id must be up to 128 ASCII characters, with no spaces")
        check_integer("choice", self.choice, 0)
        check_integer("priority", self.priority, -(2**63), 2**63)
        if self.truncate_prompt_tokens not in (None, -1):
            check_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if self.prompt_logprobs is not None:
            check_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.chat.callable_tools and not self.is_chat:
            raise InvalidRequestError("tools need a prompt of messages")
        self._check_stops()

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str) and any(isinstance(item, Message) for item in self.prompt[:1])

    @property
    def schema_bytes(self) -> int:
        """The size as JSON of its tools, template variables and structured output."""
        return self.chat.size_bytes + (self.structured_output.size_bytes if self.structured_output else 0)

    def _check_stops(self) -> None:
        check_integer("the number of stop_token_ids", len(self.stop_token_ids), 0, MAX_STOP_TOKENS)
        for token in self.stop_token_ids:
            check_integer("a stop token id", token, 0)
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
        check_integer("the number of stop strings", len(self.stop), 0, MAX_STOP_STRINGS)
        for stop in self.stop:
            if not isinstance(stop, str):
                raise InvalidRequestError(f"a stop string must be text, not {stop!r}")
            check_integer("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)


@dataclass(frozen=True, kw_only=True)
class Reply:
    text: str
    """Without thinking and tool calls. By default it has no special tokens, and is cut before any stop string."""
    token_ids: tuple[int, ...]
    """With the end-of-text token, or the token that completed a stop string."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt, those that the target already had."""
    seed: int
    """The request's, or the one drawn for it."""
    numerics_id: str
    rounds: int
    """Target passes that gave this reply a token."""
    drafted: int
    accepted: int
    rejected: int
    """Drafts that the target contradicted. Those after one, or after the reply's end, count as neither."""
    logprobs: tuple[TokenLogprobs, ...]
    logits_digests: tuple[str, ...]
    """If asked for, the SHA-256 of the logits behind each token."""
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_logprobs: tuple[TokenLogprobs, ...] = ()
    system_fingerprint: str = ""
    """The numerics id, with the digest of any adapter."""


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """One round's tokens. Text may lag them, while a character or a possible stop string is incomplete."""

    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprobs, ...]
    reply: Reply | None
    """The whole reply, on the last chunk only."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Those that are now whole."""
