"""What a head is trained on. See Sample in learner.proto."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.sampling import Sampling

NUM_CHOICES = 16
CHOICES_BYTES = 8 * NUM_CHOICES  # for one token
KEPT_BACK = "kept-back"  # how `train-head` starts the names of the samples that it never trains on


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Sample:
    """A reply, with its features and the target's top choices. It has no repr, so that no log can show it."""

    tokens: Sequence[int]
    prompt_length: int
    sampling: Sampling
    first: int  # the position of its first feature
    features: bytes
    choices: bytes

    @property
    def anchors(self) -> range:
        """The positions from which a head could have drafted. Each has a feature before it, and a token after it."""
        return range(max(self.prompt_length, self.first + 1), len(self.tokens) - 1)

    @property
    def size_bytes(self) -> int:
        return len(self.features) + len(self.choices) + 4 * len(self.tokens)

    def require_shape(self, vector_bytes: int) -> None:
        length = len(self.tokens)
        if not (self.anchors and self.prompt_length):
            raise InvalidRequestError("a sample needs a prompt, and two tokens of a reply with a feature before them")
        if len(self.features) != (length - 1 - self.first) * vector_bytes:
            raise InvalidRequestError(f"a sample needs {vector_bytes} bytes of features for each position but the last")
        if len(self.choices) != (length - self.prompt_length) * CHOICES_BYTES:
            raise InvalidRequestError(f"a sample needs {NUM_CHOICES} choices for each token of its reply")
