"""The bodies that OpenAI clients send, and the requests that they mean."""

import codecs
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from draftlane.gateway.errors import ApiError
from draftlane.request import DeveloperMessage, Message, Request
from draftlane_proto.sampling import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES, MAX_MESSAGES, MAX_PARTS, MAX_FIELDS = 128, 4096, 8192, 256
MAX_NODES = 2**17  # arrays, objects and fields together
_SLICE_BYTES = 2**16
_ANY = ()

_Tokens = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]


class _Task(NamedTuple):
    """What the two endpoints say in different ways."""

    prompts: Sequence[str | Sequence[Message] | Sequence[int]]
    max_tokens: int | None
    alternatives: int | None


class Body(BaseModel):
    """Null means absent. A field that we lack is refused, unless it is known to leave the answer as it is."""

    model_config = ConfigDict(strict=True)
    harmless: ClassVar[Mapping[str, Sequence[object]]] = {}  # by field, the values that change nothing

    @classmethod
    def parse(cls, content: bytes) -> Self:
        if _count_nodes(content) > MAX_NODES and _count_nodes_outside_strings(content) > MAX_NODES:
            raise ApiError(400, f"the body may have at most {MAX_NODES} arrays, objects and fields")
        try:
            fields = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        cls._check_sizes(fields)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        """Before validation, whose time and memory grow with every item, and far more with every wrong one."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise PydanticCustomError("too_many_fields", f"an object may have at most {MAX_FIELDS} fields")
        for name in fields.keys() - cls.model_fields.keys():
            if cls.harmless.get(name) != _ANY and fields[name] not in (None, [], *cls.harmless.get(name, ())):
                raise PydanticCustomError("unsupported_parameter", "is not supported", {"name": name})
        return {name: value for name, value in fields.items() if value is not None}


def _count_nodes(content: bytes) -> int:
    return sum(map(content.count, (b"[", b"{", b":")))


def _count_nodes_outside_strings(content: bytes) -> int:
    """The parser holds the GIL, and takes 0.4 s and 100 MB for a million arrays. This lets go of it between slices."""
    content, count, in_string = content.replace(b"\\\\", b"").replace(b'\\"', b""), 0, 0
    for start in range(0, len(content), _SLICE_BYTES):
        parts = content[start : start + _SLICE_BYTES].split(b'"')
        count += _count_nodes(b"".join(parts[in_string::2]))
        in_string = (in_string + len(parts) - 1) % 2
    return count


def _require_at_most(limit: int, count: int, what: str, param: str) -> None:
    if count > limit:
        raise ApiError(400, f"{param} may have at most {limit} {what}, not {count}", param=param)


def _length(value: object) -> int:
    return len(value) if isinstance(value, list | dict) else 0


def _explain(error: ValidationError) -> ApiError:
    """Of a union's errors, one for each form that it allows, the deepest is of the form that was meant."""
    found = max(error.errors(include_input=False), key=lambda e: (e["type"] == "unsupported_parameter", len(e["loc"])))
    steps = [step for step in found["loc"] if isinstance(step, int) or (step.isidentifier() and step != "str")]
    if found["type"] == "unsupported_parameter":
        steps.append(found["ctx"]["name"])
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
    if found["type"] == "unsupported_parameter":
        return ApiError(400, f"{param} {found['msg']}", param=param, code=found["type"])
    return ApiError(400, f"{param or 'the body'}: {found['msg']}", param=param or None)


class StreamOptions(Body):
    harmless = {"include_obfuscation": _ANY}
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_draft_time: bool = False


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """All of a body that is kept, beside its requests."""

    n: int
    stream: bool
    stream_options: StreamOptions
    return_token_ids: bool
    echo: bool


