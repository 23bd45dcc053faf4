"""Shares rows and pages by API key, then by tenant, then by request, however many lanes each has.

Priorities order only the requests of one tenant.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, groupby
from typing import Literal

from draftlane.lanes.lane import Lane

Resource = Literal["admission", "decode", "prefill"]
_LEVELS = 3  # key, tenant and request


@dataclass(eq=False)
class Group:
    """An API key, one of its tenants, or one of that tenant's requests."""

    name: tuple[str, ...]
    last_served: dict[Resource, int]
    priority: int  # 0 unless it is a request
    num_lanes: int = 0


class Fairness:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, ...], Group] = {}
        self._paths: dict[Lane, list[Group]] = {}  # the groups of each lane's key, tenant and request
        self._clock = count()

    def add(self, lane: Lane) -> None:
        """Adds a lane. A new group joins the back of every queue, so that a stream of new ones starves nobody."""
        now = next(self._clock)
        self._paths[lane] = []
        for level in range(1, _LEVELS + 1):
            name = lane.listener.owner[:level]
            if name not in self._groups:
                priority = lane.request.priority if level == _LEVELS else 0
                self._groups[name] = Group(name, {"admission": now, "decode": now, "prefill": now}, priority)
            self._groups[name].num_lanes += 1
            self._paths[lane].append(self._groups[name])

    def remove(self, lane: Lane) -> None:
        for group in self._paths.pop(lane):
            group.num_lanes -= 1
            if not group.num_lanes:
                del self._groups[group.name]

    def note_served(self, lane: Lane, resource: Resource) -> None:
        now = next(self._clock)
        for group in self._paths[lane]:
            group.last_served[resource] = now

    def share_rows(self, wanted: Mapping[Lane, int], rows: int, resource: Resource, quantum: int) -> dict[Lane, int]:
        """Shares out rows by round robin at each level, `quantum` rows at a time.

        A request's own lanes go in the order given.
        """
        if sum(wanted.values()) <= rows:
            return dict(wanted)

        def turns(lanes: list[Lane], level: int) -> Iterator[Lane]:
            if level == _LEVELS:
                return chain.from_iterable([lane] * -(-min(rows, wanted[lane]) // quantum) for lane in lanes)
            members = self._split(lanes, level)
            groups = sorted(members, key=lambda group: (group.priority, group.last_served[resource]))
            ranks = [list(equals) for _, equals in groupby(groups, key=lambda group: group.priority)]
            return chain.from_iterable(
                _interleaved([turns(members[each], level + 1) for each in rank]) for rank in ranks
            )

        given = Counter[Lane]()
        left = rows
        for lane in turns(list(wanted), 0):
            if not left:
                break
            part = min(quantum, left, wanted[lane] - given[lane])
            given[lane] += part
            left -= part
            self.note_served(lane, resource)
        return dict(given)

    def usage(self, pages: Mapping[Lane, int]) -> Counter[Group]:
        usage = Counter[Group]()
        for lane, held in pages.items():
            self.charge(usage, lane, held)
        return usage

    def charge(self, usage: Counter[Group], lane: Lane, pages: int) -> None:
        for group in self._paths[lane]:
            usage[group] += pages

    def next_to_admit(self, waiting: Iterable[Lane], usage: Counter[Group]) -> Lane:
        """Picks a lane of the group with the fewest pages, at each level.

        Among equals, the group that has waited longest goes first.
        """
        lanes = list(waiting)
        for level in range(_LEVELS):
            groups = self._split(lanes, level)
            lanes = groups[min(groups, key=lambda each: (each.priority, usage[each], each.last_served["admission"]))]
        return lanes[0]

    def next_to_preempt(self, running: Sequence[Lane], usage: Counter[Group]) -> Lane:
        """Picks the youngest lane of the group with the most pages.

        Requests with a single lane go by age alone, since the longest would cost the most to compute again.
        """
        lanes = list(running)
        for level in range(_LEVELS):
            is_request_level = level == _LEVELS - 1
            if is_request_level:
                last = max(lane.request.priority for lane in lanes)
                lanes = [lane for lane in lanes if lane.request.priority == last]
            groups = self._split(lanes, level)
            choices = [group for group, members in groups.items() if not is_request_level or len(members) > 1]
            if choices:
                lanes = groups[max(reversed(choices), key=usage.__getitem__)]
        return lanes[-1]

    def may_displace(self, lane: Lane, pages: int, other: Lane, others_pages: int, usage: Counter[Group]) -> bool:
        """Whether a lane may take another's pages.

        The other's side must still hold at least as much afterwards, so that it cannot take them back.
        """
        for own, theirs in zip(self._paths[lane], self._paths[other], strict=True):
            if own.priority != theirs.priority:
                return own.priority < theirs.priority
            if own is not theirs:
                return usage[theirs] - others_pages >= usage[own] + pages
        return False

    def _split(self, lanes: Iterable[Lane], level: int) -> dict[Group, list[Lane]]:
        groups = defaultdict(list)
        for lane in lanes:
            groups[self._paths[lane][level]].append(lane)
        return groups


def _interleaved(queues: list[Iterator[Lane]]) -> Iterator[Lane]:
    while queues:
        unfinished = []
        for queue in queues:
            if lane := next(queue, None):
                unfinished.append(queue)
                yield lane
        queues = unfinished
