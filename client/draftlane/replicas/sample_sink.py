"""Whoever takes the samples that a coordinator collects: a learner, or the files of `train-head`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from draftlane.lanes.lane import Lane
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.target import TargetReplica
from draftlane_proto.fusion import Fusion
from draftlane_proto.samples import Sample


@dataclass(frozen=True, kw_only=True)
class CollectionLimits:
    """Each is for one target."""

    share: float  # of its time
    sample_bytes: int  # a reply is cut short at this
    total_bytes: int  # of the samples whose lanes are running


class SampleSink(Protocol):
    limits: CollectionLimits

    def fusion_for(self, lane: Lane, target: TargetReplica, drafters: Iterable[DrafterReplica]) -> Fusion | None:
        """If it wants a sample of this new lane: the fusion for its features, which the target has."""

    def put(self, lane: Lane, sample: Sample, *, fusion: Fusion, began: float) -> None:
        """Takes a sample, and neither waits nor raises. `began` is on the event loop's clock."""
