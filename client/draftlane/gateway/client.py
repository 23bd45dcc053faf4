"""A running gateway, as the commands that take `--gateway` reach it."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from draftlane.errors import DraftlaneError, InvalidRequestError, OverloadedError, ServiceUnavailableError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)  # a prompt may wait behind many others
_ERRORS = {400: InvalidRequestError, 413: InvalidRequestError, 429: OverloadedError}


class GatewayClient:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url = url
        self._session = session

    @classmethod
    @asynccontextmanager
    async def connect(cls, url: str, key: str | None) -> AsyncIterator["GatewayClient"]:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=_TIMEOUT) as session:
            yield cls(url, session)

    async def status(self) -> dict[str, Any]:
        return await self._status_after("GET", "/admin/status", None)

    async def swap(
        self, drafters: list[str], share: float = 1, seconds: float | None = None, model: str | None = None
    ) -> dict[str, Any]:
        canary = {"share": share, "seconds": seconds} if share < 1 else {}
        return await self._status_after("PUT", "/admin/drafters", {"drafters": drafters, "model": model, **canary})

    async def command_scope(self, scope: str, action: str, version: str | None) -> dict[str, Any]:
        return await self._status_after("POST", "/admin/scopes", {"scope": scope, "action": action, "version": version})

    async def events(self, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with self._call("POST", path, body | {"stream": True}) as response:
            finished = False
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise DraftlaneError(f"the gateway failed a stream: {event['error']['message']}")
                    yield event
                finished = finished or line.startswith(b"data: [DONE]")
            if not finished:
                raise ServiceUnavailableError(f"a stream from the gateway at {self.url} was cut short")

    async def _status_after(self, method: str, path: str, body: object) -> dict[str, Any]:
        async with self._call(method, path, body) as response:
            status = await _json_of(response)
        if not {"targets", "drafters"} <= status.keys():
            raise DraftlaneError(f"the server at {self.url} is not a Draftlane gateway")
        return status

    @asynccontextmanager
    async def _call(self, method: str, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self.url + path, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    error = (await _json_of(response)).get("error")
                    cause = error.get("message") if isinstance(error, dict) else response.reason
                    kind = _ERRORS.get(response.status, DraftlaneError)
                    raise kind(f"the gateway at {self.url} answered {response.status}: {cause}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            # Not its repr, which holds the request's headers.
            raise ServiceUnavailableError(f"the gateway at {self.url} is unreachable: {error}") from None


async def _json_of(response: aiohttp.ClientResponse) -> dict[str, Any]:
    try:
        return dict(await response.json(content_type=None))
    except (ValueError, TypeError):
        return {}
