"""Shares the cache among coordinators. Each schedules only its own lanes, so only the target can see them all."""

import threading
from collections.abc import Callable

from draftlane_proto.messages import Demand, Share

_LAPSE_SECONDS = 3.0  # coordinators renew theirs at least every second
_MOST_COORDINATORS = 1024
_MAX_ID_LENGTH = 128


class Arbiter:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._demands: dict[str, tuple[Demand, float]] = {}  # with when each came; the longest waiting is first

    def share_for(self, demand: Demand) -> Share:
        name = demand.coordinator_id
        now = self._clock()
        with self._lock:
            demands = {key: each for key, each in self._demands.items() if now - each[1] < _LAPSE_SECONDS}
            if name in demands and not (demand.waiting_pages and demands[name][0].waiting_lane == demand.waiting_lane):
                del demands[name]
            if 0 < len(name) <= _MAX_ID_LENGTH and len(demands) < _MOST_COORDINATORS:
                demands[name] = demand, now
            self._demands = demands
        queue = [each for each, _ in demands.values()]
        place = list(demands).index(name) if name in demands else len(queue)
        ahead = queue[:place]
        others = queue[:place] + queue[place + 1 :]
        return Share(
            pages_set_aside=sum(each.reserved_pages for each in others) + sum(each.waiting_pages for each in ahead),
            is_exceeded=any(
                each.waiting_pages and demand.held_pages - each.waiting_pages >= each.held_pages + each.waiting_pages
                for each in ahead
            ),
            other_decoding_lanes=sum(each.decoding_lanes for each in others),
        )
