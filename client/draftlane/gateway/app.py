"""The gateway's routes."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

from opentelemetry.trace import Tracer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from draftlane.errors import DraftlaneError, InvalidRequestError, ModelNotFoundError
from draftlane.gateway.access import AccessMiddleware
from draftlane.gateway.admission import Admission
from draftlane.gateway.auth import Auth
from draftlane.gateway.chat_requests import ChatBody
from draftlane.gateway.choices_formatters import ChatFormatter, CompletionFormatter
from draftlane.gateway.deciding import Deciding
from draftlane.gateway.dialects import ANTHROPIC, dialect_of
from draftlane.gateway.errors import ApiError, without_addresses
from draftlane.gateway.formatters import Json
from draftlane.gateway.generating import Generating
from draftlane.gateway.messages_formatter import MessagesFormatter
from draftlane.gateway.messages_requests import CountTokensBody, MessagesBody
from draftlane.gateway.metrics import GatewayCollector
from draftlane.gateway.options import ApiOptions
from draftlane.gateway.reception import Reception
from draftlane.gateway.requests import CompletionBody, ScopeBody, SwapBody
from draftlane.gateway.responses_formatter import ResponsesFormatter
from draftlane.gateway.responses_requests import ResponsesBody
from draftlane.gateway.tenants import Tenants
from draftlane.gateway.token_ids import TokenIdsBody, TokenIdsFormatter
from draftlane.gateway.tokenizing import DetokenizeBody, TokenizeBody, Tokenizing
from draftlane.gateway.updating import Updating
from draftlane.gateway.visit import Visit
from draftlane.version import VERSION


class _Routes:
    def __init__(self, admission: Admission, reception: Reception, api: ApiOptions) -> None:
        self._admission = admission
        self._reception = reception
        self._engine = admission.engine
        self._collector = GatewayCollector(admission, names_scopes=api.names_scopes)
        self._started = int(time.time())

    async def models(self, request: HttpRequest) -> Response:
        visit = self._reception.user(request)
        models = [model for model in self._engine.models if self._reception.may_use(visit, model)]
        names = [name for model in models for name in self._engine.names_of(model)]
        names += filter(partial(self._is_listed, visit), self._engine.adapter_names)
        cards = [self._card(request, name) for name in names]
        if dialect_of(request.scope) is ANTHROPIC:
            ends = {"first_id": next(iter(names), None), "last_id": next(reversed(names), None)}
            return JSONResponse({"data": cards, "has_more": False, **ends})
        return JSONResponse({"object": "list", "data": cards})

    async def model(self, request: HttpRequest) -> Response:
        name = request.path_params["name"]
        model = self._reception.choose_model(self._reception.user(request), name)
        if not (model and self._engine.models):
            raise ModelNotFoundError("this gateway serves no model yet")
        return JSONResponse(self._card(request, name or model))

    def _is_listed(self, visit: Visit, adapter: str) -> bool:
        try:
            return self._reception.may_use(visit, adapter) and bool(self._engine.resolve(adapter))
        except InvalidRequestError:  # no model that is served is its parent
            return False

    def _card(self, request: HttpRequest, name: str) -> Json:
        model = self._engine.resolve(name)
        length = self._engine.load(model).max_model_len
        if dialect_of(request.scope) is ANTHROPIC:
            created = datetime.fromtimestamp(self._started, UTC).isoformat()
            return {
                "id": name,
                "type": "model",
                "display_name": name,
                "created_at": created,
                "lifecycle": "active",
                "max_input_tokens": length,
            }
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftlane",
            "parent": model if self._engine.is_adapter(name) else None,
            "max_model_len": length,
        }

    async def health(self, request: HttpRequest) -> Response:
        if self._engine.load().is_ready:
            return JSONResponse({"status": "ready"})
        return JSONResponse({"status": "unready", "reason": without_addresses(self._engine.why_unready())}, 503)

    async def live(self, request: HttpRequest) -> Response:
        return JSONResponse({"status": "live"})

    async def version(self, request: HttpRequest) -> Response:
        return JSONResponse({"version": VERSION})

    async def metrics(self, request: HttpRequest) -> Response:
        return Response(generate_latest(self._collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def status(self, request: HttpRequest) -> Response:
        return self._status(self._reception.user(request))

    def _status(self, visit: Visit) -> Response:
        load = {"running": self._admission.running(), "waiting": self._admission.waiting()}
        learning = self._engine.learning_status(partial(self._reception.may_see, visit))
        return JSONResponse({"version": VERSION, **load, **self._engine.status(), "learning": learning})

    async def command_scope(self, request: HttpRequest) -> Response:
        visit = self._reception.admin(request)
        body = await self._admission.read(visit, ScopeBody.parse)
        if body.version and body.action != "pin":
            raise ApiError(400, "only pin takes a version", param="version")
        if visit.caller.key_digest and not self._reception.may_see(visit, body.scope):  # there is no admin key
            raise ApiError(403, "an API key may command only its own scope", param="scope")
        await self._engine.command_scope(body.scope, body.action, body.version)
        return self._status(visit)

    async def swap(self, request: HttpRequest) -> Response:
        visit = self._reception.admin(request)
        body = await self._admission.read(visit, SwapBody.parse)
        try:
            if body.share < 1:
                await self._engine.try_drafters(body.drafters, body.share, body.seconds or math.inf, body.model)
            else:
                await self._engine.swap_drafters(body.drafters, body.model)
        except InvalidRequestError:
            raise
        except DraftlaneError as error:
            raise ApiError(409, f"the swap is refused, and nothing changed: {error}", code="drafter_refused") from None
        return self._status(visit)


def create_app(admission: Admission, auth: Auth, tenants: Tenants, api: ApiOptions, tracer: Tracer) -> ASGIApp:
    reception = Reception(admission.engine, auth, tenants)
    routes = _Routes(admission, reception, api)
    generating = partial(Generating, admission, reception, api)
    tokenizing = partial(Tokenizing, admission, reception, api)
    table = [
        Route("/v1/chat/completions", generating(ChatBody, ChatFormatter), methods=["POST"]),
        Route("/v1/completions", generating(CompletionBody, CompletionFormatter), methods=["POST"]),
        Route("/v1/responses", generating(ResponsesBody, ResponsesFormatter), methods=["POST"]),
        Route("/v1/messages", generating(MessagesBody, MessagesFormatter), methods=["POST"]),
        Route("/inference/v1/generate", generating(TokenIdsBody, TokenIdsFormatter), methods=["POST"]),
        Route("/v1/messages/count_tokens", tokenizing(CountTokensBody), methods=["POST"]),
        Route("/v1/decisions", Deciding(admission, reception), methods=["POST"]),
        Route("/tokenize", tokenizing(TokenizeBody), methods=["POST"]),
        Route("/detokenize", tokenizing(DetokenizeBody), methods=["POST"]),
        Route("/v1/models", routes.models),
        Route("/v1/models/{name:path}", routes.model),
        Route("/health", routes.health),
        Route("/live", routes.live),
        Route("/version", routes.version),
        Route("/metrics", routes.metrics),
        Route("/admin/status", routes.status),
        Route("/admin/drafters", routes.swap, methods=["PUT"]),
        Route("/admin/scopes", routes.command_scope, methods=["POST"]),
        *Updating(admission, reception, api).routes,
    ]
    app = AccessMiddleware(Router(table), auth, admission.quotas, admission.metrics, tracer)
    return _open_to_pages(app, api.allowed_origins) if api.allowed_origins else app


def _open_to_pages(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Lets web pages from these origins call the API, but not the operators' routes."""
    exposed = "x-request-id", "retry-after"
    shared = CORSMiddleware(app, origins, allow_methods=("GET", "POST"), allow_headers=["*"], expose_headers=exposed)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["path"].startswith(("/admin", "/metrics")) else shared)(scope, receive, send)

    return choose
