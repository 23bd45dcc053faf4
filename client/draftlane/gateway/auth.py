"""Checks API keys and the admin key."""

import hashlib
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request

from draftlane.gateway.errors import ApiError

_FROM_A_BROWSER = "origin", "sec-fetch-site"
_FROM_A_PROXY = "forwarded", "x-forwarded-for", "x-real-ip"


class Caller(NamedTuple):
    """Whose key a request came with. Both fields are empty on a gateway with no API key."""

    key_name: str = ""
    key_digest: str = ""


class Auth:
    """The gateway's keys. It keeps only their digests, so the time that a look-up takes says nothing of a key."""

    def __init__(self, api_keys: Mapping[str, str] | None = None, admin_key: str | None = None) -> None:
        """`api_keys` maps each key to its name."""
        self._names = {_digest(key): name for key, name in (api_keys or {}).items()}
        self._admin = Caller("admin", _digest(admin_key)) if admin_key else None

    def require_user(self, request: Request) -> Caller:
        if caller := self.identify(request.headers):
            return caller
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def identify(self, headers: Headers) -> Caller | None:
        """Returns who sent these headers, or None if a key is needed and they have no right one."""
        if not self._names:
            return Caller()
        if (digest := _bearer_digest(headers)) in self._names:
            return Caller(self._names[digest], digest)
        return self._admin if self._admin and digest == self._admin.key_digest else None

    def key_name(self, headers: Headers) -> str:
        """The name under which a caller gets its share of the gateway. All callers with no key count as one."""
        return (self.identify(headers) or Caller()).key_name

    def require_admin(self, request: Request) -> Caller:
        if any(name in request.headers for name in _FROM_A_BROWSER):
            raise ApiError(403, "a swap is never taken from a web page")
        if self._admin:
            if _bearer_digest(request.headers) != self._admin.key_digest:
                raise ApiError(401, "the admin key is missing or wrong", code="invalid_api_key")
            return self._admin
        # The host too, or a name that was made to resolve to loopback would pass.
        local = request.client and _is_loopback(request.client.host) and _is_loopback(request.url.hostname)
        if not local or any(name in request.headers for name in _FROM_A_PROXY):
            raise ApiError(403, "this gateway has no admin key, so it takes swaps from loopback only")
        return self.require_user(request)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _bearer_digest(headers: Headers) -> str:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return _digest(given.strip()) if scheme.lower() == "bearer" else ""


def _is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
