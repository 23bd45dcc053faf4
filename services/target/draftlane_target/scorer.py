"""Scores branches of a lane."""

import math
from collections.abc import Sequence

from draftlane_host.lane_table import LaneTable, NoRoomError
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Entry
from draftlane_proto.trees import Branch
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_runtime.model import Model
from draftlane_runtime.scoring import Scores, score_tree


def score(
    model: Model, lanes: LaneTable, entry: Entry, branches: Sequence[Branch], adapter: int = NO_ADAPTER
) -> tuple[Scores, int]:
    """Returns the branches' scores, and how many tokens the lane has taken from the prefix cache.

    It may raise a refusal.
    """
    for branch in branches:
        if not 0 < branch.scored <= len(branch.tokens):
            raise InvalidRequestError("a branch must score at least one of its tokens, and no more than it has")
        if entry.end + len(branch.tokens) > lanes.max_context:
            raise InvalidRequestError(f"a branch does not fit the context of {lanes.max_context}")
        if (token := max(branch.tokens)) >= lanes.vocabulary_size:
            raise InvalidRequestError(f"token {token} is outside the vocabulary of {lanes.vocabulary_size}")
    lane, tokens = lanes.open(entry)
    if not (scores := score_tree(model, tokens, len(lane.history), lane.pages, branches, adapter)):
        raise NoRoomError
    lanes.commit(lane, tokens)
    if any(math.isnan(logprob) for logprobs in scores.logprobs for logprob in logprobs):
        raise InvalidRequestError("the model's logits are not finite")
    return scores, lane.cached_tokens
