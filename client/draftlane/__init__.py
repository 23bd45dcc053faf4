"""The coordinator: drafted generation over a target and a drafter service. Only the names here are public."""

from draftlane.coordinator import Coordinator
from draftlane.decisions import Candidate, Decision, Question
from draftlane.errors import (
    DeadlineExceededError,
    DraftlaneError,
    GenerationError,
    IncompatibleServiceError,
    InvalidRequestError,
    ServiceUnavailableError,
)
from draftlane.policy import Policy
from draftlane.request import Chunk, Message, Reply, Request
from draftlane_proto.messages import TokenLogprobs
from draftlane_proto.sampling import Sampling
from draftlane_proto.tls import Tls

__all__ = [
    "Candidate",
    "Chunk",
    "Coordinator",
    "DeadlineExceededError",
    "Decision",
    "DraftlaneError",
    "GenerationError",
    "IncompatibleServiceError",
    "InvalidRequestError",
    "Message",
    "Policy",
    "Question",
    "Reply",
    "Request",
    "Sampling",
    "ServiceUnavailableError",
    "Tls",
    "TokenLogprobs",
]
