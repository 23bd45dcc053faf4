"""Every failure, in OpenAI's shape. Errors become status codes here alone."""

import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from draftlane.errors import (
    DraftlaneError,
    IncompatibleServiceError,
    InvalidReplyError,
    InvalidRequestError,
    ModelNotFoundError,
    ModelRequiredError,
    PromptTooLongError,
    ServiceUnavailableError,
)

_MOST_CHARACTERS = 600  # a message may quote what was sent
_PLACE = re.compile(r"(the (?:target|drafter|service)) at (?:\S+, )*\S+([^:]*).*", re.DOTALL)
_KINDS: dict[type[Exception], tuple[int, str | None]] = {
    PromptTooLongError: (400, "context_length_exceeded"),
    ModelNotFoundError: (404, "model_not_found"),
    ModelRequiredError: (400, "model_required"),
    InvalidRequestError: (400, None),
    ServiceUnavailableError: (503, "target_unavailable"),
    IncompatibleServiceError: (503, "target_replaced"),
    InvalidReplyError: (500, "invalid_reply"),
    DraftlaneError: (500, "generation_failed"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS: dict[int, Mapping[str, str]] = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def without_addresses(message: str) -> str:
    """Removes replicas' addresses from a message for a client.

    Where a message names a replica, the text after its next colon is gRPC's, which may name it again, so that goes too.
    """
    return _PLACE.sub(r"\1\2", message)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, cls):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        for kind, (status, code) in _KINDS.items():
            if isinstance(error, kind):
                message = str(error) if status < 500 else without_addresses(str(error))
                return cls(status, message, param="model" if code and code.startswith("model") else None, code=code)
        return cls(500, "the gateway failed on this request", code="internal_error")

    @property
    def kind(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")

    def body(self) -> dict[str, Any]:
        param = self.param and self.param[:_MOST_CHARACTERS]
        return {
            "error": {"message": str(self)[:_MOST_CHARACTERS], "type": self.kind, "param": param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))