class Generation(Body):
    harmless = {
        **dict.fromkeys(("metadata", "store", "service_tier", "prediction"), _ANY),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), _ANY),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("parallel_tool_calls", "request_id"), _ANY),
        **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "continue_final_message"), (False,)),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "suffix": ("",),
    }
    model: str | None = Field(None, max_length=4096)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop: str | _Texts = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,10}$")], float] = {}
    min_tokens: int = 0
    ignore_eos: bool = False
    return_token_ids: bool = False
    draft: bool = True
    cache_salt: str = Field("", max_length=1024)
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        _require_at_most(MAX_LOGIT_BIASES, _length(fields.get("logit_bias")), "entries", "logit_bias")
        _require_at_most(MAX_CHOICES, _length(fields.get("stop")), "items, empty ones included", "stop")

    @property
    def identifiers(self) -> Sequence[object]:
        return self.user, self.safety_identifier, self.prompt_cache_key

    @property
    def reply_options(self) -> ReplyOptions:
        return ReplyOptions(
            n=self.n,
            stream=self.stream,
            stream_options=self.stream_options,
            return_token_ids=self.return_token_ids,
            echo=getattr(self, "echo", False),
        )

    def _task(self) -> _Task:
        raise NotImplementedError

    def requests(self, salt: str, request_id: str) -> list[Request]:
        """In the order of their choices' indices."""
        prompts, max_tokens, alternatives = self._task()
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of is not supported, unless it equals n", param="best_of")
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts must be at most {MAX_CHOICES}", param="n")
        as_given = "temperature min_p seed presence_penalty frequency_penalty repetition_penalty min_tokens"
        sampling = Sampling(
            **{name: getattr(self, name) for name in as_given.split()},
            top_k=max(0, self.top_k),
            top_p=self.top_p or sys.float_info.min,  # the top token is always kept
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=alternatives,
        )
        stop = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        terms: dict[str, Any] = {"max_tokens": max_tokens, "ignore_eos": self.ignore_eos, "draft": self.draft}
        terms |= {"stop": stop, "cache_salt": salt, "model": self.model, "request_id": request_id}
        return [
            Request(prompt, sampling=sampling, choice=choice, **terms) for prompt in prompts for choice in range(self.n)
        ]


class CompletionBody(Generation):
    prompt: str | _Tokens | _Texts | Annotated[list[_Tokens], Field(fail_fast=True)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        super()._check_sizes(fields)
        if isinstance(prompt := fields.get("prompt"), list) and prompt and not isinstance(prompt[0], int):
            _require_at_most(MAX_CHOICES, len(prompt), "prompts", "prompt")

    def _task(self) -> _Task:
        if self.echo and self.logprobs is not None:
            raise ApiError(400, "echo with logprobs is not supported: prompts are not scored", param="echo")
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        return _Task([prompt] if is_one else prompt, self.max_tokens or 16, self.logprobs)


class Part(Body):
    harmless = {"cache_control": _ANY, "prompt_cache_breakpoint": _ANY}
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""


class ChatMessage(Body):
    harmless = dict.fromkeys(("refusal", "annotations"), _ANY)
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    name: str | None = None

    def message(self) -> Message:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ApiError(400, f"a {self.role} message needs content", param="messages")
        text = self.content if isinstance(self.content, str) else "\n".join(p.text + p.refusal for p in self.content)
        return (DeveloperMessage if self.role == "developer" else Message)(self.role, text, self.name)


class ChatBody(Generation):
    harmless = {**Generation.harmless, "echo": (False,)}
    messages: Annotated[list[ChatMessage], Field(fail_fast=True)] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        super()._check_sizes(fields)
        if isinstance(messages := fields.get("messages"), list):
            _require_at_most(MAX_MESSAGES, len(messages), "messages", "messages")
            parts = sum(_length(message.get("content")) for message in messages if isinstance(message, dict))
            _require_at_most(MAX_PARTS, parts, "content parts in all", "messages")

    def _task(self) -> _Task:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        prompt, max_tokens = [each.message() for each in self.messages], self.max_completion_tokens or self.max_tokens
        return _Task([prompt], max_tokens, self.top_logprobs if self.logprobs else None)


class SwapBody(Body):
    drafters: _Texts = Field(max_length=64)
    share: float = Field(1, ge=0, le=1)  # under 1, they are a canary
    seconds: float | None = Field(None, gt=0)  # after which a canary ends
