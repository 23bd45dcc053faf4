"""What every endpoint settles before it works: who is calling, for which model, and as which tenant."""

from collections.abc import Collection, Sequence

from starlette.requests import Request as HttpRequest

from draftlane.engine.engine import Engine
from draftlane.errors import ModelRequiredError
from draftlane.gateway.access import record_of
from draftlane.gateway.auth import Auth, Caller
from draftlane.gateway.dialects import dialect_of
from draftlane.gateway.errors import ApiError
from draftlane.gateway.tenants import Tenants
from draftlane.gateway.visit import Visit
from draftlane.log import log
from draftlane.turns import Owner

# An inference router names the team whose share a request takes. That says nothing of whose prompts it may share.
_FAIRNESS_HEADERS = "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"
_MOST_LOGGED_NAMES = 100
_MOST_NAME_CHARACTERS = 64


class Reception:
    def __init__(self, engine: Engine, auth: Auth, tenants: Tenants) -> None:
        self._engine = engine
        self._auth = auth
        self._tenants = tenants
        self._logged_names: set[str] = set()

    def user(self, request: HttpRequest) -> Visit:
        return _visit(request, self._auth.require_user(request))

    def admin(self, request: HttpRequest) -> Visit:
        return _visit(request, self._auth.require_admin(request))

    def may_see(self, visit: Visit, scope: str) -> bool:
        return self._auth.may_see(visit.request, scope)

    def may_use(self, visit: Visit, model: str) -> bool:
        allowed = visit.caller.policy.models
        return allowed is None or any(name in allowed for name in self._engine.names_of(model))

    def choose_model(self, visit: Visit, wanted: str | None) -> str | None:
        """The model or adapter that a request is for, or None if it names none and no target has answered yet."""
        if allowed := visit.caller.policy.models:
            if not wanted:
                own = [model for model in self._engine.models or allowed if self.may_use(visit, model)] or allowed
                if own[1:]:
                    raise ModelRequiredError(f"the request must name a model, since this key may use {', '.join(own)}")
                wanted = own[0]
            if not self.may_use(visit, wanted):
                cause = f"this key may use {', '.join(allowed)}, not {wanted!r}"
                raise ApiError(403, cause, param="model", code="model_not_allowed")
        record = record_of(visit.request.scope)
        record.model = self._engine.resolve(wanted)
        return wanted if self._engine.is_adapter(wanted) else record.model or wanted

    def choose_tenant(self, visit: Visit, identifiers: Sequence[object], cache_salt: str) -> str:
        """Gives the visit its tenant, from its headers and its body's `identifiers`. Returns its prefixes' salt."""
        request = visit.request
        identifiers = [*identifiers, *dialect_of(request.scope).conversation_in(request.headers)]
        request_id = record_of(request.scope).request_id
        tenant, salt = self._tenants.identify(visit.caller, identifiers, cache_salt, request_id)
        if team := next(filter(None, map(request.headers.get, _FAIRNESS_HEADERS)), None):
            tenant = f"team {team}"
        visit.owner = Owner(visit.caller.key_name, tenant)
        return salt

    def note_unknown_fields(self, visit: Visit, names: Collection[str]) -> None:
        """Logs each name once, so that an operator can see what newer clients ask for."""
        for name in (name[:_MOST_NAME_CHARACTERS] for name in names):
            if len(self._logged_names) >= _MOST_LOGGED_NAMES:
                return
            if name not in self._logged_names:
                self._logged_names.add(name)
                log.info("unknown field ignored", field=name, request_id=record_of(visit.request.scope).request_id)


def _visit(request: HttpRequest, caller: Caller) -> Visit:
    record_of(request.scope).key_name = caller.key_name or None
    return Visit(request, caller)
