"""The bodies that OpenAI clients send, and the requests that they mean."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from draftlane.chat.messages import Message
from draftlane.chat.options import PLAIN_CHAT, ChatOptions
from draftlane.chat.structured import StructuredOutput
from draftlane.gateway.body import ANY, Body, length_of, require_at_most
from draftlane.gateway.errors import ApiError
from draftlane.gateway.options import ApiOptions
from draftlane.request import MAX_STOP_TOKENS, Request
from draftlane_proto.sampling import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Sampling
from draftlane_proto.scopes import Action

MAX_CHOICES = 128
_ANY_OBJECT = {"type": "object"}
_MODEL_DEFAULTS = frozenset(("temperature", "top_k", "top_p", "min_p", "repetition_penalty"))

Tokens = Annotated[list[int], Field(fail_fast=True)]
_Texts = Annotated[list[str], Field(fail_fast=True)]


class Task(NamedTuple):
    """The parts of a request that each endpoint spells in its own way."""

    prompts: Sequence[str | Sequence[Message] | Sequence[int]]
    max_tokens: int | None
    alternatives: int | None
    chat: ChatOptions = PLAIN_CHAT
    prompt_logprobs: int | None = None
    prediction: str = ""


class NamedSchema(Body):
    harmless = dict.fromkeys(("description", "strict"), ANY)  # every schema is enforced
    name: str = ""
    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Body):
    harmless = dict.fromkeys(("disable_any_whitespace", "disable_additional_properties", "disable_fallback"), ANY)
    cures = dict.fromkeys(("structural_tag", "whitespace_pattern"), "use grammar")
    definition: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Texts | None = None
    grammar: str | None = None


class StreamOptions(Body):
    harmless = {"include_obfuscation": ANY}
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_draft_time: bool = False


class DeclaredTool(NamedTuple):
    """A tool as a client of the Responses API knows it."""

    type: str
    name: str
    namespace: str = ""


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """How a reply is to be written. This and the requests are all that is kept of a body."""

    n: int
    stream: bool
    stream_options: StreamOptions
    return_token_ids: bool
    spells_tokens_as_ids: bool = False
    shows_prompt_logprobs: bool = False
    echo: bool = False
    is_echo_only: bool = False  # the one token that is made is not wanted
    echoed: Mapping[str, Any] = field(default_factory=dict)  # fields that the reply repeats
    echoed_bytes: int = 0  # their size as JSON
    bytes_per_token: int = 0  # what the formatter keeps of each token, beyond its text
    tools: Mapping[str, DeclaredTool] = field(default_factory=dict)  # by the name that the model knows


class Generation(Body):
    harmless = {
        **dict.fromkeys(("metadata", "store", "service_tier", "prediction"), ANY),
        **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), ANY),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("parallel_tool_calls", "request_id", "verbosity"), ANY),
        **dict.fromkeys(("add_generation_prompt", "spaces_between_special_tokens"), (True,)),
        **dict.fromkeys(("use_beam_search", "continue_final_message"), (False,)),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "suffix": ("",),
    }
    cures = {
        **{
            f"guided_{kind}": f"send it as structured_outputs.{kind}" for kind in ("json", "regex", "choice", "grammar")
        },
        "guided_decoding_backend": "leave it out, and send any schema as structured_outputs.json",
        "functions": "send them as tools",
        "function_call": "send it as tool_choice",
        "web_search_options": "the gateway has no web search, so offer the model one of your own in tools",
        "prompt_logprobs": "use /v1/completions or /v1/chat/completions",
        **dict.fromkeys(("bad_words", "allowed_token_ids"), "use logit_bias or structured_outputs"),
    }
    model: str | None = Field(None, max_length=4096)
    system_fingerprint: str = Field("", max_length=256)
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
    stop_token_ids: Tokens = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    priority: int = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    draft: bool = True
    cache_salt: str = Field("", max_length=1024)
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        require_at_most(MAX_LOGIT_BIASES, length_of(fields.get("logit_bias")), "entries", "logit_bias")
        require_at_most(MAX_CHOICES, length_of(fields.get("stop")), "items, empty ones included", "stop")
        require_at_most(MAX_STOP_TOKENS, length_of(fields.get("stop_token_ids")), "items", "stop_token_ids")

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
        )

    def _task(self, api: ApiOptions) -> Task:
        raise NotImplementedError

    def _stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def _response_format(self) -> ResponseFormat:
        return self.response_format

    def _structured_output(self) -> StructuredOutput | None:
        given = self._response_format()
        own = self.structured_outputs
        if own and own.model_fields_set:
            if given.type != "text":
                raise ApiError(400, "give response_format or structured_outputs, not both", param="structured_outputs")
            schema = _ANY_OBJECT if own.json_object and own.definition is None else own.definition
            return StructuredOutput(json=schema, regex=own.regex, choice=own.choice, grammar=own.grammar)
        if given.type == "json_schema":
            if not given.json_schema or given.json_schema.definition is None:
                raise ApiError(400, "a response_format of type json_schema needs a schema", param="response_format")
            return StructuredOutput(json=given.json_schema.definition)
        return StructuredOutput(json=_ANY_OBJECT) if given.type == "json_object" else None

    def requests(self, salt: str, request_id: str, api: ApiOptions) -> list[Request]:
        """Makes a request for each choice, in the order of the choices' indices."""
        task = self._task(api)
        if self.best_of not in (None, self.n):
            raise ApiError(400, "best_of is not supported, unless it equals n", param="best_of")
        if len(task.prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts must be at most {MAX_CHOICES}", param="n")
        sampling = self._sampling(task.alternatives, api)
        stop = list(filter(None, self._stop_strings()))
        structured_output = self._structured_output()
        model_defaults = frozenset[str]()
        if api.uses_generation_config:
            model_defaults = _MODEL_DEFAULTS - self.model_fields_set
            if not task.max_tokens:
                model_defaults |= {"max_tokens"}
        return [
            Request(
                prompt,
                model=self.model,
                system_fingerprint=self.system_fingerprint,
                choice=choice,
                max_tokens=task.max_tokens,
                sampling=sampling,
                model_defaults=model_defaults,
                stop=stop,
                stop_token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                include_stop_str_in_output=self.include_stop_str_in_output,
                skip_special_tokens=self.skip_special_tokens,
                add_special_tokens=self.add_special_tokens,
                truncate_prompt_tokens=self.truncate_prompt_tokens,
                structured_output=structured_output,
                chat=task.chat,
                prompt_logprobs=task.prompt_logprobs,
                draft=self.draft,
                prediction=task.prediction,
                priority=self.priority,
                cache_salt=salt,
                request_id=request_id,
            )
            for prompt in task.prompts
            for choice in range(self.n)
        ]

    def _sampling(self, alternatives: int | None, api: ApiOptions) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p or sys.float_info.min,  # the top token is always kept
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            min_tokens=self.min_tokens,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=alternatives,
            processed_logprobs=api.processed_logprobs and alternatives is not None,
        )


