"""What both services do with a call that has several lanes."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import structlog

from draftlane_host.lane_table import status_of
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Chain, Outcome, Status, Verdict
from draftlane_proto.v1 import model_pb2


class _ForALane(Protocol):
    @property
    def lane(self) -> model_pb2.LaneEntry: ...


Message = TypeVar("Message", bound=_ForALane)
Item = TypeVar("Item")
Result = TypeVar("Result", Verdict, Chain)


def check_call(lanes: Sequence[model_pb2.LaneEntry], rows: int, max_rows: int) -> None:
    """Refuses a whole call. These are the caller's mistakes, and no one lane's."""
    if max(rows, len(lanes)) > max_rows:
        raise InvalidRequestError(f"{max(rows, len(lanes))} rows in one call, where the limit is {max_rows}")
    if len({lane.key for lane in lanes}) < len(lanes):
        raise InvalidRequestError("a lane appears twice in one call")


def answer_each(
    messages: Sequence[Message],
    parse: Callable[[Message], Item],
    answer: Callable[[list[Item]], list[Result]],
    refuse: Callable[[Status], Result],
) -> list[Result]:
    """A lane whose settings are invalid is refused alone."""
    items, results = dict[int, Item](), dict[int, Result]()
    for index, message in enumerate(messages):
        try:
            items[index] = parse(message)
        except InvalidRequestError as refusal:
            results[index] = refuse(status_of(refusal))
    results |= zip(items, answer(list(items.values())), strict=True)
    for index, result in results.items():
        if result.status.outcome is Outcome.INVALID:
            log_invalid(messages[index].lane, result.status)
    return [results[index] for index in range(len(messages))]


def log_invalid(lane: model_pb2.LaneEntry, status: Status) -> None:
    structlog.get_logger().warning("lane refused", request_id=lane.request_id, reason=status.detail)
