"""A span and a log line for each lane's time in a service, under the id of the request that it serves."""

import time

import structlog
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, Tracer

from draftlane_proto.telemetry import context_of

_MAX_ID_LENGTH = 128


class LaneLog:
    """One lane's span and log line, which hold counts and no token.

    A lane with no request id, such as one for timing, gets no line.
    """

    def __init__(self, tracer: Tracer, request_id: str, traceparent: str) -> None:
        self.request_id = request_id[:_MAX_ID_LENGTH]
        self.calls = 0
        self._opened_at = time.monotonic()
        self._span: Span = INVALID_SPAN
        if traceparent:
            self._span = tracer.start_span("lane", context_of(traceparent), SpanKind.SERVER)

    def close(self, *, expired: bool, tokens: int, cached_tokens: int) -> None:
        counts = {"calls": self.calls, "tokens": tokens, "cached_tokens": cached_tokens}
        self._span.set_attributes({f"draftlane.{name}": count for name, count in counts.items()})
        self._span.set_attribute("draftlane.request_id", self.request_id)
        self._span.end()
        if self.request_id:
            event = "lane expired" if expired else "lane released"
            seconds = time.monotonic() - self._opened_at
            structlog.get_logger().info(event, request_id=self.request_id, seconds=round(seconds, 3), **counts)
