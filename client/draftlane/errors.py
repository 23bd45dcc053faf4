from draftlane_proto.errors import DraftlaneError as DraftlaneError
from draftlane_proto.errors import InvalidRequestError as InvalidRequestError


class PromptTooLongError(InvalidRequestError):
    """The prompt leaves no room in the context for a reply."""

    def __init__(self, num_tokens: int, limit: int, cause: str) -> None:
        """`num_tokens` may be an estimate. Clients such as LiteLLM know the error by its first words."""
        super().__init__(f"This model's maximum context length is {limit} tokens: {cause}")
        self.num_tokens = num_tokens
        self.limit = limit


class ModelNotFoundError(InvalidRequestError):
    """No target serves the model that the request names."""


class ModelRequiredError(InvalidRequestError):
    """The targets serve several models, and the request names none."""


class FingerprintUnavailableError(InvalidRequestError):
    """The request has pinned a fingerprint that no target serves now."""


class NoSuchFileError(InvalidRequestError):
    """A file that the request names is not there, or not yet."""


class ServiceUnavailableError(DraftlaneError):
    """A service could not be reached, or did not come back in time."""


class OverloadedError(DraftlaneError):
    """A gateway has no room for the request now."""


class IncompatibleServiceError(DraftlaneError):
    """A service answers, but has the wrong role, tokenizer or numerics id."""


class DeadlineExceededError(DraftlaneError, TimeoutError):
    """The request's timeout passed."""


class GenerationError(DraftlaneError):
    """The target cannot go on with this one request."""


class InvalidReplyError(GenerationError):
    """The finished reply fails a part of its schema that no grammar could enforce."""
