"""The lane messages that both services read and write."""

from collections.abc import Sequence

import structlog

from draftlane_host.lane_table import DrainingError, Entry, HistoryMissingError, NoRoomError, Refusal
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.v1 import model_pb2
from draftlane_proto.wire import sampling_from_wire


def check_call(lanes: Sequence[model_pb2.LaneEntry], rows: int, max_rows: int) -> None:
    """Refuses a whole call. These are the caller's mistakes, and no one lane's."""
    if max(rows, len(lanes)) > max_rows:
        raise InvalidRequestError(f"{max(rows, len(lanes))} rows in one call, where the limit is {max_rows}")
    if len({lane.key for lane in lanes}) < len(lanes):
        raise InvalidRequestError("a lane appears twice in one call")


def entry_from_wire(lane: model_pb2.LaneEntry) -> Entry:
    return Entry(
        key=lane.key,
        sequence=lane.sequence,
        position=lane.position,
        history_hash=lane.history_hash,
        tokens=list(lane.tokens),
        sampling=sampling_from_wire(lane.sampling),
        prompt_length=lane.prompt_length,
        salt=lane.cache_salt,
        earlier=lane.earlier_tokens,
        request_id=lane.request_id,
        traceparent=lane.traceparent,
    )


def status_to_wire(lane: model_pb2.LaneEntry, refusal: Refusal | None, cached_tokens: int = 0) -> model_pb2.LaneStatus:
    match refusal:
        case None:
            return model_pb2.LaneStatus(outcome=model_pb2.OUTCOME_OK, cached_tokens=cached_tokens)
        case HistoryMissingError():
            return model_pb2.LaneStatus(outcome=model_pb2.OUTCOME_HISTORY_MISSING, held_length=refusal.held_length)
        case NoRoomError():
            return model_pb2.LaneStatus(outcome=model_pb2.OUTCOME_NO_ROOM)
        case DrainingError():
            return model_pb2.LaneStatus(outcome=model_pb2.OUTCOME_DRAINING)
        case _:
            structlog.get_logger().warning("lane refused", request_id=lane.request_id, reason=str(refusal))
            return model_pb2.LaneStatus(outcome=model_pb2.OUTCOME_INVALID, detail=str(refusal))
