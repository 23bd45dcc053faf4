"""Puts a service on a port, with health and reflection, and looks after it."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import structlog
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha import reflection

from draftlane_host.health import Health, bind
from draftlane_host.model_lock import AbandonedError
from draftlane_host.service import Service
from draftlane_proto.options import KEEPALIVE_MS, server_options
from draftlane_proto.tls import Tls
from draftlane_proto.v1 import model_pb2, model_pb2_grpc

_CALL_THREADS = 128  # a waiting call or an open stream holds one, and health checks must still find one free


class Server:
    """A gRPC server, which starts serving at once.

    It is unhealthy while one call has held the model for over `stall_seconds`.
    """

    def __init__(
        self,
        service: Service,
        listen: str,
        *,
        health: Health | None = None,
        tls: Tls | None = None,
        lane_idle_seconds: float = 120,
        stall_seconds: float = 120,
        keepalive_ms: int = KEEPALIVE_MS,
    ) -> None:
        self.service = service
        self._lane_idle_seconds = lane_idle_seconds
        self._stall_seconds = stall_seconds
        self._server = grpc.server(ThreadPoolExecutor(_CALL_THREADS), options=server_options(keepalive_ms))
        self._health = health or Health()
        model_pb2_grpc.add_ModelServiceServicer_to_server(service, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health.servicer, self._server)
        self._names = [
            model_pb2.DESCRIPTOR.services_by_name["ModelService"].full_name,
            service.add_own_calls(self._server),
        ]
        reflection.enable_server_reflection([*self._names, HEALTH_SERVICE, reflection.SERVICE_NAME], self._server)
        self.address = bind(self._server, listen, tls)
        self._server.start()
        self._report_health()
        threading.Thread(target=self._look_after, daemon=True).start()

    def drain(self, seconds: float) -> None:
        """Takes no new lane, and waits this long at most for its own to finish or move."""
        self.service.lanes.draining = True
        self._report_health()
        deadline = time.monotonic() + seconds
        while len(self.service.lanes) and not self.service.stalled and time.monotonic() < deadline:
            time.sleep(0.05)

    def stop(self, grace_seconds: float) -> None:
        """Takes no more calls, and lets those in progress finish."""
        self.service.stopping.set()
        self._server.stop(grace_seconds).wait(grace_seconds + 1)
        self.service.close()

    def fail(self) -> None:
        """Marks the service as failed for good."""
        self.service.device_lost = True
        self.service.stalled = True
        self._report_health()

    def _report_health(self) -> None:
        live = not self.service.stalled
        self._health.set(live=live, ready=live and not self.service.lanes.draining, services=self._names)

    def _look_after(self) -> None:
        log = structlog.get_logger()
        service = self.service
        lock = self.service.lock
        while not service.stopping.wait(min(1.0, self._lane_idle_seconds / 4, self._stall_seconds / 4)):
            if service.stalled != (service.device_lost or lock.busy_seconds > self._stall_seconds):
                service.stalled = not service.stalled
                self._report_health()
                log.warning("worker stalled" if service.stalled else "worker resumed")
            with contextlib.suppress(AbandonedError), lock.turn(lambda: lock.busy_seconds < self._stall_seconds):
                if expired := service.lanes.expire(self._lane_idle_seconds):
                    log.info("idle lanes expired", lanes=expired)
