"""Shares a pass's spare rows among lanes."""

from collections.abc import Sequence
from itertools import accumulate


def allocate(
    chances: Sequence[Sequence[float]], mandatory_rows: int, pass_ms: Sequence[float], other_ms: float
) -> list[int]:
    """Returns how many draft rows each lane should get, for the most expected tokens a millisecond.

    Each lane's chances must never rise. `other_ms` is the rest of the round. Every number of rows is tried, since the
    cost of a pass has steps.
    """
    flat = [chance for lane in chances for chance in lane]
    owners = [index for index, lane in enumerate(chances) for _ in lane]
    likeliest_first = sorted(range(len(flat)), key=flat.__getitem__, reverse=True)
    tokens = accumulate(map(flat.__getitem__, likeliest_first), initial=mandatory_rows)
    rates = [expected / (cost + other_ms) for expected, cost in zip(tokens, pass_ms[mandatory_rows:], strict=False)]
    rows = [0] * len(chances)
    for row in likeliest_first[: rates.index(max(rates))]:
        rows[owners[row]] += 1
    return rows
