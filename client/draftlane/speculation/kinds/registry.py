"""Finds the kind of each drafter, from what it says of itself in Info."""

from collections.abc import Iterator

from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.target import TargetReplica
from draftlane.speculation.kinds import head, index, model
from draftlane.speculation.kinds.interface import DrafterKind

_KINDS = head.Heads, index.Indexes, model.Models  # the first that covers a drafter is its kind


class Kinds:
    """One instance of each kind, for one target."""

    def __init__(self, target: TargetReplica, max_depth: int) -> None:
        self._all: list[DrafterKind] = [kind(target, max_depth) for kind in _KINDS]

    def __iter__(self) -> Iterator[DrafterKind]:
        return iter(self._all)

    def of(self, drafter: DrafterReplica) -> DrafterKind:
        """The drafter must have been attached at some time."""
        assert drafter.info
        for kind in self._all:
            if kind.covers(drafter.info):
                return kind
        raise AssertionError("the last kind covers every drafter")
