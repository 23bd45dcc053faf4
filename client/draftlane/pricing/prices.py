"""The costs that one decision is made from, in milliseconds, as the coordinator sees them."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prices:
    pass_ms: Sequence[float]  # by rows, up to the row limit
    hold_ms: Sequence[Sequence[float]]  # by lanes, and then by the deepest of them
    overhead_ms: float  # the rest of a round
    call_ms: float | None = None  # the part of pass_ms that a target saves by running ahead; None if it does not
    host_ms: float = 0.0  # the part of that which a run still does, beside the device

    def of_pass(self, rows: int) -> float:
        """A pass's price. Only prompts take one past the row limit, and there it is in proportion to the rows."""
        if rows < len(self.pass_ms):
            return self.pass_ms[rows]
        return self.pass_ms[-1] * rows / self.row_limit

    def plain_ms(self, rows: int) -> float:
        """The time of a round with no drafts, made in the fastest way."""
        if self.call_ms is None:
            return self.pass_ms[rows] + self.overhead_ms
        return max(1e-3, self.host_ms, self.pass_ms[rows] - self.call_ms)

    @property
    def row_limit(self) -> int:
        return len(self.pass_ms) - 1


def interpolate(points: Mapping[int, float], x: float) -> float:
    """Interpolates between the two adjacent points, since costs bend.

    Past the last point it keeps the slope of the table's upper half.
    """
    xs = sorted(points)
    if x <= xs[0] or len(xs) == 1:
        return points[xs[0]]
    if x > xs[-1]:
        low = max([xs[0], *(known for known in xs if 2 * known <= xs[-1])])
        high = xs[-1]
    else:
        above = bisect_left(xs, x)
        low = xs[above - 1]
        high = xs[above]
    return points[low] + (points[high] - points[low]) * (x - low) / (high - low)


def observed_overhead(wall_ms: float, pass_ms: float, charged_hold_ms: float) -> float:
    """A round's time, less its pass and the very price that its hold was charged.

    Any other estimate of the hold would leak its time into the overhead, and more overhead makes every hold look
    better.
    """
    return max(0.0, wall_ms - pass_ms - charged_hold_ms)


def side_by_side(replicas: Sequence[tuple[int, Sequence[Sequence[float]]]]) -> Sequence[Sequence[float]]:
    """The price of a hold that several replicas share, from each one's number of lanes and its own prices.

    Each replica holds its share of the lanes, and the slowest sets the time.
    """
    if len(replicas) < 2:
        return replicas[0][1] if replicas else []
    total = sum(lanes for lanes, _ in replicas)
    return [
        list(map(max, *(hold_ms[-(-min(kept, total) * lanes // total)] for lanes, hold_ms in replicas)))
        for kept in range(len(replicas[0][1]))
    ]
