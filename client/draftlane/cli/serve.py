"""`draftlane serve`."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from typer import Option

from draftlane.cli.declared_options import DeclaredOptions
from draftlane.cli.deployment import Deployment, DeploymentOptions, deploy
from draftlane.cli.keys import GatewayKeyOptions
from draftlane.cli.learning import LearningOptions
from draftlane.cli.model_options import ServedModelOptions
from draftlane.cli.options import LogLevel, parse_size
from draftlane.cli.policy_options import DraftingOptions
from draftlane.cli.update_options import UpdateOptions
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.errors import ServiceUnavailableError
from draftlane.gateway.key_policy import KeyPolicy
from draftlane.log import log
from draftlane.rpc.transport import Transport
from draftlane.tasks import cancel
from draftlane_proto.sampling import check_range
from draftlane_proto.telemetry import Telemetry

_SWITCH_SECONDS = 0.001


@dataclass(frozen=True)
class GatewayOptions:
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes any free one.")] = 8000
    max_queue: Annotated[int, Option(min=1, help="The most requests that may wait. Further ones get a 429.")] = 512
    max_body_size: Annotated[int, Option(parser=parse_size, metavar="SIZE", help="The largest body.")] = "4MiB"  # type: ignore[assignment]
    request_memory: Annotated[
        int, Option(parser=parse_size, metavar="SIZE", help="The memory for all requests' prompts and replies.")
    ] = "192MiB"  # type: ignore[assignment]
    max_connections: Annotated[
        int, Option(min=1, help="The most connections. Beyond this, the longest idle one is closed.")
    ] = 4096
    client_timeout: Annotated[
        float, Option(help="Seconds for a client to send a request, or to read any of a reply.")
    ] = 60
    share_prefixes: Annotated[
        Literal["tenant", "key", "all"],
        Option(help="Which requests share cached prefixes. A cache_salt always separates them."),
    ] = "tenant"
    allowed_origins: Annotated[
        str, Option(metavar="ORIGIN,...", help="The web pages that may call the API, or * for all.")
    ] = ""
    log_level: LogLevel = "info"
    drain_timeout: Annotated[float, Option(help="Seconds after SIGTERM for requests to finish.")] = 60

    def __post_init__(self) -> None:
        check_range("--request-memory", self.request_memory, 2**20)
        check_range("--client-timeout", self.client_timeout, 0, above=True)
        check_range("--drain-timeout", self.drain_timeout, 0)


def serve(
    options: GatewayOptions,
    model: ServedModelOptions,
    keys: GatewayKeyOptions,
    services: DeploymentOptions,
    updates: UpdateOptions,
    declared: DeclaredOptions,
    drafting: DraftingOptions,
    learning: LearningOptions,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    from draftlane.gateway.logs import configure_logs

    configure_logs(options.log_level)
    _allow_open_files(2 * options.max_connections)
    sys.setswitchinterval(_SWITCH_SECONDS)  # a round takes the GIL back from a worker thread a dozen times
    with closing(Telemetry.from_environment("gateway")) as telemetry, drafting.tracing() as trace:
        engine_options = model.for_engine(drafting, trace)
        declarations = declared.read(engine_options.served_names)
        engine_options = replace(
            engine_options, declared=declarations, adapters=updates.read_adapters(), learner=learning.for_engine()
        )
        asyncio.run(_serve(options, model, keys, services, updates, learning, engine_options, telemetry))


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count if hard < 0 else min(count, hard)), hard))


async def _serve(
    options: GatewayOptions,
    model: ServedModelOptions,
    keys: GatewayKeyOptions,
    services: DeploymentOptions,
    updates: UpdateOptions,
    learning: LearningOptions,
    engine_options: EngineOptions,
    telemetry: Telemetry,
) -> None:
    # The web libraries are slow to import, and only this command needs them.
    from draftlane.gateway.admission import Admission, Limits
    from draftlane.gateway.auth import Auth
    from draftlane.gateway.server import HttpServer, listen

    key_versions = keys.versions()
    first_keys = keys.read()
    learning.check_keys(has_api_keys=bool(first_keys.names))
    auth = Auth(*first_keys, keyless_policy=KeyPolicy(learning_scope=learning.learning_scope))
    server = None
    limits = Limits(
        max_queue=options.max_queue,
        max_body_bytes=options.max_body_size,
        request_memory_bytes=options.request_memory,
        max_connections=options.max_connections,
        client_timeout_seconds=options.client_timeout,
    )
    api = replace(
        model.for_api(),
        allowed_origins=options.allowed_origins.replace(",", " ").split(),
        adapter_folders=updates.adapter_folders,
        weights_folders=updates.weights_folders,
        names_scopes=learning.scope_metrics,
    )
    target_flags = updates.target_flags(starts_target=not services.target)
    listen(options.host, options.port).close()  # a taken port is better found before the models load

    def terminate() -> None:
        if not until_terminated.expired():
            if server:
                server.drain_seconds = options.drain_timeout
                log.info("draining")
            until_terminated.reschedule(0)

    try:
        async with asyncio.timeout(None) as until_terminated:
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminate)
            async with deploy(services, _relay, target_flags) as at:
                engine = Engine(Transport(at.tls), engine_options)
                following_keys = asyncio.create_task(keys.follow(key_versions, lambda new: auth.replace_keys(*new)))
                try:
                    await engine.start(at.targets, at.drafters, strict="target" in at.children)
                    server = HttpServer(
                        Admission(engine, limits),
                        auth,
                        listen(options.host, options.port),
                        sharing=options.share_prefixes,
                        api=api,
                        tracer=telemetry.tracer,
                    )
                    gc.freeze()  # so that a full collection, which holds every stream, skips all that was imported
                    async with server.running():
                        log.info("ready", url=server.url)
                        await _outlive_own_target(at)
                finally:
                    await cancel(following_keys)
                    await engine.close()
    except TimeoutError:
        if not until_terminated.expired():
            raise
        log.info("stopped")


def _relay(record: dict[str, Any]) -> None:
    """Puts a line from the log of a service that this command started in its own."""
    level = logging.getLevelNamesMapping().get(str(record.pop("level", "")).upper(), logging.WARNING)
    log.log(level, record.pop("event", "output"), **record)


async def _outlive_own_target(at: Deployment) -> None:
    """Waits for ever, but raises if a target that this command started exits, since nothing would restart it."""
    if (child := at.children.get("target")) and child.process:
        raise ServiceUnavailableError(f"the target exited with code {await child.process.wait()}")
    await asyncio.Event().wait()
