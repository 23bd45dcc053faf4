"""The calls that only a learner answers."""

from collections.abc import AsyncGenerator, Iterable
from typing import Any

from draftlane.rpc.clients import ServiceClient
from draftlane_proto.learner_wire import action_to_wire, result_to_wire, sample_to_wire, scope_from_wire
from draftlane_proto.samples import Sample
from draftlane_proto.scopes import MOST_TRANSIT_SECONDS, Action, LaneResult, ScopeState
from draftlane_proto.v1 import learner_pb2, learner_pb2_grpc

_TIMEOUT = 10.0


class LearnerClient(ServiceClient):
    role = "learner"

    def _open_channel(self) -> None:
        super()._open_channel()
        self._learner: Any = learner_pb2_grpc.LearnerServiceStub(self._channel)

    async def put_sample(self, scope: str, sample: Sample, fusion_digest: str, age_seconds: float) -> None:
        request = learner_pb2.PutSampleRequest(
            scope=scope, sample=sample_to_wire(sample), fusion_digest=fusion_digest, age_seconds=age_seconds
        )
        with self.errors():
            await self._learner.PutSample(request, timeout=MOST_TRANSIT_SECONDS)

    async def sync(self, results: Iterable[LaneResult]) -> tuple[str, list[ScopeState]]:
        """Returns the digest of its head, and its scopes."""
        request = learner_pb2.SyncRequest(results=map(result_to_wire, results))
        with self.errors():
            reply = await self._learner.Sync(request, timeout=_TIMEOUT)
        return reply.head_digest, list(map(scope_from_wire, reply.scopes))

    def version_weights(self, digest: str, timeout: float) -> AsyncGenerator[bytes, None]:
        return self._download(self._learner.GetVersion, learner_pb2.GetVersionRequest(digest=digest), timeout)

    async def command(self, scope: str, action: Action, version: str) -> None:
        request = learner_pb2.CommandRequest(scope=scope, action=action_to_wire(action), version=version)
        with self.refusals():
            await self._learner.Command(request, timeout=_TIMEOUT)