class ChoicesGeneration(Generation):
    """What completions and chats share, whose replies have choices."""

    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    return_tokens_as_token_ids: bool = False

    @property
    def reply_options(self) -> ReplyOptions:
        if self.stream and self.prompt_logprobs:
            raise ApiError(400, "prompt_logprobs is not supported with stream", param="prompt_logprobs")
        return replace(
            super().reply_options,
            spells_tokens_as_ids=self.return_tokens_as_token_ids,
            shows_prompt_logprobs=self.prompt_logprobs is not None and not self.stream,
        )


class CompletionBody(ChoicesGeneration):
    prompt: str | Tokens | _Texts | Annotated[list[Tokens], Field(fail_fast=True)]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False

    @property
    def reply_options(self) -> ReplyOptions:
        return replace(super().reply_options, echo=self.echo, is_echo_only=self.max_tokens == 0)

    @classmethod
    def _check_sizes(cls, fields: dict[str, Any]) -> None:
        super()._check_sizes(fields)
        if isinstance(prompt := fields.get("prompt"), list) and prompt and not isinstance(prompt[0], int):
            require_at_most(MAX_CHOICES, len(prompt), "prompts", "prompt")

    def _task(self, api: ApiOptions) -> Task:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens must be at least 1, unless echo is true", param="max_tokens")
        prompt: Any = self.prompt
        is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        max_tokens = 16 if self.max_tokens is None else max(1, self.max_tokens)
        prompts = [prompt] if is_one else prompt
        is_echoed = self.echo and self.prompt_logprobs is None
        return Task(
            prompts, max_tokens, self.logprobs, prompt_logprobs=self.logprobs if is_echoed else self.prompt_logprobs
        )


class SwapBody(Body):
    drafters: _Texts = Field(max_length=64)
    model: str | None = Field(None, max_length=4096)  # if None, every model that the drafters fit
    share: float = Field(1, ge=0, le=1)  # under 1, the drafters are a canary
    seconds: float | None = Field(None, gt=0)  # how long a canary lasts


class ScopeBody(Body):
    scope: str = Field(max_length=4096)
    action: Action
    version: str = Field("", max_length=64)  # to pin
