"""Drafts with a small model: one pass absorbs every lane's new tokens, then one more for each further draft."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from draftlane_drafter.constrained import ConstrainedDrafter, Growing
from draftlane_host.grammars.matcher import Matcher
from draftlane_host.grammars.store import Grammars
from draftlane_host.lane_table import REFUSALS, CachedLane, LaneTable, NoRoomError, status_of
from draftlane_proto.messages import Chain, Entry, Hold
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_runtime.drafting import DraftInput
from draftlane_runtime.model import Model
from draftlane_runtime.sampler import SampleRequest


def open_lanes(
    lanes: LaneTable, holds: Sequence[Hold], chains: Sequence[Chain], room: int
) -> list[tuple[Hold, Chain, CachedLane, list[int]]]:
    """Opens the lanes whose new tokens fit in `room` rows, and returns each with those tokens.

    The others' chains get a refusal.
    """
    batch = []
    for hold, chain in zip(holds, chains, strict=True):
        try:
            lane, tokens = lanes.open(hold.entry)
            if len(tokens) > room:
                raise NoRoomError
            room -= len(tokens)
            batch.append((hold, chain, lane, tokens))
        except REFUSALS as refusal:
            chain.status = status_of(refusal)
    return batch


def readable(tokens: list[int], lanes: LaneTable) -> list[int]:
    """Replaces each token that only the target has with token 0.

    That costs a few drafts, where a refusal would cost all.
    """
    size = lanes.vocabulary_size
    return tokens if max(tokens, default=0) < size else [token if token < size else 0 for token in tokens]


def first_draw(entry: Entry) -> SampleRequest:
    """The request for a chain's first draft.

    It has the target's own seed and position, so both add the same noise and agree more often.
    """
    sampling = entry.sampling if entry.sampling.logprobs is None else replace(entry.sampling, logprobs=None)
    return SampleRequest(sampling, entry.end, entry.prompt_length)


def matcher_for(grammars: Grammars, hold: Hold, chain: Chain, lane: CachedLane, tokens: list[int]) -> Matcher | None:
    """The matcher to draft with. Without one the lane still drafts, only less well."""
    if not (hold.entry.grammar_digest and hold.depth):
        return None
    matcher = lane.matcher = grammars.follow(lane.matcher, hold.entry, lane.history.tokens, tokens)
    if matcher and matcher.outlook(with_mask=True).mask:
        return matcher
    chain.lacks_grammar = not (matcher and matcher.reply.failure)
    return None


class Proposer:
    def __init__(self, model: Model, lanes: LaneTable, grammars: Grammars) -> None:
        self._model = model
        self._lanes = lanes
        self._grammars = grammars

    def propose(self, holds: Sequence[Hold]) -> list[Chain]:
        chains = [Chain() for _ in holds]
        batch = open_lanes(self._lanes, holds, chains, self._model.runner.max_rows)
        # Only now, so that no draft takes the page that another lane's own token needs.
        stems = [self._stem(hold, lane, tokens) for hold, _, lane, tokens in batch]
        if any(matchers := [matcher_for(self._grammars, *each) for each in batch]):
            growing = [
                Growing(stem, matcher, partial(self._lanes.make_room, lane))
                for stem, matcher, (_, _, lane, _) in zip(stems, matchers, batch, strict=True)
            ]
            ConstrainedDrafter(self._model).draft(growing)
            for (_, chain, lane, tokens), each in zip(batch, growing, strict=True):
                chain.fill(each.drafts)
                chain.free = each.free
                self._lanes.commit(lane, tokens, chain.tokens[: each.num_read - len(tokens)])
            return chains
        for (_, chain, lane, tokens), drafts in zip(batch, self._model.draft_loop.draft(stems), strict=True):
            chain.fill(drafts)
            self._lanes.commit(lane, tokens, chain.tokens[:-1])
        return chains

    def _stem(self, hold: Hold, lane: CachedLane, tokens: list[int]) -> DraftInput:
        entry = hold.entry
        depth = min(hold.depth, MAX_DEPTH)
        while depth > 1 and not self._lanes.make_room(lane, entry.end + depth - 1):
            depth -= 1
        draws = first_draw(entry)
        return DraftInput(readable(tokens, self._lanes), len(lane.history), lane.pages, draws, depth, hold.min_chance)
