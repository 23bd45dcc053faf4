"""A target and a drafter on real sockets, which answer from model.py and sleep for what a GPU might take."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import grpc
import typer

from draftlane_host.lane_table import LaneTable
from draftlane_host.server import Server
from draftlane_host.service import Service
from draftlane_proto.messages import Verdict
from draftlane_proto.v1 import drafter_pb2, drafter_pb2_grpc, model_pb2, target_pb2, target_pb2_grpc
from draftlane_proto.wire import chain_to_wire, hold_from_wire, step_response, window_from_wire
from draftlane_runtime.cache.pages import PagePool
from draftlane_testing.model import RUNNERS_UP, VOCABULARY, FakeModel, tokenizer_files

PASS_MS = 20
DRAFT_MS = 2
ACCEPTANCE = 0.8


def _sleep_until(started: float, ms: float) -> None:
    """Working out the answer is part of the cost."""
    time.sleep(max(0.0, started + ms / 1000 - time.monotonic()))


class _Sleeper(Service):
    def __init__(self, **identity: Any) -> None:
        names = dict.fromkeys(("model", "tokenizer_fingerprint", "numerics_id", "hardware"), "simulated")
        super().__init__(LaneTable(PagePool(2**16), 4000, VOCABULARY), 256, **names, **identity)
        self.model = FakeModel()

    def Release(self, request: model_pb2.ReleaseRequest, context: grpc.ServicerContext) -> model_pb2.ReleaseResponse:
        with self.call(context) as report:
            self.model.release(request.lane_keys)
        return model_pb2.ReleaseResponse(free_pages=report.free_pages)


class SleepingTarget(_Sleeper):
    role = model_pb2.ROLE_TARGET

    def add_own_calls(self, server: grpc.Server) -> str:
        target_pb2_grpc.add_TargetServiceServicer_to_server(self, server)  # type: ignore[arg-type]
        return "draftlane.v1.TargetService"

    def GetTokenizer(
        self, request: model_pb2.GetTokenizerRequest, context: grpc.ServicerContext
    ) -> Iterator[model_pb2.GetTokenizerResponse]:
        files = tokenizer_files()
        yield model_pb2.GetTokenizerResponse(tokenizer_json=files.tokenizer_json, chat_template=files.chat_template)

    def Score(self, request: target_pb2.ScoreRequest, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "a simulated target has no log-probabilities")

    PutFusion = TakeFeatures = Score  # nor any features

    def Step(self, request: target_pb2.StepRequest, context: grpc.ServicerContext) -> target_pb2.StepResponse:
        with self.call(context) as report:
            started = time.monotonic()
            windows = map(window_from_wire, request.windows)
            verdicts = [Verdict(tokens=self.model.verify(w.entry, w.drafts, w.leaves, w.sample)) for w in windows]
            _sleep_until(started, PASS_MS)
        return step_response(verdicts, report=report)

    def StepStream(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        return (self.Step(request, context) for request in self.until_stopping(requests))


class SleepingDrafter(_Sleeper, drafter_pb2_grpc.DrafterServiceServicer):
    role = model_pb2.ROLE_DRAFTER

    def __init__(self, runners_up: float) -> None:
        super().__init__(drafts_ahead=True)
        self._runners_up = [runners_up * share for share in RUNNERS_UP]

    def add_own_calls(self, server: grpc.Server) -> str:
        drafter_pb2_grpc.add_DrafterServiceServicer_to_server(self, server)
        return "draftlane.v1.DrafterService"

    def Propose(
        self, request: drafter_pb2.ProposeRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.ProposeResponse:
        with self.call(context) as report:
            started = time.monotonic()
            holds = list(map(hold_from_wire, request.holds))
            chains, passes = self.model.propose(holds, ACCEPTANCE, self._runners_up)
            _sleep_until(started, DRAFT_MS * len(passes))
        return drafter_pb2.ProposeResponse(chains=map(chain_to_wire, chains), report=report)

    def GetFusion(self, request: drafter_pb2.GetFusionRequest, context: grpc.ServicerContext) -> Iterator[Any]:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a head has a fusion")

    def PutVersion(self, request: Any, context: grpc.ServicerContext) -> Any:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a head has versions")

    DropVersions = PutVersion

    def ProposeStream(self, request_iterator: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        return (self.Propose(request, context) for request in self.until_stopping(request_iterator))


def main(role: str, listen: str = "127.0.0.1:0", runners_up: float = 1.0, exit_with_stdin: bool = True) -> None:
    """Runs as a `Child`, until its standard input closes."""
    server = Server(SleepingTarget() if role == "target" else SleepingDrafter(runners_up), listen)
    print(json.dumps({"event": "ready", "address": server.address}), flush=True)
    sys.stdin.read()
    server.stop(0)


if __name__ == "__main__":
    typer.run(main)
