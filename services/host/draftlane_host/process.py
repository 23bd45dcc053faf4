"""The life of a service process: signals, loading and exit. Imports torch only once signals are handled."""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pkgutil import resolve_name
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

import structlog

from draftlane_host.launch import Launch
from draftlane_host.logs import configure_logs
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.telemetry import Telemetry
from draftlane_runtime.errors import DeviceLostError

if TYPE_CHECKING:
    from draftlane_host.health import Health
    from draftlane_host.ranks import Pulse
    from draftlane_host.server import Server
    from draftlane_host.service import Loader

_GRACE_SECONDS = 20
_PROGRESS_SECONDS = 1.0


def run(launch: Launch) -> NoReturn:
    """Serves until SIGTERM (drain, then exit 0) or SIGINT (exit 130). A failure to start is a log line and exit 1."""
    if launch.role == "target" and "TORCHELASTIC_RUN_ID" in os.environ:
        _serve_under_torchrun(launch)
    if launch.num_ranks == 1:
        _serve_alone(launch)
    _supervise(launch)


def _supervise(launch: Launch) -> NoReturn:
    """Starts the ranks on this machine, and passes signals on to the first."""
    configure_logs(launch.role, launch.log_level)
    first: int | None = None

    def pass_on(number: int, frame: FrameType | None) -> None:
        if first is None:  # any rank that has started is told that its parent has gone
            os._exit(0 if number == signal.SIGTERM else 130)
        with suppress(ProcessLookupError):
            os.kill(first, number)

    _handle_signals(pass_on, launch)
    with _failing(), _importing():
        from draftlane_host import ranks
    with ranks.started(_serve_local_rank, (replace(launch, exit_with_stdin=False),), launch.num_ranks) as processes:
        first = processes.pids()[0]
        structlog.get_logger().info("ranks started", pids=processes.pids())
        code = ranks.exit_code(processes)
    os._exit(code)


class _Stopper:
    """Handles SIGTERM and SIGINT, by stopping whatever the process has started so far."""

    def __init__(self, launch: Launch, *, stopped_code: int = 0, is_follower: bool = False) -> None:
        self.server: Server | None = None
        self.pulse: Pulse | None = None
        self.telemetry = Telemetry.from_environment(launch.role)
        self._drain_seconds = launch.drain_seconds
        self._stopped_code = stopped_code
        self._is_follower = is_follower
        _handle_signals(self._stop, launch)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        for ignored in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ignored, signal.SIG_IGN)
        if self.pulse and self._is_follower:  # rank 0 needs this rank while it drains
            self.pulse.wants_to_stop = True
            return
        is_graceful = number == signal.SIGTERM
        try:
            if self.server:
                self.server.drain(self._drain_seconds if is_graceful else 0)
                self.server.stop(_GRACE_SECONDS)
            if self.pulse:
                self.pulse.end()
            self.telemetry.close()
            structlog.get_logger().info("stopped" if is_graceful else "interrupted")
        finally:
            # Not sys.exit, which would wait for a download or a stalled call.
            os._exit(self._stopped_code if is_graceful else 130)


def _serve_alone(launch: Launch) -> NoReturn:
    configure_logs(launch.role, launch.log_level)
    stopper = _Stopper(launch)
    gc.disable()  # imports make many objects and no garbage
    with _failing():
        health, addresses = _start_health(launch.health_listen)
        stopper.server = _start(launch, stopper.telemetry, health, addresses)
    _wait_for_signals()


def _serve_local_rank(rank: int, launch: Launch, store_file: str) -> NoReturn:
    _serve_rank(rank, launch, store_file=store_file, serves_health=rank == 0, stopped_code=0)


def _serve_under_torchrun(launch: Launch) -> NoReturn:
    rank = int(os.environ["RANK"])
    is_first_here = rank == 0 or os.environ["LOCAL_RANK"] == "0"
    # After an exit code of 0, torchrun would wait minutes for the ranks on other machines, which may have gone.
    _serve_rank(rank, launch, store_file=None, serves_health=is_first_here, stopped_code=128 + signal.SIGTERM)


