"""The gRPC edge of every kind of drafter: convert, propose, convert back."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import grpc

from draftlane_host.lane_table import Entry, Refusal
from draftlane_host.service import Service
from draftlane_host.wire import check_call, entry_from_wire, status_to_wire
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.v1 import drafter_pb2, drafter_pb2_grpc, model_pb2


@dataclass(frozen=True)
class Ahead:
    drafts: Sequence[int]
    guesses: Sequence[int]


@dataclass(frozen=True)
class Hold:
    entry: Entry
    depth: int
    min_chance: float
    ahead: Ahead | None = None


@dataclass(kw_only=True)
class Drafts:
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    runners_up: list[int] = field(default_factory=list)

    def extend(self, drafts: Iterable[tuple[int, float, int]]) -> None:
        for token, chance, runner_up in drafts:
            self.tokens.append(token)
            self.chances.append(chance)
            self.runners_up.append(runner_up)


@dataclass
class Guess(Drafts):
    accepted: int
    token: int


@dataclass
class Chain(Drafts):
    refusal: Refusal | None = None
    guesses: list[Guess] = field(default_factory=list)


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
        holds: dict[int, Hold] = {}
        chains: dict[int, Chain] = {}
        with self.call(context, lanes := [hold.lane for hold in request.holds]) as report:
            check_call(lanes, len(lanes), self.max_rows)
            for index, hold in enumerate(request.holds):
                try:
                    ahead = Ahead(hold.ahead.drafts, hold.ahead.guesses) if hold.HasField("ahead") else None
                    holds[index] = Hold(entry_from_wire(hold.lane), hold.depth, hold.min_chance, ahead)
                except InvalidRequestError as refusal:
                    chains[index] = Chain(refusal)
            chains |= zip(holds, self.propose(list(holds.values())), strict=True)
        replies = [_chain_to_wire(chains[index], lane) for index, lane in enumerate(lanes)]
        return drafter_pb2.ProposeResponse(chains=replies, report=report)

    def ProposeStream(
        self, request_iterator: Iterator[drafter_pb2.ProposeRequest], context: grpc.ServicerContext
    ) -> Iterator[drafter_pb2.ProposeResponse]:
        return (self.Propose(request, context) for request in self.until_stopping(request_iterator))


def _chain_to_wire(chain: Chain, lane: model_pb2.LaneEntry) -> drafter_pb2.Chain:
    guesses = [drafter_pb2.Guess(**vars(guess)) for guess in chain.guesses]
    return drafter_pb2.Chain(
        status=status_to_wire(lane, chain.refusal),
        tokens=chain.tokens,
        chances=chain.chances,
        runners_up=chain.runners_up,
        guesses=guesses,
    )
