"""The gRPC edge of every kind of drafter: convert, propose, convert back."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import grpc

from draftlane_host.calls import check_call, log_invalid, parse_each
from draftlane_host.service import Service
from draftlane_proto.messages import Chain, Hold
from draftlane_proto.v1 import drafter_pb2, drafter_pb2_grpc, model_pb2
from draftlane_proto.wire import chain_to_wire, hold_from_wire


class DrafterServicer(Service, drafter_pb2_grpc.DrafterServiceServicer):
    role = model_pb2.ROLE_DRAFTER

    @abstractmethod
    def propose(self, holds: Sequence[Hold]) -> list[Chain]: ...

    def add_own_calls(self, server: grpc.Server) -> str:
        drafter_pb2_grpc.add_DrafterServiceServicer_to_server(self, server)
        return str(drafter_pb2.DESCRIPTOR.services_by_name["DrafterService"].full_name)

    def Propose(
        self, request: drafter_pb2.ProposeRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.ProposeResponse:
        lanes = [hold.lane for hold in request.holds]
        with self.call(context, lanes) as report:
            check_call(lanes, len(lanes), self.max_rows)
            holds = parse_each(request.holds, hold_from_wire)
            made = iter(self.propose([hold for hold in holds if isinstance(hold, Hold)]))
            chains = [next(made) if isinstance(hold, Hold) else Chain(hold) for hold in holds]
        log_invalid(lanes, [chain.status for chain in chains])
        return drafter_pb2.ProposeResponse(chains=map(chain_to_wire, chains), report=report)

    def GetFusion(
        self, request: drafter_pb2.GetFusionRequest, context: grpc.ServicerContext
    ) -> Iterator[drafter_pb2.GetFusionResponse]:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a head has a fusion")

    def PutVersion(
        self, request_iterator: Iterator[drafter_pb2.PutVersionRequest], context: grpc.ServicerContext
    ) -> drafter_pb2.PutVersionResponse:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a head has versions")

    def DropVersions(
        self, request: drafter_pb2.DropVersionsRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.DropVersionsResponse:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a head has versions")

    def ProposeStream(
        self, request_iterator: Iterator[drafter_pb2.ProposeRequest], context: grpc.ServicerContext
    ) -> Iterator[drafter_pb2.ProposeResponse]:
        return (self.Propose(request, context) for request in self.until_stopping(request_iterator))
