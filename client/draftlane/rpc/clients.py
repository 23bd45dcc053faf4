"""The coordinator's gRPC edge: one channel to one service."""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import grpc
from google.protobuf.message import DecodeError
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from draftlane.errors import DraftlaneError, IncompatibleServiceError, InvalidRequestError, ServiceUnavailableError
from draftlane.protocol import ReportListener, ServiceInfo, StateReport, Timing
from draftlane.rpc.streams import CallStreams, upload
from draftlane.tasks import TaskSet
from draftlane_proto.grammar import Grammar
from draftlane_proto.messages import Chain, Demand, Entry, Hold, Share
from draftlane_proto.options import channel_options
from draftlane_proto.tls import Credentials, Tls
from draftlane_proto.v1 import drafter_pb2, drafter_pb2_grpc, model_pb2, model_pb2_grpc
from draftlane_proto.wire import (
    chain_from_wire,
    demand_to_wire,
    encode_propose_request,
    fusion_from_wire,
    grammar_to_wire,
    sampling_to_wire,
    share_from_wire,
    weights_from_wire,
)

NO_DEMAND = Demand()  # of a caller that schedules no lanes
HOLD_TIMEOUT = 10.0  # for a hold that has no price to set its deadline by
_INFO_TIMEOUT = 5.0
_GRAMMAR_TIMEOUT = 30.0
_RELEASE_TIMEOUT = 60.0  # a Release may have to wait behind a pass
_MOST_UNRELEASED = 4096


class CallFailedError(DraftlaneError):
    """The service is up, but this call's contents broke it, or its answer makes no sense."""


class CallTimedOutError(ServiceUnavailableError):
    pass


class ConnectionLostError(ServiceUnavailableError):
    pass


class NeverSentError(ConnectionLostError):
    """No connection could be made, so the call cannot have harmed the service."""


_ERRORS: dict[grpc.StatusCode, type[DraftlaneError]] = {
    grpc.StatusCode.UNAVAILABLE: ConnectionLostError,
    grpc.StatusCode.CANCELLED: ConnectionLostError,
    grpc.StatusCode.DEADLINE_EXCEEDED: CallTimedOutError,
    grpc.StatusCode.UNIMPLEMENTED: IncompatibleServiceError,
    grpc.StatusCode.FAILED_PRECONDITION: IncompatibleServiceError,
    grpc.StatusCode.INVALID_ARGUMENT: IncompatibleServiceError,  # it came back with smaller limits
}

retry_lost_connection = retry(
    retry=retry_if_exception_type(ConnectionLostError),
    stop=stop_after_attempt(3),
    wait=wait_exponential(multiplier=0.1),
    reraise=True,
)


