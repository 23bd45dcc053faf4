"""The drafter with no model. It proposes what followed in lanes that have ended; copies cover a lane's own text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from draftlane_drafter.servicer import DrafterServicer
from draftlane_drafter.suffix_index import BYTES_A_TOKEN, LONGEST_MATCH, SuffixIndex
from draftlane_host.lane_table import REFUSALS, CachedLane, LaneTable, status_of
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.messages import Chain, Hold
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_runtime.cache.pages import PagePool, pages_for
from draftlane_runtime.machine import processor_name, spare_memory_bytes

DEFAULT_BYTES = 256 * 2**20
_LEAST_BYTES = 2**16
_MOST_BYTES = 2**36
_LIVE_TOKENS = 2**21  # in all lanes together, at about 80 bytes each
_MAX_ROWS = 4096
_ANY_TOKEN = 2**31 - 1


class SuffixService(DrafterServicer):
    def __init__(self, memory_bytes: int = DEFAULT_BYTES, max_context: int = _LIVE_TOKENS) -> None:
        lanes = LaneTable(PagePool(pages_for(_LIVE_TOKENS)), max_context, _ANY_TOKEN, on_end=self._learn)
        super().__init__(lanes, _MAX_ROWS, model="suffix", hardware=processor_name(), any_tokenizer=True, learns=True)
        self._suffixes = SuffixIndex(memory_bytes // BYTES_A_TOKEN)

    @classmethod
    def load(cls, model: str, options: Mapping[str, Any], progress: Callable[[str, int, int], None]) -> Self:
        size = DEFAULT_BYTES if options["cache_bytes"] is None else options["cache_bytes"]
        most = spare_memory_bytes()
        if not _LEAST_BYTES <= size <= min(most, _MOST_BYTES):
            raise DraftlaneError(f"--kv-cache-size must be from 64KiB to {min(most, _MOST_BYTES) // 2**20}MiB here")
        return cls(size, options["max_context"] or _LIVE_TOKENS)

    def _learn(self, lane: CachedLane) -> None:
        if len(lane.history) > 1:
            self._suffixes.learn(lane.salt, lane.history.tokens)

    def propose(self, holds: Sequence[Hold]) -> list[Chain]:
        return [self._chain(hold) for hold in holds]

    def _chain(self, hold: Hold) -> Chain:
        try:
            lane, tokens = self.lanes.open(hold.entry)
        except REFUSALS as refusal:
            return Chain(status_of(refusal))
        self.lanes.commit(lane, tokens)
        drafts, match = self._suffixes.follow(lane.salt, lane.history.tokens, min(hold.depth, MAX_DEPTH))
        chances = []
        chance = 1.0
        for length, _ in enumerate(drafts, LONGEST_MATCH if match == len(lane.history) else match):
            chance *= length / (length + 3)  # a raw guess, which the coordinator calibrates
            chances.append(chance)
            if chance < hold.min_chance:
                break
        return Chain(tokens=drafts[: len(chances)], chances=chances)
