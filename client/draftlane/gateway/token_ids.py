"""vLLM's route for token ids in and out, which trainers use so that no text is tokenised twice."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import Field

from draftlane.gateway.body import ANY
from draftlane.gateway.choices_formatters import ChoicesFormatter
from draftlane.gateway.errors import ApiError
from draftlane.gateway.formatters import Json
from draftlane.gateway.logprobs import logprob_entries, prompt_logprobs, spelling_for
from draftlane.gateway.options import ApiOptions
from draftlane.gateway.requests import ChoicesGeneration, ReplyOptions, Task, Tokens
from draftlane.lanes.lane import Lane
from draftlane_proto.sampling import MAX_TOP_LOGPROBS


class TokenIdsBody(ChoicesGeneration):
    harmless = {**ChoicesGeneration.harmless, **dict.fromkeys(("detokenize", "routed_experts_prompt_start"), ANY)}
    token_ids: Tokens
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @classmethod
    def _flattened(cls, fields: dict[str, Any]) -> dict[str, Any]:
        sampling = fields.pop("sampling_params", None) or {}
        if not isinstance(sampling, dict):
            raise ApiError(400, "sampling_params must be a JSON object", param="sampling_params")
        return sampling | {name: value for name, value in fields.items() if value is not None}

    @property
    def reply_options(self) -> ReplyOptions:
        return replace(super().reply_options, return_token_ids=True, spells_tokens_as_ids=True)

    def _task(self, api: ApiOptions) -> Task:
        return Task([self.token_ids], self.max_tokens, self.logprobs, prompt_logprobs=self.prompt_logprobs)


class TokenIdsFormatter(ChoicesFormatter):
    @cached_property
    def _head(self) -> Json:
        lane = self._job.lanes[0]
        return {
            "request_id": lane.request.request_id,
            "model": self._job.served_name,
            "system_fingerprint": lane.fingerprint,
        }

    def _once(self) -> Json:
        return {"prompt_logprobs": prompt_logprobs(self._job.lanes[0])} if self.options.shows_prompt_logprobs else {}

    def _choices(self, lane: Lane, start: int, end: int) -> Iterable[Json]:
        logprobs = None
        if lane.output.logprobs:
            logprobs = {"content": logprob_entries(lane, range(start, end), spelling_for(lane, self.options))}
        return [{"logprobs": logprobs, **self._ending(lane, start, end)}]
