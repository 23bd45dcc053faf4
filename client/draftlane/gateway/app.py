"""The gateway's routes."""

import math
import time
from collections.abc import Sequence
from functools import partial

from opentelemetry.trace import Tracer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from draftlane.errors import DraftlaneError, InvalidRequestError, ModelNotFoundError
from draftlane.gateway.access import AccessMiddleware, record_of
from draftlane.gateway.admission import Admission
from draftlane.gateway.auth import Auth, Caller
from draftlane.gateway.chat_requests import ChatBody
from draftlane.gateway.errors import ApiError, without_addresses
from draftlane.gateway.formatters import ChatFormatter, CompletionFormatter, Formatter, Json
from draftlane.gateway.metrics import GatewayCollector
from draftlane.gateway.options import ApiOptions
from draftlane.gateway.requests import CompletionBody, Generation, ReplyOptions, SwapBody
from draftlane.gateway.responses_formatter import ResponsesFormatter
from draftlane.gateway.responses_requests import ResponsesBody
from draftlane.gateway.streaming import CompletionResponse
from draftlane.gateway.tenants import Tenants
from draftlane.gateway.tokenizing import DetokenizeBody, TokenizeBody, Tokenizing
from draftlane.gateway.visit import Visit
from draftlane.request import Request
from draftlane.turns import Owner
from draftlane.version import VERSION


def _identify(request: HttpRequest, caller: Caller) -> Caller:
    record_of(request.scope).key_name = caller.key_name or None
    return caller


class _Completions:
    """One endpoint that generates text. It is an ASGI app, since it writes its own response."""

    def __init__(
        self,
        admission: Admission,
        auth: Auth,
        tenants: Tenants,
        api: ApiOptions,
        kind: type[Generation],
        formatter: type[Formatter],
    ) -> None:
        self._admission = admission
        self._auth = auth
        self._tenants = tenants
        self._api = api
        self._kind = kind
        self._formatter = formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admission = self._admission
        request = HttpRequest(scope, receive)
        record = record_of(scope)
        caller = _identify(request, self._auth.require_user(request))
        visit = Visit(request, caller.key_name)
        requests, options, tenant = await admission.read(visit, partial(self._parse, caller, record.request_id))
        visit.owner = Owner(caller.key_name, tenant)
        record.model = admission.engine.resolve(requests[0].model)
        with admission.admit(visit, requests, options) as job:
            del requests  # so that they are freed as soon as the job has no use for them
            await CompletionResponse(visit, job, self._formatter(options, job), send, admission.writing_turns).run()

    def _parse(self, caller: Caller, request_id: str, content: bytes) -> tuple[Sequence[Request], ReplyOptions, str]:
        body = self._kind.parse(content)
        tenant, salt = self._tenants.identify(caller.key_digest, body.identifiers, body.cache_salt, request_id)
        return body.requests(salt, request_id, self._api), body.reply_options, tenant


class _Routes:
    def __init__(self, admission: Admission, auth: Auth) -> None:
        self._admission = admission
        self._auth = auth
        self._engine = admission.engine
        self._collector = GatewayCollector(admission)
        self._started = int(time.time())

    async def models(self, request: HttpRequest) -> Response:
        _identify(request, self._auth.require_user(request))
        return JSONResponse({"object": "list", "data": list(map(self._card, self._engine.models))})

    async def model(self, request: HttpRequest) -> Response:
        _identify(request, self._auth.require_user(request))
        if not (name := self._engine.resolve(request.path_params["name"])):
            raise ModelNotFoundError("this gateway serves no model yet")
        return JSONResponse(self._card(name))

    def _card(self, name: str) -> Json:
        length = self._engine.load(name).max_model_len
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftlane",
            "max_model_len": length,
        }

    async def health(self, request: HttpRequest) -> Response:
        if self._engine.load().is_ready:
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "unready", "reason": without_addresses(self._engine.why_unready())}, 503)

    async def live(self, request: HttpRequest) -> Response:
        return JSONResponse({"status": "live"})

    async def metrics(self, request: HttpRequest) -> Response:
        return Response(generate_latest(self._collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, request: HttpRequest) -> Response:
        _identify(request, self._auth.require_user(request))
        return self._status()

    def _status(self) -> Response:
        load = {"running": self._admission.running(), "waiting": self._admission.waiting()}
        return JSONResponse({"version": VERSION, **load, **self._engine.status()})

    async def swap(self, request: HttpRequest) -> Response:
        caller = _identify(request, self._auth.require_admin(request))
        body = await self._admission.read(Visit(request, caller.key_name), SwapBody.parse)
        try:
            if body.share < 1:
                await self._engine.try_drafters(body.drafters, body.share, body.seconds or math.inf, body.model)
            else:
                await self._engine.swap_drafters(body.drafters, body.model)
        except InvalidRequestError:
            raise
        except DraftlaneError as error:
            raise ApiError(409, f"the swap is refused, and nothing changed: {error}", code="drafter_refused") from None
        return self._status()


def create_app(admission: Admission, auth: Auth, tenants: Tenants, api: ApiOptions, tracer: Tracer) -> ASGIApp:
    routes = _Routes(admission, auth)
    completions = partial(_Completions, admission, auth, tenants, api)
    tokenizing = partial(Tokenizing, admission, lambda request: _identify(request, auth.require_user(request)), api)
    table = [
        Route("/v1/chat/completions", completions(ChatBody, ChatFormatter), methods=["POST"]),
        Route("/v1/completions", completions(CompletionBody, CompletionFormatter), methods=["POST"]),
        Route("/v1/responses", completions(ResponsesBody, ResponsesFormatter), methods=["POST"]),
        Route("/tokenize", tokenizing(TokenizeBody), methods=["POST"]),
        Route("/detokenize", tokenizing(DetokenizeBody), methods=["POST"]),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/health", routes.health),
        Route("/live", routes.live),
        Route("/metrics", routes.metrics),
        Route("/admin/status", routes.status),
        Route("/admin/drafters", routes.swap, methods=["PUT"]),
    ]
    app = AccessMiddleware(Router(table), auth, admission.metrics, tracer)
    return _open_to_pages(app, api.allowed_origins) if api.allowed_origins else app


def _open_to_pages(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Lets web pages from these origins call the API, but not the operators' routes."""
    exposed = "x-request-id", "retry-after"
    shared = CORSMiddleware(app, origins, allow_methods=("GET", "POST"), allow_headers=["*"], expose_headers=exposed)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["path"].startswith(("/admin", "/metrics")) else shared)(scope, receive, send)

    return choose
