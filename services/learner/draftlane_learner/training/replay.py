"""Counts the rounds that a head would have needed for replies that are already known.

Sampling is fixed by the seed and the position, and the head runs on a drafter's own code. So the count is what a
coordinator would have seen under the fixed policy, apart from grammars.
"""

import math
import secrets
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from draftlane_drafter.head_service import HeadService
from draftlane_proto.fusion import Features
from draftlane_proto.history import History, common_length
from draftlane_proto.messages import Entry, Hold
from draftlane_proto.samples import Sample
from draftlane_proto.sampling import FIXED_DEPTH
from draftlane_runtime.loading.head_assembly import Head, load_version

_LANES = 16
_LEAST_SIGMAS = 2.0


@dataclass
class Replayed:
    """The counts leave out a reply's first token, which no draft can help."""

    tokens: int = 0
    rounds: int = 0
    accepted: int = 0
    rejected: int = 0

    @classmethod
    def total(cls, parts: Iterable["Replayed"]) -> "Replayed":
        total = cls()
        for each in parts:
            total.tokens += each.tokens
            total.rounds += each.rounds
            total.accepted += each.accepted
            total.rejected += each.rejected
        return total

    @property
    def tokens_a_round(self) -> float:
        return self.tokens / max(1, self.rounds)

    @property
    def acceptance(self) -> float:
        return self.accepted / max(1, self.accepted + self.rejected)


def clear_gain(before: Sequence[Replayed], after: Sequence[Replayed]) -> float:
    """The ratio of two heads' tokens a round on the same replies, or at most 1 if the replies do not agree on it."""
    ratio = Replayed.total(before).rounds / Replayed.total(after).rounds
    saved = [one.rounds - other.rounds for one, other in zip(before, after, strict=True)]
    is_clear = statistics.mean(saved) > _LEAST_SIGMAS * statistics.stdev(saved) / math.sqrt(len(saved))
    return ratio if is_clear else min(1.0, ratio)


class _Lane:
    def __init__(self, sample: Sample, vector_bytes: int) -> None:
        self.key = secrets.token_hex(12)
        self.counts = Replayed(tokens=len(sample.anchors))
        self._sample = sample
        self._vector_bytes = vector_bytes
        self._history = History(sample.tokens)
        self._anchor = sample.anchors.start
        self._num_sent = 0

    @property
    def tokens_left(self) -> int:
        return len(self._history) - 1 - self._anchor

    def hold(self, version: str) -> Hold:
        sample = self._sample
        entry = Entry(
            key=self.key,
            sequence=self.counts.rounds,
            position=self._num_sent,
            history_hash=self._history.hash_before(self._num_sent),
            tokens=self._history.tokens[self._num_sent : self._anchor + 1],
            sampling=sample.sampling,
            prompt_length=sample.prompt_length,
            salt=self.key.encode(),
        )
        start = max(sample.first, self._num_sent - 1)
        first_byte, end_byte = ((position - sample.first) * self._vector_bytes for position in (start, self._anchor))
        features = Features(start, memoryview(sample.features)[first_byte:end_byte])
        return Hold(entry, min(FIXED_DEPTH, self.tokens_left - 1), features=[features], version=version)

    def advance(self, drafts: Sequence[int]) -> None:
        self._num_sent = self._anchor + 1
        hits = common_length(drafts, self._history.tokens[self._num_sent : self._num_sent + len(drafts)])
        self._anchor += hits + 1
        self.counts.rounds += 1
        self.counts.accepted += hits
        self.counts.rejected += hits < len(drafts)


class Replayer:
    def __init__(self, head: Head) -> None:
        self._service = HeadService(head)

    def replay(self, samples: Sequence[Sample], version: Mapping[str, Tensor] | None = None) -> list[Replayed]:
        """Replays each sample with the version, or with the head's own weights."""
        service = self._service
        head = service.model
        lanes = [_Lane(sample, head.fusion.vector_bytes) for sample in samples]
        with self._loaded(version) as name:
            waiting = lanes
            while going := waiting[: min(_LANES, head.runner.max_rows)]:
                for lane, chain in zip(going, service.propose([lane.hold(name) for lane in going]), strict=True):
                    lane.advance(chain.tokens)
                service.lanes.release([lane.key for lane in going if not lane.tokens_left])
                waiting = [lane for lane in waiting if lane.tokens_left]
        return [lane.counts for lane in lanes]

    def close(self) -> None:
        self._service.close()

    @contextmanager
    def _loaded(self, version: Mapping[str, Tensor] | None) -> Iterator[str]:
        if not version:
            yield ""
            return
        versions = self._service.versions
        versions.add(name := secrets.token_hex(32), load_version(self._service.model, version))
        try:
            yield name
        finally:
            versions.drop([name])
