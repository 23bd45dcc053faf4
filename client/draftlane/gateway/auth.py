"""Checks API keys and the admin key."""

import hashlib
import ipaddress
from collections.abc import Mapping
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request

from draftlane.gateway.dialects import ANTHROPIC, OPENAI, Dialect, dialect_of
from draftlane.gateway.errors import ApiError
from draftlane.gateway.key_policy import NO_LIMITS, KeyPolicy

_FROM_A_BROWSER = "origin", "sec-fetch-site"
_FROM_A_PROXY = "forwarded", "x-forwarded-for", "x-real-ip"


class Caller(NamedTuple):
    """Whose key a request came with. The name and the digest are empty on a gateway with no API key."""

    key_name: str = ""
    key_digest: str = ""
    policy: KeyPolicy = NO_LIMITS


class Auth:
    """The gateway's keys. It keeps only their digests, so the time that a look-up takes says nothing of a key."""

    def __init__(
        self,
        api_keys: Mapping[str, str] | None = None,
        admin_key: str | None = None,
        policies: Mapping[str, KeyPolicy] | None = None,
        *,
        keyless_policy: KeyPolicy = NO_LIMITS,
    ) -> None:
        """`keyless_policy` is for every caller, while there is no API key."""
        self._keyless = Caller(policy=keyless_policy)
        self.replace_keys(api_keys or {}, admin_key, policies or {})

    def replace_keys(
        self, api_keys: Mapping[str, str], admin_key: str | None, policies: Mapping[str, KeyPolicy]
    ) -> None:
        """`api_keys` maps each key to its name, and `policies` is by name. Requests that have begun go on."""
        callers = (Caller(name, _digest(key), policies.get(name, NO_LIMITS)) for key, name in api_keys.items())
        self._callers = {caller.key_digest: caller for caller in callers}
        self._admin = Caller("admin", _digest(admin_key)) if admin_key else None

    def require_user(self, request: Request) -> Caller:
        if caller := self.identify(request.headers, dialect_of(request.scope)):
            return caller
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def identify(self, headers: Headers, dialect: Dialect) -> Caller | None:
        """Returns who sent these headers, or None if a key is needed and they have no right one."""
        if not self._callers:
            return self._keyless
        for digest in map(_digest, dialect.keys_in(headers)):
            if digest in self._callers:
                return self._callers[digest]
            if self._admin and digest == self._admin.key_digest:
                return self._admin
        return None

    def key_name(self, headers: Headers) -> str:
        """The name under which a caller gets its share of the gateway. All callers with no key count as one."""
        caller = self.identify(headers, ANTHROPIC)  # which takes a key in either API's header
        return caller.key_name if caller else ""

    def may_see(self, request: Request, scope: str) -> bool:
        """The admin key sees every scope, and any other caller only its own."""
        if self._admin and self._admin.key_digest in map(_digest, OPENAI.keys_in(request.headers)):
            return True
        caller = self.identify(request.headers, dialect_of(request.scope))
        return bool(caller and caller.policy.learning_scope == scope)

    def require_admin(self, request: Request) -> Caller:
        if any(name in request.headers for name in _FROM_A_BROWSER):
            raise ApiError(403, "an operator's command is never taken from a web page")
        if self._admin:
            if self._admin.key_digest not in map(_digest, OPENAI.keys_in(request.headers)):
                raise ApiError(401, "the admin key is missing or wrong", code="invalid_api_key")
            return self._admin
        # The host too, or a name that was made to resolve to loopback would pass.
        local = request.client and _is_loopback(request.client.host) and _is_loopback(request.url.hostname)
        if not local or any(name in request.headers for name in _FROM_A_PROXY):
            raise ApiError(403, "this gateway has no admin key, so it takes operators' commands from loopback only")
        return self.require_user(request)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
