"""Bounds a lane's next chain, by how many rows its last one was granted."""

from typing import NamedTuple

from draftlane.pricing.constants import FIRST_PROBE_WAIT, LONGEST_PROBE_WAIT, PROBE_DEPTH


class Grant(NamedTuple):
    rows: int | None = None  # None until the lane's first chain
    short: bool = False  # the last chain was cut
    probe_wait: int = 0  # with a grant of zero, the rounds until a trial hold
    waited: int = 0
    streak: int = 0  # chains in a row that got all their rows


def regrant(grant: Grant, chain_length: int, rows: int) -> Grant:
    """The lane's grant after a chain of this length got this many rows."""
    if rows == 0:
        return Grant(0, short=True, probe_wait=min(LONGEST_PROBE_WAIT, max(FIRST_PROBE_WAIT, 2 * grant.probe_wait)))
    return Grant(rows, short=True) if rows < chain_length else Grant(rows, streak=grant.streak + 1)


def tick(grant: Grant) -> Grant:
    """Counts one round of the wait for a probe."""
    return grant._replace(waited=grant.waited + 1) if grant.waited < grant.probe_wait else grant


def bound(grant: Grant, max_depth: int, slack: int) -> int:
    """The deepest that the lane's next chain may be. `max_depth` already allows for the tokens and context left."""
    if grant.rows is None:
        return max_depth
    if grant.rows == 0:
        return min(max_depth, PROBE_DEPTH) if grant.waited >= grant.probe_wait else 0
    # Slack adds up over a streak, or a lane could never cross a step in cost, past which only a deep chain pays.
    return min(max_depth, grant.rows if grant.short else grant.rows + slack * max(1, grant.streak))
