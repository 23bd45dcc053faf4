"""Collects samples from one target's passes, whether or not any hold pays. See docs/learning.md."""

import asyncio
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from draftlane.lanes.lane import Lane
from draftlane.pricing.collection import CollectionBudget, choices_ms
from draftlane.replicas.drafter_pool import TargetDrafters
from draftlane.replicas.sample_sink import SampleSink
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.kinds.interface import PassExtras
from draftlane.speculation.plan import Batch, Observation
from draftlane_proto.fusion import Fusion
from draftlane_proto.messages import Verdict, Window
from draftlane_proto.samples import CHOICES_BYTES, NUM_CHOICES, Sample

_MOST_PROMPT_TOKENS = 1024  # the latest, whose features a sample has


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class _Gathered:
    """One lane's sample so far."""

    fusion: Fusion
    began: float
    first: int  # the position of its first feature, or until it has any, of the first that is wanted
    features: bytearray = field(default_factory=bytearray)
    choices: bytearray = field(default_factory=bytearray)
    is_over: bool = False  # it has a gap, or has reached a limit

    @property
    def size_bytes(self) -> int:
        return len(self.features) + len(self.choices)

    @property
    def end(self) -> int:
        return self.first + len(self.features) // self.fusion.vector_bytes

    def add(self, window: Window, verdict: Verdict) -> None:
        for position, vectors in sorted(verdict.features, key=lambda each: each.position):
            if position > self.end and not (self.features and self.choices):
                self.first = position
                self.features.clear()
            if position > self.end:
                self.is_over = True
            else:
                self.features += vectors[(self.end - position) * self.fusion.vector_bytes :]
        if window.entry.end == window.entry.prompt_length + len(self.choices) // CHOICES_BYTES:
            self.choices += verdict.choices
        elif verdict.tokens:
            self.is_over = True

    def as_sample(self, lane: Lane) -> Sample | None:
        """A reply may have ended before the last of what was gathered."""
        length = min(len(lane.history), self.end + 1, lane.prompt_length + len(self.choices) // CHOICES_BYTES)
        sample = Sample(
            tokens=lane.history.tokens[:length],
            prompt_length=lane.prompt_length,
            sampling=lane.sampling,
            first=self.first,
            features=bytes(memoryview(self.features)[: (length - 1 - self.first) * self.fusion.vector_bytes]),
            choices=bytes(memoryview(self.choices)[: (length - lane.prompt_length) * CHOICES_BYTES]),
        )
        return sample if sample.anchors else None


class Collecting(PassExtras):
    """What one pass is asked for. It amends each window after the lane's own drafter has."""

    def __init__(self, target: TargetReplica, gathered: Mapping[Lane, _Gathered], *, replaces_a_run: bool) -> None:
        self.replaces_a_run = replaces_a_run
        self.choice_rows = 0
        self.shares_features = False  # a drafter asked for some, and they cost the same for any number of lanes
        self._target = target
        self._gathered = gathered
        self._windows: dict[Lane, Window] = {}

    def amend(self, lane: Lane, window: Window) -> None:
        self.shares_features |= bool(window.fusion_digest)
        gathered = self._gathered.get(lane)
        if not gathered or window.entry.end <= gathered.first:
            return
        if window.fusion_digest not in ("", gathered.fusion.digest):  # the lane is on another head
            gathered.is_over = True
            return
        window.fusion_digest = gathered.fusion.digest
        window.defers_features = False
        if window.sample:
            window.choices = NUM_CHOICES
            self.choice_rows += 1 + len(window.drafts) + len(window.leaves)
        self._windows[lane] = window

    def read(self, verdicts: Mapping[Lane, Verdict]) -> None:
        for lane, window in self._windows.items():
            if verdict := verdicts.get(lane):
                self._gathered[lane].add(window, verdict)
                if verdict.lacks_fusion:
                    self._target.fusions.note_lack(window.fusion_digest)
                    self._gathered[lane].is_over = True


class Collector:
    def __init__(self, target: TargetReplica, drafters: TargetDrafters, sink: SampleSink) -> None:
        self._target = target
        self._drafters = drafters
        self._sink = sink
        self._budget = CollectionBudget(sink.limits.share)
        self._seen: set[Lane] = set()
        self._gathered: dict[Lane, _Gathered] = {}

    def wants_any(self, lanes: Iterable[Lane]) -> bool:
        """Whether one of these lanes is being collected, and so must stay out of a run."""
        return bool(self._choose([lane for lane in lanes if not lane.paused]))

    def for_pass(self, batch: Batch, *, replaces_a_run: bool) -> Collecting | None:
        chosen = self._choose(batch.rows)
        return Collecting(self._target, chosen, replaces_a_run=replaces_a_run) if chosen else None

    def settle(self, seen: Observation, collecting: Collecting | None) -> Observation:
        """Pays for a pass. Returns it without the features that were made only for samples, which no drafter owes."""
        step = seen.step
        if not collecting:
            self._budget.observe(step.total_ms)
            return seen
        features_ms = 0.0 if collecting.shares_features else step.features_ms
        cost_ms = features_ms + choices_ms(collecting.choice_rows, self._target.info.vocabulary_size)
        idle_ms = 0.0
        if collecting.replaces_a_run:  # which would have kept the device busy all the time
            hold_ms = seen.hold.total_ms if seen.hold else 0.0
            idle_ms = max(0.0, seen.wall_ms - hold_ms - step.queue_ms - step.device_ms - step.features_ms)
        self._budget.observe(step.total_ms + idle_ms, cost_ms + idle_ms)
        step = replace(
            step,
            total_ms=step.total_ms - features_ms,
            compute_ms=step.compute_ms - features_ms,
            features_ms=step.features_ms - features_ms,
        )
        return replace(seen, step=step)

    def keep_only(self, lanes: Container[Lane]) -> None:
        """Hands on the sample of every other lane."""
        for lane in [lane for lane in self._seen if lane not in lanes]:
            self._seen.remove(lane)
            gathered = self._gathered.pop(lane, None)
            if gathered and (sample := gathered.as_sample(lane)):
                self._sink.put(lane, sample, fusion=gathered.fusion, began=gathered.began)

    def _choose(self, lanes: Iterable[Lane]) -> dict[Lane, _Gathered]:
        """Decides on each lane that is new, and returns those of the lanes that are still being collected."""
        limits = self._sink.limits
        is_full = sum([each.size_bytes for each in self._gathered.values()]) >= limits.total_bytes
        chosen = {}
        for lane in lanes:
            if lane not in self._seen:
                self._seen.add(lane)
                if self._budget.may_start and not is_full:
                    self._start(lane)
            if gathered := self._gathered.get(lane):
                gathered.is_over |= is_full or self._budget.must_stop or gathered.size_bytes >= limits.sample_bytes
                if not (gathered.is_over or lane.done):
                    chosen[lane] = gathered
        return chosen

    def _start(self, lane: Lane) -> None:
        target = self._target
        if lane.output_length or not target.info.gives_samples:
            return
        if fusion := self._sink.fusion_for(lane, target, self._drafters):
            prompt_tokens = min(_MOST_PROMPT_TOKENS, self._sink.limits.sample_bytes // 2 // fusion.vector_bytes)
            self._gathered[lane] = _Gathered(
                fusion=fusion, began=asyncio.get_running_loop().time(), first=max(0, lane.prompt_length - prompt_tokens)
            )
