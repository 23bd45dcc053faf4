"""The target's gRPC edge: convert, verify, convert back."""

from collections.abc import Iterator

import grpc

from draftlane_host.lane_table import REFUSALS
from draftlane_host.model_service import ModelService
from draftlane_host.service import WrongNumericsError
from draftlane_host.wire import check_call, entry_from_wire, status_to_wire
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.trees import MAX_BRANCHES, Branch, count_rows
from draftlane_proto.v1 import model_pb2, target_pb2, target_pb2_grpc
from draftlane_runtime.model import Model
from draftlane_target.leaves import Leaf
from draftlane_target.scorer import score
from draftlane_target.verifier import Verdict, Verifier, Window

_TOKENIZER_PIECE_BYTES = 2**20


class TargetService(ModelService, target_pb2_grpc.TargetServiceServicer):
    role = model_pb2.ROLE_TARGET

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.verifier = Verifier(model, self.lanes)
        self.identity |= {"numerics_id": model.numerics_id, "inexact": model.inexact, "takes_leaves": True}
        self.identity["has_chat_template"] = bool(model.vocabulary.chat_template)

    def add_own_calls(self, server: grpc.Server) -> str:
        target_pb2_grpc.add_TargetServiceServicer_to_server(self, server)
        return str(target_pb2.DESCRIPTOR.services_by_name["TargetService"].full_name)

    def GetTokenizer(
        self, request: model_pb2.GetTokenizerRequest, context: grpc.ServicerContext
    ) -> Iterator[model_pb2.GetTokenizerResponse]:
        vocabulary = self.model.vocabulary
        yield model_pb2.GetTokenizerResponse(
            chat_template=vocabulary.chat_template,
            special_tokens=vocabulary.special_tokens,
            eos_token_ids=vocabulary.eos_token_ids,
            control_tokens=vocabulary.control_tokens,
        )
        for start in range(0, len(vocabulary.tokenizer_json), _TOKENIZER_PIECE_BYTES):
            piece = vocabulary.tokenizer_json[start : start + _TOKENIZER_PIECE_BYTES]
            yield model_pb2.GetTokenizerResponse(tokenizer_json=piece)

    def _require_numerics(self, numerics_id: str) -> None:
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
                found, cached_tokens = score(self.model, self.lanes, entry_from_wire(request.lane), branches)
                status = status_to_wire(request.lane, None, cached_tokens)
                scores = [target_pb2.BranchScore(logprobs=logprobs) for logprobs in found.logprobs]
            except REFUSALS as refusal:
                status = status_to_wire(request.lane, refusal)
        return target_pb2.ScoreResponse(status=status, scores=scores, report=report)

    def Step(self, request: target_pb2.StepRequest, context: grpc.ServicerContext) -> target_pb2.StepResponse:
        windows: dict[int, Window] = {}
        verdicts: dict[int, Verdict] = {}
        with self.call(context, lanes := [window.lane for window in request.windows]) as report:
            self._require_numerics(request.numerics_id)
            rows = sum(len(each.lane.tokens) + len(each.drafts) + len(each.leaves) for each in request.windows)
            check_call(lanes, rows, self.max_rows)
            for index, window in enumerate(request.windows):
                try:
                    entry, leaves = entry_from_wire(window.lane), [Leaf(x.accepted, x.token) for x in window.leaves]
                    windows[index] = Window(entry, window.sample, window.drafts, window.want_logits_digests, leaves)
                except InvalidRequestError as refusal:
                    verdicts[index] = Verdict(refusal)
            verdicts |= zip(windows, self.verifier.step(list(windows.values())), strict=True)
        replies = [_verdict_to_wire(verdicts[index], window) for index, window in enumerate(request.windows)]
        return target_pb2.StepResponse(verdicts=replies, report=report)

    def StepStream(
        self, request_iterator: Iterator[target_pb2.StepRequest], context: grpc.ServicerContext
    ) -> Iterator[target_pb2.StepResponse]:
        return (self.Step(request, context) for request in self.until_stopping(request_iterator))


def _verdict_to_wire(verdict: Verdict, window: target_pb2.Window) -> target_pb2.Verdict:
    reply = target_pb2.Verdict(
        status=status_to_wire(window.lane, verdict.refusal, verdict.cached_tokens),
        tokens=[choice.token for choice in verdict.choices],
        logits_digests=verdict.digests,
    )
    if window.lane.sampling.HasField("logprobs"):
        for choice in verdict.choices:
            tokens, logprobs = [token for token, _ in choice.top], [logprob for _, logprob in choice.top]
            reply.logprobs.add(logprob=choice.logprob, top_tokens=tokens, top_logprobs=logprobs)
    return reply
