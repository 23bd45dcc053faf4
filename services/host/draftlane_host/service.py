"""The calls that every service answers, and the frame around their own."""

import secrets
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import grpc
import structlog

from draftlane_host.lane_table import LaneTable
from draftlane_host.model_lock import AbandonedError, ModelLock
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.v1 import model_pb2, model_pb2_grpc
from draftlane_runtime.cache.pages import PAGE_TOKENS
from draftlane_runtime.errors import DeviceLostError

Request = TypeVar("Request")


class WrongNumericsError(Exception):
    pass


class NotNowError(Exception):
    """The same call may succeed later."""


_STATUS_CODES: dict[type[Exception], grpc.StatusCode] = {
    AbandonedError: grpc.StatusCode.DEADLINE_EXCEEDED,
    InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    WrongNumericsError: grpc.StatusCode.FAILED_PRECONDITION,
    NotNowError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    DeviceLostError: grpc.StatusCode.UNAVAILABLE,
    grpc.RpcError: grpc.StatusCode.CANCELLED,  # from a stream whose caller has gone
}


@dataclass
class CallTotals:
    calls: int = 0
    failed_calls: int = 0
    queue_ms: float = 0.0
    compute_ms: float = 0.0

    def add(self, report: model_pb2.CallReport, calls: int = 1) -> None:
        self.calls += calls
        self.queue_ms += report.queue_ms
        self.compute_ms += report.compute_ms


class Measure(NamedTuple):
    """A metric that only some services have."""

    name: str
    meaning: str
    value: float
    is_counter: bool = False


Loader = Callable[[str, Mapping[str, Any], Callable[[str, int, int], None]], "Service"]
"""Makes a service from a model's name, the fields of ModelOptions, and what is told of progress."""


class Service(model_pb2_grpc.ModelServiceServicer):
    role: ClassVar[model_pb2.Role.ValueType]

    def __init__(self, lanes: LaneTable, max_rows: int, **identity: Any) -> None:
        """`identity` holds the fields of Info that say what is served."""
        self.lanes = lanes
        self.max_rows = max_rows
        self.identity = identity
        self.instance_id = secrets.token_hex(8)
        self.lock = ModelLock()
        self.totals = CallTotals()
        self.stalled = False  # set by the server
        self.stopping = threading.Event()  # set by the server
        self.device_lost = False

    @abstractmethod
    def add_own_calls(self, server: grpc.Server) -> str:
        """Registers the role's own gRPC service, and returns its full name."""

    @property
    def busy_seconds(self) -> float:
        """The time that the model has spent on passes."""
        return self.totals.compute_ms / 1000

    def own_measures(self) -> Iterator[Measure]:
        return iter(())

    def warm_up(self) -> None:
        """Does slow first-time work now, so that it does not hold up the streams later."""

    def close(self) -> None:
        """Ends any processes that the service has started, once it takes no more calls."""

    def wait_for_device(self) -> None:
        """Waits until no pass is queued or running."""

    @contextmanager
    def call(
        self, context: grpc.ServicerContext, lanes: Sequence[model_pb2.LaneEntry] = ()
    ) -> Iterator[model_pb2.CallReport]:
        """Runs the block in the model's turn, then fills in the report.

        A call with lanes first waits for the device to be idle.
        """
        arrived = time.monotonic()
        report = model_pb2.CallReport()
        try:
            self.lock.take(context.is_active, self.wait_for_device if lanes else None)
            try:
                started = time.monotonic()
                yield report
                self.describe(report)
            finally:
                self.lock.give_back()
        except Exception as error:
            self._abort(context, lanes, error)
        report.queue_ms = (started - arrived) * 1000
        report.compute_ms = (time.monotonic() - started) * 1000
        self.totals.add(report)

    def describe(self, report: model_pb2.CallReport) -> None:
        report.instance_id = self.instance_id
        report.free_pages = self.lanes.pages.spare
        report.draining = self.lanes.is_closed

    @contextmanager
    def reporting_errors(self, context: grpc.ServicerContext, lanes: Sequence[model_pb2.LaneEntry]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._abort(context, lanes, error)

    def _abort(self, context: grpc.ServicerContext, lanes: Sequence[model_pb2.LaneEntry], error: Exception) -> NoReturn:
        """Turns the error that is being handled into a status code. No other code does that."""
        self.totals.failed_calls += 1
        self.device_lost |= isinstance(error, DeviceLostError)
        if type(error) not in _STATUS_CODES or self.device_lost:
            structlog.get_logger().exception("call failed", request_ids=sorted({lane.request_id for lane in lanes}))
        context.abort(_STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error) or type(error).__name__)

    def until_stopping(self, requests: Iterator[Request]) -> Iterator[Request]:
        """Ends a stream of requests when the server stops. gRPC by itself refuses only new calls."""
        return takewhile(lambda _: not self.stopping.is_set(), requests)

    def Info(self, request: model_pb2.InfoRequest, context: grpc.ServicerContext) -> model_pb2.InfoResponse:
        return model_pb2.InfoResponse(
            role=self.role,
            instance_id=self.instance_id,
            vocabulary_size=self.lanes.vocabulary_size,
            max_context=self.lanes.max_context,
            max_rows=self.max_rows,
            page_tokens=PAGE_TOKENS,
            total_pages=self.lanes.pages.total,
            free_pages=self.lanes.pages.spare,
            window_pages=self.lanes.pages.window_pages,
            lane_window_pages=self.lanes.pages.lane_window_pages,
            shares_prefixes=self.lanes.prefixes is not None,
            draining=self.lanes.is_closed,
            stalled=self.stalled or self.device_lost,
            takes_streams=True,
            **self.identity,
        )

    def GetTokenizer(
        self, request: model_pb2.GetTokenizerRequest, context: grpc.ServicerContext
    ) -> Iterator[model_pb2.GetTokenizerResponse]:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "only a target sends its tokenizer")

    def PutGrammar(
        self, request: model_pb2.PutGrammarRequest, context: grpc.ServicerContext
    ) -> model_pb2.PutGrammarResponse:
        context.abort(grpc.StatusCode.UNIMPLEMENTED, "this service knows nothing of grammars")

    def Release(self, request: model_pb2.ReleaseRequest, context: grpc.ServicerContext) -> model_pb2.ReleaseResponse:
        with self.call(context) as report:
            self.lanes.release(request.lane_keys)
        return model_pb2.ReleaseResponse(free_pages=report.free_pages)
