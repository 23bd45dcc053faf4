"""What the status says of learning. The keys are public: see docs/learning.md."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from draftlane.replicas.learner import LearnerReplica
from draftlane_proto.scopes import FIRST_HEAD_NAME, ScopeState


def describe_learning(learner: LearnerReplica, may_see: Callable[[str], bool]) -> dict[str, Any]:
    return {
        "address": learner.address,
        "attached": not learner.fault,
        "in_use": not learner.why_unused,
        "reason": learner.why_unused,
        "samples_sent": learner.samples_sent,
        "samples_dropped": learner.samples_dropped,
        "scopes": [_scope(state) for name, state in sorted(learner.scopes.items()) if may_see(name)],
    }


def _scope(state: ScopeState) -> dict[str, Any]:
    history = [asdict(event) | {"version": event.version or FIRST_HEAD_NAME} for event in state.history]
    named = {"version": state.version or FIRST_HEAD_NAME, "candidate": state.candidate or None, "history": history}
    return asdict(state) | named
