"""OpenTelemetry spans, for the gateway and both services. Off unless the standard variables name a collector."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from draftlane_proto.errors import DraftlaneError

_EXPORTERS = {"http/protobuf": "http", "grpc": "grpc"}
_FLUSH_SECONDS = 3


@dataclass(frozen=True)
class Telemetry:
    """A process's tracer.

    It never sets the global provider, under which other libraries would export spans that we have not vetted.
    """

    tracer: trace.Tracer = field(default_factory=trace.NoOpTracer)
    flush: Callable[[], object] = lambda: None

    @classmethod
    def from_environment(cls, role: str) -> "Telemetry":
        if not _setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
            return cls()
        if (protocol := _setting("PROTOCOL") or "http/protobuf") not in _EXPORTERS:
            raise DraftlaneError(f"the OTLP protocol must be {' or '.join(_EXPORTERS)}, not {protocol!r}")
        # These are slow to import.
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter")
        resource = Resource.create({"service.name": f"draftlane-{role}"}).merge(OTELResourceDetector().detect())
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter()))
        return cls(provider.get_tracer("draftlane"), provider.force_flush)

    def close(self) -> None:
        """Flushes the spans, but only briefly, since a collector that is down must not hold up an exit."""
        flushing = threading.Thread(target=self.flush, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def current_traceparent() -> str:
    """The W3C header for the span that is current, or an empty string."""
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent", "")


def context_of(traceparent: str, tracestate: str = "") -> Context:
    return TraceContextTextMapPropagator().extract({"traceparent": traceparent, "tracestate": tracestate})


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
