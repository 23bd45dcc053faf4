"""Conversions between the learner's dataclasses and their messages."""

from array import array
from dataclasses import asdict, replace
from typing import get_args

from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.samples import Sample
from draftlane_proto.scopes import Action, Event, LaneResult, ScopeState
from draftlane_proto.v1 import learner_pb2, model_pb2
from draftlane_proto.wire import sampling_from_wire, sampling_to_wire


def sample_to_wire(sample: Sample) -> learner_pb2.Sample:
    return learner_pb2.Sample(
        tokens=sample.tokens,
        prompt_length=sample.prompt_length,
        sampling=sampling_to_wire(sample.sampling),
        features=model_pb2.Features(position=sample.first, vectors=sample.features),
        choices=sample.choices,
    )


def sample_from_wire(message: learner_pb2.Sample) -> Sample:
    return Sample(
        tokens=array("I", message.tokens),
        prompt_length=message.prompt_length,
        sampling=replace(sampling_from_wire(message.sampling), logprobs=None),
        first=message.features.position,
        features=message.features.vectors,
        choices=message.choices,
    )


def result_to_wire(result: LaneResult) -> learner_pb2.LaneResult:
    return learner_pb2.LaneResult(**asdict(result))


def result_from_wire(message: learner_pb2.LaneResult) -> LaneResult:
    return LaneResult(
        scope=message.scope,
        version=message.version,
        rival=message.rival if message.HasField("rival") else None,
        tokens=message.tokens,
        rounds=message.rounds,
        hits=message.hits,
        trials=message.trials,
        plain_ms=message.plain_ms,
        spent_ms=message.spent_ms,
    )


def scope_to_wire(state: ScopeState) -> learner_pb2.Scope:
    return learner_pb2.Scope(**asdict(state))


def scope_from_wire(message: learner_pb2.Scope) -> ScopeState:
    return ScopeState(
        name=message.name,
        version=message.version,
        candidate=message.candidate,
        versions=message.versions[:],
        is_pinned=message.is_pinned,
        activity=message.activity,
        sample_tokens=message.sample_tokens,
        acceptance=message.acceptance if message.HasField("acceptance") else None,
        tokens_a_round=message.tokens_a_round if message.HasField("tokens_a_round") else None,
        time_saved=message.time_saved if message.HasField("time_saved") else None,
        promotions=message.promotions,
        rollbacks=message.rollbacks,
        history=[Event(at_seconds=each.at_seconds, kind=each.kind, version=each.version) for each in message.history],
    )


def action_to_wire(action: Action) -> learner_pb2.Action.ValueType:
    return learner_pb2.Action.Value(f"ACTION_{action.upper().replace('-', '_')}")


def action_from_wire(number: int) -> Action:
    actions: tuple[Action, ...] = get_args(Action)
    for action in actions:
        if action_to_wire(action) == number:
            return action
    raise InvalidRequestError(f"action {number} is not known")