class ServiceClient:
    role: ClassVar[str]

    def __init__(
        self,
        address: str,
        tls: Tls | None = None,
        name: str | None = None,
        on_report: ReportListener = lambda report: None,
    ) -> None:
        """`name` is the HOST:PORT that `address` was found under, and is what the certificate must name.

        The client keeps no state of its service. It passes what each reply says of that to `on_report`.
        """
        self.address = address
        self._on_report = on_report
        self._takes_streams = False
        self._name = name or address
        self._credentials = Credentials(tls) if tls else None
        self._open_channel()
        self._releases = TaskSet()
        self._unreleased: deque[str] = deque(maxlen=_MOST_UNRELEASED)
        self._samplings: dict[str, model_pb2.Sampling] = {}  # by lane key, since many biases are slow to convert

    def _open_channel(self) -> None:
        """Makes the channel and its stubs. A subclass adds its own."""
        if self._credentials:
            options = [*channel_options(), ("grpc.ssl_target_name_override", self._name)]
            self._channel = grpc.aio.secure_channel(self.address, self._credentials.for_channel(), options)
        else:
            self._channel = grpc.aio.insecure_channel(self.address, channel_options())
        self._model: Any = model_pb2_grpc.ModelServiceStub(self._channel)

    def _take_up_renewed_certificates(self) -> None:
        """Replaces a channel that cannot connect, if its files have changed. One that is connected needs none."""
        is_down = self._channel.get_state() is grpc.ChannelConnectivity.TRANSIENT_FAILURE
        if self._credentials and is_down and self._credentials.renew():
            self._releases.start(self._channel.close())
            self._open_channel()

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Turns gRPC's status codes into this project's errors."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            kind = _ERRORS.get(error.code(), CallFailedError)
            verb = "is unreachable" if kind is ConnectionLostError else "failed"
            if kind is ConnectionLostError and "failed to connect" in (error.details() or "").lower():
                kind = NeverSentError
            cause = (error.details() or error.code().name).rpartition("last error: ")[2]
            raise kind(f"the {self.role} at {self.address} {verb}: {' '.join(cause.split())}") from None
        except DecodeError as error:
            raise CallFailedError(f"the {self.role} at {self.address} sent a reply that cannot be read") from error

    @contextlib.contextmanager
    def refusals(self) -> Iterator[None]:
        """Is `errors` for a call that carries a user's content, which an invalid argument is then the fault of."""
        with self.errors():
            try:
                yield
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                    raise InvalidRequestError(error.details()) from None
                raise

    async def _download(self, method: Any, request: Any, timeout: float) -> AsyncGenerator[bytes, None]:
        """Streams weights in pieces. The call begins when the first is asked for."""
        call = method(request, timeout=timeout)
        try:
            with self.errors():
                async for piece in call:
                    yield piece.weights
        finally:
            call.cancel()

    @retry_lost_connection
    async def info(self, demand: Demand = NO_DEMAND) -> ServiceInfo:
        """Asks who the service is. A target also notes the caller's `demand` for its cache."""
        self._take_up_renewed_certificates()
        with self.errors():
            reply = await self._model.Info(model_pb2.InfoRequest(demand=demand_to_wire(demand)), timeout=_INFO_TIMEOUT)
        if reply.role != model_pb2.Role.Value(f"ROLE_{self.role.upper()}"):
            raise IncompatibleServiceError(f"the service at {self.address} is not a {self.role}")
        if reply.stalled:
            raise ServiceUnavailableError(f"the {self.role} at {self.address} is stalled")
        share = share_from_wire(reply.share)
        self._on_report(StateReport(free_pages=reply.free_pages, draining=reply.draining, share=share))
        self._takes_streams = reply.takes_streams
        if self._unreleased:
            self.release(list(self._unreleased))
            self._unreleased.clear()
        fields = {field.name: getattr(reply, field.name) for field in dataclasses.fields(ServiceInfo)}
        fields["fusion"] = fusion_from_wire(reply.fusion) if reply.HasField("fusion") else None
        fields["fusion_digests"] = tuple(reply.fusion_digests)
        fields["head_versions"] = tuple(reply.head_versions)
        fields["weights"] = weights_from_wire(reply.weights)
        return ServiceInfo(**fields)

    async def put_grammar(self, grammar: Grammar, salt: bytes) -> float:
        """Has the service compile a grammar, and returns the seconds that it spent on that."""
        request = model_pb2.PutGrammarRequest(grammar=grammar_to_wire(grammar), cache_salt=salt)
        with self.refusals():
            reply = await self._model.PutGrammar(request, timeout=_GRAMMAR_TIMEOUT)
        return float(reply.compute_ms) / 1000

    def release(self, keys: Sequence[str]) -> None:
        """Frees the lanes' pages in the background.

        A call that is lost is sent again when the service next answers Info.
        """
        for key in keys:
            self._samplings.pop(key, None)
        self._releases.start(self._release(keys))

    async def _release(self, keys: Sequence[str]) -> None:
        try:
            reply = await self._model.Release(model_pb2.ReleaseRequest(lane_keys=keys), timeout=_RELEASE_TIMEOUT)
            self._on_report(StateReport(free_pages=reply.free_pages))
        except (grpc.aio.AioRpcError, grpc.aio.UsageError):
            self._unreleased += keys

    @property
    def is_releasing(self) -> bool:
        return bool(self._releases)

    async def releases_done(self, timeout: float | None = None) -> None:
        await self._releases.wait(timeout)

    async def close(self, last_demand: Demand = NO_DEMAND) -> None:
        """Sends a target the `last_demand`, or other coordinators would make way for an earlier one until it lapsed."""
        await self.releases_done(timeout=2)
        if last_demand.coordinator_id:
            with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
                await self._model.Info(model_pb2.InfoRequest(demand=demand_to_wire(last_demand)), timeout=0.2)
        await self._channel.close()

    def _sampling_of(self, entry: Entry) -> model_pb2.Sampling:
        if entry.key not in self._samplings:
            self._samplings[entry.key] = sampling_to_wire(entry.sampling)
        return self._samplings[entry.key]

    def _require_all_answered(self, asked: int, answered: int) -> None:
        if asked != answered:
            raise CallFailedError(f"the {self.role} at {self.address} answered for {answered} of {asked} lanes")

    def take_report(self, report: model_pb2.CallReport, started: float, share: Share | None = None) -> Timing:
        """Passes on what a reply says of the service's state, and returns the timing of its call."""
        self._on_report(StateReport(free_pages=report.free_pages, draining=report.draining, share=share))
        total_ms = (time.monotonic() - started) * 1000
        return Timing(total_ms, report.queue_ms, report.compute_ms, report.device_ms, report.features_ms)


class DrafterClient(ServiceClient):
    role = "drafter"

    def _open_channel(self) -> None:
        super()._open_channel()
        self._drafter: Any = drafter_pb2_grpc.DrafterServiceStub(self._channel)
        self._proposals = CallStreams(self._channel, "/draftlane.v1.DrafterService/Propose")

    def fusion_weights(self, timeout: float) -> AsyncGenerator[bytes, None]:
        """Streams the weights of a head's fusion, in pieces."""
        return self._download(self._drafter.GetFusion, drafter_pb2.GetFusionRequest(), timeout)

    async def put_version(self, digest: str, weights: AsyncIterator[bytes], timeout: float) -> None:
        with self.errors():
            await upload(
                self._drafter.PutVersion(timeout=timeout), drafter_pb2.PutVersionRequest(digest=digest), weights
            )

    async def drop_versions(self, digests: Iterable[str]) -> None:
        with self.errors():
            await self._drafter.DropVersions(drafter_pb2.DropVersionsRequest(digests=digests), timeout=_INFO_TIMEOUT)

    async def propose(self, instance_id: str, holds: Sequence[Hold], timeout: float) -> tuple[list[Chain], Timing]:
        started = time.monotonic()
        request = encode_propose_request((hold, self._sampling_of(hold.entry)) for hold in holds)
        call = self._proposals if self._takes_streams else self._proposals.unary
        with self.errors():
            reply = drafter_pb2.ProposeResponse.FromString(await call(request, timeout=timeout))
        if reply.report.instance_id != instance_id:
            raise IncompatibleServiceError(f"the drafter at {self.address} has been replaced")
        chains = list(map(chain_from_wire, reply.chains))
        self._require_all_answered(len(holds), len(chains))
        return chains, self.take_report(reply.report, started)
