"""The target's gRPC edge: convert, verify, convert back."""

import time
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, Self

import grpc

from draftlane_host.calls import check_call, log_invalid, parse_each
from draftlane_host.lane_table import REFUSALS, identity_of, status_of
from draftlane_host.model_service import ModelService
from draftlane_host.service import Measure, WrongNumericsError
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Status, WeightsVersion
from draftlane_proto.trees import MAX_BRANCHES, Branch, count_rows
from draftlane_proto.v1 import model_pb2, target_pb2, target_pb2_grpc
from draftlane_proto.wire import (
    demand_from_wire,
    entry_from_wire,
    fusion_from_wire,
    share_to_wire,
    status_to_wire,
    step_response,
    weights_from_wire,
    weights_to_wire,
    window_from_wire,
)
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.model import Model, ModelOptions
from draftlane_target.adapters import Adapters
from draftlane_target.arbiter import Arbiter
from draftlane_target.rows import Rows
from draftlane_target.run import Run
from draftlane_target.scorer import score
from draftlane_target.streaming import Requests, RunServer
from draftlane_target.tiers.files import prepare_folder
from draftlane_target.tiers.host import host_tier_bytes
from draftlane_target.tiers.keeper import Keeper
from draftlane_target.tiers.keys import Namer
from draftlane_target.tiers.pacing import Pacing
from draftlane_target.tiers.reading import Readers
from draftlane_target.tiers.restoring import Restoration
from draftlane_target.updates import Updates
from draftlane_target.verifier import Verifier

_TOKENIZER_PIECE_BYTES = 2**20


