"""The routes that change what is served: adapters and weights. They are off until an operator names their folders."""

from pydantic import Field
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from draftlane.gateway.admission import Admission
from draftlane.gateway.body import ANY, Body
from draftlane.gateway.errors import ApiError
from draftlane.gateway.options import ApiOptions
from draftlane.gateway.reception import Reception
from draftlane.gateway.visit import Visit
from draftlane_proto.folders import confined

_MOST_CHARACTERS = 4096


class LoadBody(Body):
    lora_name: str = Field(max_length=_MOST_CHARACTERS)
    lora_path: str = Field(min_length=1, max_length=_MOST_CHARACTERS)
    load_inplace: bool = False


class UnloadBody(Body):
    harmless = {"lora_int_id": ANY}
    lora_name: str = Field(max_length=_MOST_CHARACTERS)


class UpdateBody(Body):
    weight_dir: str = Field(min_length=1, max_length=_MOST_CHARACTERS)
    model: str | None = Field(None, max_length=_MOST_CHARACTERS)


class Updating:
    def __init__(self, admission: Admission, reception: Reception, api: ApiOptions) -> None:
        self._admission = admission
        self._reception = reception
        self._api = api
        self._engine = admission.engine
        self._updates = admission.engine.updates

    @property
    def routes(self) -> list[Route]:
        posts = {
            "/v1/load_lora_adapter": self._load_new_adapter,
            "/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/pause": self._pause,
            "/resume": self._resume,
            "/update_weights": self._update_weights,
            "/reset_prefix_cache": self._reset_prefix_cache,
        }
        routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
        return [*routes, Route("/is_paused", self._is_paused)]

    async def _load_new_adapter(self, request: HttpRequest) -> Response:
        """This is vLLM's route, which replaces an adapter only on request."""
        body = await self._admission.read(self._for_adapters(request), LoadBody.parse)
        if self._engine.is_adapter(body.lora_name) and not body.load_inplace:
            cause = f"adapter {body.lora_name} is already loaded: to replace it, set load_inplace"
            raise ApiError(400, cause, param="lora_name")
        return await self._load(body)

    async def _load_adapter(self, request: HttpRequest) -> Response:
        """This is prime-rl's, which always does."""
        return await self._load(await self._admission.read(self._for_adapters(request), LoadBody.parse))

    async def _load(self, body: LoadBody) -> Response:
        fingerprint = await self._updates.load_adapter(body.lora_name, body.lora_path, self._api.adapter_folders)
        return JSONResponse({"status": "ok", "system_fingerprint": fingerprint})

    async def _unload_adapter(self, request: HttpRequest) -> Response:
        body = await self._admission.read(self._for_adapters(request), UnloadBody.parse)
        self._updates.unload_adapter(body.lora_name)
        return JSONResponse({"status": "ok"})

    async def _pause(self, request: HttpRequest) -> Response:
        """Whatever `mode` is asked for, the running streams finish, since none may go on under other weights."""
        self._for_either(request)
        await self._updates.pause()
        if request.query_params.get("clear_cache", "true").lower() not in ("false", "0"):
            await self._updates.reset_prefix_cache()
        return JSONResponse({"status": "paused"})

    async def _resume(self, request: HttpRequest) -> Response:
        self._for_either(request)
        self._updates.resume()
        return JSONResponse({"status": "resumed"})

    async def _is_paused(self, request: HttpRequest) -> Response:
        self._for_either(request)
        return JSONResponse({"is_paused": self._engine.is_paused})

    async def _update_weights(self, request: HttpRequest) -> Response:
        visit = self._admin(request, "--weights-dir", is_on=bool(self._api.weights_folders))
        body = await self._admission.read(visit, UpdateBody.parse)
        folder = confined(body.weight_dir, self._api.weights_folders, "--weights-dir")
        fingerprint = await self._updates.update_weights(str(folder), body.model)
        return JSONResponse({"status": "ok", "system_fingerprint": fingerprint})

    async def _reset_prefix_cache(self, request: HttpRequest) -> Response:
        self._for_either(request)
        await self._updates.reset_prefix_cache()
        return JSONResponse({"status": "ok"})

    def _for_adapters(self, request: HttpRequest) -> Visit:
        return self._admin(request, "--lora-dir", is_on=bool(self._api.adapter_folders))

    def _for_either(self, request: HttpRequest) -> Visit:
        is_on = bool(self._api.weights_folders or self._api.adapter_folders)
        return self._admin(request, "--weights-dir or --lora-dir", is_on=is_on)

    def _admin(self, request: HttpRequest, flag: str, *, is_on: bool) -> Visit:
        visit = self._reception.admin(request)
        if not is_on:
            raise ApiError(403, f"this route is off, since the gateway has no {flag}", code="route_off")
        return visit
