"""Puts the gateway on a port, and drains it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import uvicorn
from opentelemetry.trace import NoOpTracer, Tracer

from draftlane.errors import DraftlaneError
from draftlane.gateway.admission import Admission
from draftlane.gateway.app import create_app
from draftlane.gateway.auth import Auth
from draftlane.gateway.connections import KEEP_ALIVE_SECONDS, BoundedConnection, Connections
from draftlane.gateway.options import ApiOptions
from draftlane.gateway.tenants import Sharing, Tenants

_LAST_WORD_SECONDS = 2


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # it would raise them again after its drain, and so never exit with 0


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, UnicodeError) as error:
        raise DraftlaneError(f"cannot listen on {host}:{port}: {error}") from None


class HttpServer:
    def __init__(
        self,
        admission: Admission,
        auth: Auth,
        listener: socket.socket,
        *,
        sharing: Sharing = "tenant",
        api: ApiOptions | None = None,
        tracer: Tracer | None = None,
    ) -> None:
        host, port, *_ = listener.getsockname()
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.drain_seconds = 0.0
        self._engine = admission.engine
        self._listener = listener
        limits = admission.limits
        connections = Connections(limits.max_connections, limits.client_timeout_seconds, auth.key_name)
        protocol: Any = partial(BoundedConnection, connections)
        config = uvicorn.Config(
            create_app(admission, auth, Tenants(sharing), api or ApiOptions(), tracer or NoOpTracer()),
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # the auth must see the real peer
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        self._uvicorn = _Uvicorn(config)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["HttpServer"]:
        """Serves during the block.

        When the block ends, it takes no more requests, and gives those that it has `drain_seconds` to finish.
        """
        serving = asyncio.create_task(self._uvicorn.serve([self._listener]))
        try:
            yield self
        finally:
            self._uvicorn.should_exit = True
            try:
                await asyncio.wait([serving], timeout=self.drain_seconds)
            finally:
                await self._engine.close()  # which ends each stream that is left with an error of its own
                await asyncio.wait([serving], timeout=_LAST_WORD_SECONDS)
                for connection in list(self._uvicorn.server_state.connections):
                    connection.transport.abort()  # a client that has stopped reading or sending
                await serving