class TargetService(ModelService[Model], target_pb2_grpc.TargetServiceServicer):
    role = model_pb2.ROLE_TARGET

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.adapters = Adapters(model.runner.adapters, self.lanes, self.lock, time.monotonic)
        self.verifier = Verifier(model, self.lanes, self.grammars, self.adapters)
        self._updates = Updates(model, self.lanes, self.lock, empty_cache=self._empty_cache, on_change=self._take_model)
        self._arbiter = Arbiter(time.monotonic)
        self.identity.update(
            numerics_id=model.numerics_id,
            inexact=model.inexact,
            runs_ahead=True,
            max_pass_rows=model.runner.max_rows,
            scores_prompts=True,  # released gateways refuse prompt log-probabilities without it
            has_chat_template=bool(model.vocabulary.chat_template),
            hidden_size=model.runner.config.hidden_size,
            num_layers=model.network.num_blocks,
            max_taps=self.verifier.fusions.max_taps,
            adapter_bytes=self.adapters.total_bytes,
            processes_logprobs=True,
            gives_samples=True,
        )
        self.keeper: Keeper | None = None
        if self.lanes.prefixes and ((host_bytes := host_tier_bytes(model)) or model.options.disk_cache):
            self.keeper = Keeper(model, host_bytes)
            self.lanes.prefixes.listener = self.keeper
            model.runner.before_call = self.keeper.flush
            self._readers = Readers(self.keeper, self.verifier.prompt_cost)
            self.identity["tier_pages"] = self.keeper.capacity

    @classmethod
    def load(cls, model: str, options: Mapping[str, Any], progress: Progress) -> Self:
        if folder := options.get("disk_cache"):
            prepare_folder(folder)  # now, so that a wrong one is refused before the model is loaded
        return cls(load_model(model, ModelOptions(**options), progress))

    def close(self) -> None:
        super().close()
        if self.keeper:
            self.keeper.close()

    def own_measures(self) -> Iterator[Measure]:
        if self.adapters.total_bytes:
            yield Measure("adapter_bytes", "The size of the adapters on the device.", self.adapters.used_bytes)
        if self.keeper:
            yield from self.keeper.measures()

    def add_own_calls(self, server: grpc.Server) -> str:
        target_pb2_grpc.add_TargetServiceServicer_to_server(self, server)
        return str(target_pb2.DESCRIPTOR.services_by_name["TargetService"].full_name)

    def Info(self, request: model_pb2.InfoRequest, context: grpc.ServicerContext) -> model_pb2.InfoResponse:
        reply = super().Info(request, context)
        reply.share.CopyFrom(self._share_for(request.demand))
        reply.fusion_digests.extend(self.verifier.fusions.digests)
        return reply

    def PutFusion(
        self, request_iterator: Iterator[target_pb2.PutFusionRequest], context: grpc.ServicerContext
    ) -> target_pb2.PutFusionResponse:
        first = next(request_iterator, target_pb2.PutFusionRequest())
        pieces = (request.weights for request in self.until_stopping(chain([first], request_iterator)))
        with self.reporting_errors(context, ()):
            self.verifier.fusions.put(fusion_from_wire(first.fusion), pieces)
        return target_pb2.PutFusionResponse()

    def TakeFeatures(
        self, request: target_pb2.TakeFeaturesRequest, context: grpc.ServicerContext
    ) -> target_pb2.TakeFeaturesResponse:
        response = target_pb2.TakeFeaturesResponse()
        for position, vectors in self.verifier.deferred.take(request.ticket):
            response.features.add(position=position, vectors=bytes(vectors))
        return response

    def PutAdapter(
        self, request_iterator: Iterator[target_pb2.PutAdapterRequest], context: grpc.ServicerContext
    ) -> target_pb2.PutAdapterResponse:
        first = next(request_iterator, target_pb2.PutAdapterRequest())
        pieces = (request.weights for request in chain([first], request_iterator))
        with self.reporting_errors(context, ()):
            self.adapters.put(
                first.digest, first.config, pieces, only_check=first.only_check, is_wanted=context.is_active
            )
        return target_pb2.PutAdapterResponse()

    def UpdateWeights(
        self, request: target_pb2.UpdateWeightsRequest, context: grpc.ServicerContext
    ) -> target_pb2.UpdateWeightsResponse:
        with self.reporting_errors(context, ()):
            self._updates.update(weights_from_wire(request.version), context.is_active)
        return target_pb2.UpdateWeightsResponse()

    def ResetPrefixCache(
        self, request: target_pb2.ResetPrefixCacheRequest, context: grpc.ServicerContext
    ) -> target_pb2.ResetPrefixCacheResponse:
        with self.call(context):
            self._empty_cache()
        return target_pb2.ResetPrefixCacheResponse()

    def _empty_cache(self) -> None:
        self.model.pages.evict_idle()
        if self.keeper:
            self.keeper.clear()

    def _take_model(self, model: Model, version: WeightsVersion) -> None:
        """Takes on the numerics id of weights that have been written over the last."""
        first = self.identity.get("first_numerics_id") or self.model.numerics_id
        self.model = model
        if self.keeper:
            self.keeper.namer = Namer(model)
        self.identity.update(
            numerics_id=model.numerics_id,
            inexact=model.inexact,
            weights=weights_to_wire(version),
            first_numerics_id=first,
        )

    def Restore(self, request: target_pb2.RestoreRequest, context: grpc.ServicerContext) -> target_pb2.RestoreResponse:
        if not (self.keeper and self.lanes.prefixes):
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "this target has no cache tiers")
        with self.reporting_errors(context, ()), self._updates.visit():
            self._require_numerics(request.numerics_id)
            if len(request.tokens) > self.lanes.max_context:
                raise InvalidRequestError(f"the tokens do not fit the context of {self.lanes.max_context}")
            salt = identity_of(request.cache_salt, request.adapter_digest)
            with self._readers.reading(len(request.tokens) // PAGE_TOKENS) as reading:
                restoration = Restoration(
                    self.model,
                    self.lanes.prefixes,
                    self.keeper,
                    reading,
                    Pacing(self.verifier.latest_pass if self.model.backend.kind == "cpu" else None),
                    salt=salt,
                    tokens=request.tokens[:],
                    turn=lambda: self.lock.turn(lambda: True),
                    is_wanted=context.is_active,
                )
                held_length = restoration.run()
        return target_pb2.RestoreResponse(held_length=held_length)

    def _share_for(self, demand: model_pb2.Demand) -> model_pb2.Share:
        return share_to_wire(self._arbiter.share_for(demand_from_wire(demand)))

    def GetTokenizer(
        self, request: model_pb2.GetTokenizerRequest, context: grpc.ServicerContext
    ) -> Iterator[model_pb2.GetTokenizerResponse]:
        vocabulary = self.model.vocabulary
        yield model_pb2.GetTokenizerResponse(
            chat_template=vocabulary.chat_template,
            tool_chat_template=vocabulary.tool_chat_template,
            special_tokens=vocabulary.special_tokens,
            eos_token_ids=vocabulary.eos_token_ids,
            control_tokens=vocabulary.control_tokens,
            defaults=vocabulary.defaults,
        )
        for start in range(0, len(vocabulary.tokenizer_json), _TOKENIZER_PIECE_BYTES):
            piece = vocabulary.tokenizer_json[start : start + _TOKENIZER_PIECE_BYTES]
            yield model_pb2.GetTokenizerResponse(tokenizer_json=piece)

    def _require_numerics(self, numerics_id: str) -> None:
        if not self.model.numerics_id:
            raise WrongNumericsError("this target's last update failed half-way")
        if numerics_id != self.model.numerics_id:
            raise WrongNumericsError(f"this target's numerics id is {self.model.numerics_id}")

    def Score(self, request: target_pb2.ScoreRequest, context: grpc.ServicerContext) -> target_pb2.ScoreResponse:
        scores = []
        with self.call(context, [request.lane]) as report:
            self._require_numerics(request.numerics_id)
            if not 0 < len(request.branches) <= MAX_BRANCHES:
                raise InvalidRequestError(f"a call must have 1 to {MAX_BRANCHES} branches")
            branches = [Branch(tuple(branch.tokens), branch.scored) for branch in request.branches]
            check_call([request.lane], len(request.lane.tokens) + count_rows(branches), self.max_rows)
            try:
                entry = entry_from_wire(request.lane)
                found, cached_tokens = score(self.model, self.lanes, entry, branches, self.adapters.place_for(entry))
                status = Status(cached_tokens=cached_tokens)
                scores = [target_pb2.BranchScore(logprobs=logprobs) for logprobs in found.logprobs]
            except REFUSALS as refusal:
                status = status_of(refusal)
                log_invalid([request.lane], [status])
        return target_pb2.ScoreResponse(status=status_to_wire(status), scores=scores, report=report)

    def _check_step(self, request: target_pb2.StepRequest) -> Rows:
        """Raises if the request is for another model or is too large. Returns its rows."""
        self._require_numerics(request.numerics_id)
        rows = Rows.of(request)
        check_call([window.lane for window in request.windows], rows.in_all, self.model.runner.max_rows)
        if rows.with_logits > self.max_rows:
            raise InvalidRequestError(
                f"{rows.with_logits} rows that need logits in one call, where the limit is {self.max_rows}"
            )
        return rows

    def Step(self, request: target_pb2.StepRequest, context: grpc.ServicerContext) -> target_pb2.StepResponse:
        lanes = [window.lane for window in request.windows]
        with self.call(context, lanes) as report:
            self._check_step(request)
            verdicts, timing = self.verifier.step(parse_each(request.windows, window_from_wire))
            report.device_ms, report.features_ms = timing
        log_invalid(lanes, [verdict.status for verdict in verdicts])
        return step_response(verdicts, report=report, share=self._share_for(request.demand), answered=1)

    def StepStream(
        self, request_iterator: Iterator[target_pb2.StepRequest], context: grpc.ServicerContext
    ) -> Iterator[target_pb2.StepResponse]:
        requests = Requests(request_iterator)
        for request in self.until_stopping(iter(requests)):
            if request.run_ahead:
                yield from self._run_ahead(request, requests, context)
            else:
                yield self.Step(request, context)

    def _run_ahead(
        self, first: target_pb2.StepRequest, requests: Requests, context: grpc.ServicerContext
    ) -> Iterator[target_pb2.StepResponse]:
        run = Run(self.model, self.lanes, self.verifier)
        limit = Rows(self.model.runner.max_rows, self.max_rows)
        server = RunServer(self, run, requests, limit=limit, check=self._check_step, is_wanted=context.is_active)
        with self.reporting_errors(context, [window.lane for window in first.windows]):
            for response, answered in server.responses(first):
                if answered:
                    response.share.CopyFrom(self._share_for(answered[-1].demand))
                yield response
