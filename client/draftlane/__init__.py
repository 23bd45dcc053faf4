"""The coordinator: drafted generation over a target and a drafter service. Only the names here are public."""

from draftlane.chat.messages import Message, ToolCall
from draftlane.chat.options import ChatOptions, Tool
from draftlane.chat.structured import StructuredOutput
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
from draftlane.request import Chunk, Reply, Request
from draftlane_proto.messages import TokenLogprobs
from draftlane_proto.sampling import Sampling
from draftlane_proto.tls import Tls

__all__ = [
    "Candidate",
    "ChatOptions",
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
    "StructuredOutput",
    "Tls",
    "TokenLogprobs",
    "Tool",
    "ToolCall",
]
