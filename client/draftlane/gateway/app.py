"""The gateway's routes."""

import time
from collections.abc import Sequence
from functools import partial

from opentelemetry.trace import Tracer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from draftlane.errors import DraftlaneError, InvalidRequestError, ModelNotFoundError
from draftlane.gateway.access import AccessMiddleware, record_of
from draftlane.gateway.answer import Answer
from draftlane.gateway.bodies import ChatBody, CompletionBody, Generation, ReplyOptions, SwapBody
from draftlane.gateway.errors import ApiError
from draftlane.gateway.guards import Caller, Guards
from draftlane.gateway.intake import Intake
from draftlane.gateway.metrics import GatewayCollector
from draftlane.gateway.shapes import ChatShape, CompletionShape, Json, Shape
from draftlane.gateway.tenants import Tenants
from draftlane.request import Request
from draftlane.status import describe
from draftlane.version import VERSION


def _identify(request: HttpRequest, caller: Caller) -> Caller:
    record_of(request.scope).key_name = caller.key_name or None
    return caller


class _Completions:
    """An ASGI app, since it writes its own response."""

    def __init__(
        self, intake: Intake, guards: Guards, tenants: Tenants, kind: type[Generation], shape: type[Shape]
    ) -> None:
        self._intake, self._guards, self._tenants, self._kind, self._shape = intake, guards, tenants, kind, shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        intake, request, record = self._intake, HttpRequest(scope, receive), record_of(scope)
        caller = _identify(request, self._guards.require_user(request))
        requests, options = await intake.read(request, partial(self._parse, caller, record.request_id))
        record.model = intake.fleet.resolve(requests[0].model)
        with intake.admit(requests, record, stream=options.stream) as (job, account):
            del requests  # the job's to let go of
            answer = Answer(job, self._shape(options), record, send, intake.writing_turns)
            account.evict = answer.interrupt
            await answer.run(receive)

    def _parse(self, caller: Caller, request_id: str, content: bytes) -> tuple[Sequence[Request], ReplyOptions]:
        body = self._kind.parse(content)
        salt = self._tenants.salt_for(caller.key_digest, body.identifiers, body.cache_salt, request_id)
        return body.requests(salt, request_id), body.reply_options


class _Routes:
    def __init__(self, intake: Intake, guards: Guards) -> None:
        self._intake, self._guards, self._fleet = intake, guards, intake.fleet
        self._collector, self._started = GatewayCollector(intake), int(time.time())

    async def models(self, request: HttpRequest) -> Response:
        _identify(request, self._guards.require_user(request))
        return JSONResponse({"object": "list", "data": list(map(self._card, self._fleet.models))})

    async def model(self, request: HttpRequest) -> Response:
        _identify(request, self._guards.require_user(request))
        if not (name := self._fleet.resolve(request.path_params["name"])):
            raise ModelNotFoundError("this gateway serves no model yet")
        return JSONResponse(self._card(name))

    def _card(self, name: str) -> Json:
        length = min((loop.target.info.max_model_len for loop in self._fleet.open_loops_of(name)), default=None)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftlane",
            "max_model_len": length,
        }

    async def health(self, request: HttpRequest) -> Response:
        if self._fleet.open_loops:
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "unready", "reason": self._fleet.why_unready()}, 503)

    async def live(self, request: HttpRequest) -> Response:
        return JSONResponse({"status": "live"})

    async def metrics(self, request: HttpRequest) -> Response:
        return Response(generate_latest(self._collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, request: HttpRequest) -> Response:
        _identify(request, self._guards.require_user(request))
        return self._status()

    def _status(self) -> Response:
        load = {"running": self._intake.running(), "waiting": self._intake.waiting()}
        return JSONResponse({"version": VERSION, **load, **describe(self._fleet)})

    async def swap(self, request: HttpRequest) -> Response:
        _identify(request, self._guards.require_admin(request))
        body = await self._intake.read(request, SwapBody.parse)
        try:
            await self._fleet.drafters.swap(body.drafters)
        except InvalidRequestError:
            raise
        except DraftlaneError as error:
            raise ApiError(409, f"the swap is refused, and nothing changed: {error}", code="drafter_refused") from None
        return self._status()


def create_app(intake: Intake, guards: Guards, tenants: Tenants, tracer: Tracer) -> ASGIApp:
    routes, completions = _Routes(intake, guards), partial(_Completions, intake, guards, tenants)
    table = [
        Route("/v1/chat/completions", completions(ChatBody, ChatShape), methods=["POST"]),
        Route("/v1/completions", completions(CompletionBody, CompletionShape), methods=["POST"]),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/health", routes.health),
        Route("/live", routes.live),
        Route("/metrics", routes.metrics),
        Route("/admin/status", routes.status),
        Route("/admin/drafters", routes.swap, methods=["PUT"]),
    ]
    return AccessMiddleware(Router(table), intake.metrics, tracer)
