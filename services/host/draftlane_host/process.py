"""The life of a service process: logs, signals, loading and exit. Imports torch only once signals are handled."""

import gc
import logging
import os
import signal
import sys
import threading
import time
import warnings
from dataclasses import dataclass
from pkgutil import resolve_name
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import structlog

from draftlane_proto.errors import DraftlaneError
from draftlane_proto.telemetry import Telemetry
from draftlane_proto.tls import Tls

if TYPE_CHECKING:
    from draftlane_host.server import Server
    from draftlane_host.service import Loader

_GRACE_SECONDS = 20
_PROGRESS_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Launch:
    role: str
    loader: str  # "module:name" of a Loader
    model: str
    model_options: dict[str, Any]  # the fields of ModelOptions
    listen: str
    health_listen: str | None
    metrics_listen: str | None
    tls: Tls | None
    drain_seconds: float
    lane_idle_seconds: float
    stall_seconds: float
    log_level: str
    served_model_name: str = ""
    exit_with_stdin: bool  # how a child outlives no parent, however that one ends


def run(launch: Launch) -> NoReturn:
    """Serves until SIGTERM (drain, then exit 0) or SIGINT (exit 130). A failure to start is a log line and exit 1."""
    _configure_logs(launch.role, launch.log_level)
    log, telemetry = structlog.get_logger(), Telemetry.from_environment(launch.role)
    server: Server | None = None

    def stop(number: int, frame: FrameType | None) -> NoReturn:
        for ignored in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ignored, signal.SIG_IGN)
        try:
            if server:
                server.drain(launch.drain_seconds if number == signal.SIGTERM else 0)
                server.stop(_GRACE_SECONDS)
            telemetry.close()
            log.info("stopped" if number == signal.SIGTERM else "interrupted")
        finally:
            # Not sys.exit, which would wait for a download or a stalled call.
            os._exit(0 if number == signal.SIGTERM else 130)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    if launch.exit_with_stdin:
        threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    try:
        server = _start(launch, log, telemetry)
    except DraftlaneError as error:
        log.error("failed", cause=str(error))
        os._exit(1)
    while True:
        time.sleep(0.25)  # a signal may land on another thread, and its handler runs only when this one wakes


def _start(launch: Launch, log: Any, telemetry: Telemetry) -> "Server":
    addresses = {}
    gc.disable()  # imports make many objects and no garbage
    try:
        from draftlane_host.health import Health

        health = Health()
        if launch.health_listen:  # first, so that a long download is seen to be alive
            addresses["health_address"] = health.serve_alone(launch.health_listen)

        from draftlane_host.metrics import serve_metrics
        from draftlane_host.server import Server

        load: Loader = resolve_name(launch.loader)
    except ImportError as error:
        fix = "install draftlane[services]"
        raise DraftlaneError(f"the services are not installed ({error.name} is missing): {fix}") from error

    gc.freeze()  # or each full collection would walk through torch's modules, and hold up a pass
    gc.enable()
    reported_at = time.monotonic()

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= _PROGRESS_SECONDS:
            reported_at = time.monotonic()
            log.info(stage, model=launch.model, done_bytes=done, total_bytes=total)

    service = load(launch.model, launch.model_options, progress)
    service.warm_up()
    service.lanes.tracer = telemetry.tracer
    if launch.served_model_name:
        service.identity["served_model_name"] = launch.served_model_name
    if service.identity.get("inexact"):
        log.warning("not row-invariant: drafting and batching may change tokens")
    if launch.metrics_listen:
        addresses["metrics_address"] = serve_metrics(service, launch.role, launch.metrics_listen)
    limits: dict[str, Any] = {"lane_idle_seconds": launch.lane_idle_seconds, "stall_seconds": launch.stall_seconds}
    server = Server(service, launch.listen, health=health, tls=launch.tls, **limits)
    log.info("ready", address=server.address, **addresses, **service.identity, cache_pages=service.lanes.pages.total)
    return server


def _terminate_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _configure_logs(role: str, level: str) -> None:
    def with_role(logger: Any, method: str, event: Any) -> Any:
        return {"role": role, **event}

    renderers: list[Any] = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    if sys.stderr.isatty():
        # A rich traceback would show local variables, and so prompts.
        renderers = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    structlog.configure(
        processors=[
            with_role,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            *renderers,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # The libraries' advice would break the one-object-a-line format, and none of it concerns an operator.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