def _serve_rank(
    rank: int, launch: Launch, *, store_file: str | None, serves_health: bool, stopped_code: int
) -> NoReturn:
    """Rank 0 serves the calls, and every other rank follows it."""
    configure_logs(launch.role, launch.log_level, rank=rank)
    stopper = _Stopper(launch, stopped_code=stopped_code, is_follower=rank > 0)
    gc.disable()  # imports make many objects and no garbage
    with _failing():
        health, addresses = _start_health(launch.health_listen if serves_health else None)
        launch, pulse = _join(launch, rank, store_file, stopped_code)
        stopper.pulse = pulse
        pulse.on_loss = lambda: stopper.server.fail() if stopper.server else health.set(live=False, ready=False)
    if rank:  # on another thread, so that this one can take signals
        threading.Thread(target=_follow, args=(launch, pulse, health), daemon=True).start()
    else:
        with _failing(pulse):
            stopper.server = _start(launch, stopper.telemetry, health, addresses)
        pulse.is_loading = False
    _wait_for_signals()


def _wait_for_signals() -> NoReturn:
    while True:
        time.sleep(0.25)  # a signal may land on another thread, and its handler runs only when this one wakes


def _handle_signals(handler: Callable[[int, FrameType | None], None], launch: Launch) -> None:
    signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGINT, handler)
    if launch.exit_with_stdin:
        threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()


@contextmanager
def _failing(pulse: "Pulse | None" = None) -> Iterator[None]:
    try:
        yield
    except DraftlaneError as error:
        if pulse and isinstance(error, DeviceLostError):
            pulse.lost(error)
        structlog.get_logger().error("failed", cause=str(error))
        os._exit(1)


@contextmanager
def _importing() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        fix = "install draftlane[services]"
        raise DraftlaneError(f"the services are not installed ({error.name} is missing): {fix}") from error


def _start_health(listen: str | None) -> "tuple[Health, dict[str, str]]":
    """Starts the health service before anything else, so that a process in a long download is seen to be alive."""
    with _importing():
        from draftlane_host.health import Health
    health = Health()
    return health, {"health_address": health.serve_alone(listen)} if listen else {}


def _join(launch: Launch, rank: int, store_file: str | None, stopped_code: int) -> "tuple[Launch, Pulse]":
    with _importing():
        from draftlane_host import ranks
    group = ranks.join(launch.num_ranks, rank, store_file)
    ranks.require_same_versions(group, launch.version)
    options = launch.model_options | {"group": group}
    return replace(launch, model_options=options), ranks.Pulse(group, launch.rank_seconds, stopped_code)


def _follow(launch: Launch, pulse: "Pulse", health: "Health") -> None:
    from draftlane_host import ranks

    def on_ready() -> None:
        pulse.is_loading = False
        health.set(live=True, ready=True)

    gc.freeze()
    gc.enable()
    try:
        with _failing(pulse):
            ranks.follow(launch.model, launch.model_options, on_ready, pulse.lost)
    except Exception as error:
        pulse.lost(error)


def _start(launch: Launch, telemetry: Telemetry, health: "Health", addresses: dict[str, str]) -> "Server":
    with _importing():
        from draftlane_host.metrics import serve_metrics
        from draftlane_host.server import Server

        load: Loader = resolve_name(launch.loader)

    gc.freeze()  # or each full collection would walk through torch's modules, and hold up a pass
    gc.enable()
    log = structlog.get_logger()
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
    server = Server(
        service,
        launch.listen,
        health=health,
        tls=launch.tls,
        lane_idle_seconds=launch.lane_idle_seconds,
        stall_seconds=launch.stall_seconds,
    )
    log.info("ready", address=server.address, **addresses, **service.identity, cache_pages=service.lanes.pages.total)
    return server


def _terminate_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
