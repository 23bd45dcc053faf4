"""Every failure of a request. Errors become status codes here alone."""

import re

from starlette.exceptions import HTTPException

from draftlane.errors import (
    DraftlaneError,
    FingerprintUnavailableError,
    IncompatibleServiceError,
    InvalidReplyError,
    InvalidRequestError,
    ModelNotFoundError,
    ModelRequiredError,
    NoSuchFileError,
    PromptTooLongError,
    ServiceUnavailableError,
)

_MOST_CHARACTERS = 600  # a message may quote what was sent
_PLACE = re.compile(r"(the (?:target|drafter|service)) at (?:\S+, )*\S+([^:]*).*", re.DOTALL)
_KINDS: dict[type[Exception], tuple[int, str | None]] = {
    ModelNotFoundError: (404, "model_not_found"),
    ModelRequiredError: (400, "model_required"),
    FingerprintUnavailableError: (412, "fingerprint_unavailable"),
    NoSuchFileError: (404, "file_not_found"),
    InvalidRequestError: (400, None),
    ServiceUnavailableError: (503, "target_unavailable"),
    IncompatibleServiceError: (503, "target_replaced"),
    InvalidReplyError: (500, "invalid_reply"),
    DraftlaneError: (500, "generation_failed"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def without_addresses(message: str) -> str:
    """Removes replicas' addresses from a message for a client.

    Where a message names a replica, the text after its next colon is gRPC's, which may name it again, so that goes too.
    """
    return _PLACE.sub(r"\1\2", message)


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, retry_seconds: int = 1
    ) -> None:
        super().__init__(message[:_MOST_CHARACTERS])
        self.status = status
        self.param = param and param[:_MOST_CHARACTERS]
        self.code = code
        self.retry_seconds = retry_seconds

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, cls):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, error.detail)
        if isinstance(error, PromptTooLongError):
            return TooLongError(error)
        for kind, (status, code) in _KINDS.items():
            if isinstance(error, kind):
                message = str(error) if status < 500 else without_addresses(str(error))
                return cls(status, message, param="model" if code and code.startswith("model") else None, code=code)
        return cls(500, "the gateway failed on this request", code="internal_error")

    @property
    def kind(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(self.retry_seconds)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}


class TooLongError(ApiError):
    """A prompt that does not fit. Agents shorten their conversation on it, so each API has its own words for it."""

    def __init__(self, error: PromptTooLongError) -> None:
        super().__init__(400, str(error), code="context_length_exceeded")
        self.num_tokens = error.num_tokens
        self.most_tokens = error.limit - 1  # a reply needs one
