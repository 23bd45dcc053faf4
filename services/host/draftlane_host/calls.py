"""What both services do with a call that has several lanes."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import structlog

from draftlane_host.lane_table import status_of
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Outcome, Status
from draftlane_proto.v1 import model_pb2

Message = TypeVar("Message")
Item = TypeVar("Item")


def check_call(lanes: Sequence[model_pb2.LaneEntry], rows: int, max_rows: int) -> None:
    """Refuses a whole call. These are the caller's mistakes, and no one lane's."""
    if max(rows, len(lanes)) > max_rows:
        raise InvalidRequestError(f"{max(rows, len(lanes))} rows in one call, where the limit is {max_rows}")
    if len({lane.key for lane in lanes}) < len(lanes):
        raise InvalidRequestError("a lane appears twice in one call")


def parse_each(messages: Iterable[Message], parse: Callable[[Message], Item]) -> list[Item | Status]:
    """Parses each message. A lane whose settings are invalid gets a refusal, and the others go on."""
    items: list[Item | Status] = []
    for message in messages:
        try:
            items.append(parse(message))
        except InvalidRequestError as refusal:
            items.append(status_of(refusal))
    return items


def log_invalid(lanes: Iterable[model_pb2.LaneEntry], statuses: Iterable[Status]) -> None:
    for lane, status in zip(lanes, statuses, strict=True):
        if status.outcome is Outcome.INVALID:
            structlog.get_logger().warning("lane refused", request_id=lane.request_id, reason=status.detail)
