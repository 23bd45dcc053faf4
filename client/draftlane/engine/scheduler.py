"""Which of a target's lanes hold its cache, and which of those get rows this round. Bookkeeping only."""

from collections import deque
from collections.abc import Sequence
from operator import attrgetter

from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import Key
from draftlane.protocol import ServiceInfo
from draftlane.replicas.target import TargetReplica


class Scheduler:
    def __init__(self, target: TargetReplica) -> None:
        self.cursors: dict[Lane, CacheCursor] = {}  # oldest first
        self.waiting: deque[Lane] = deque()
        self._last_turn: dict[Lane, int] = {}
        self._turns = 0
        self._target = target

    def __len__(self) -> int:
        return len(self.cursors) + len(self.waiting)

    @property
    def lanes(self) -> list[Lane]:
        return [*self.cursors, *self.waiting]

    def running(self, max_rows: int) -> int:
        """The lanes that have been in a pass, as far as one pass has room for them. The others are waiting."""
        return min(
            max_rows, sum(cursor.held > 0 and not (lane.done or lane.paused) for lane, cursor in self.cursors.items())
        )

    def add(self, lane: Lane) -> None:
        self.waiting.append(lane)

    def remove(self, lanes: Sequence[Lane]) -> None:
        keys = []
        for lane in lanes:
            self._last_turn.pop(lane, None)
            if cursor := self.cursors.pop(lane, None):
                keys.append(cursor.key)
                self._target.prefixes.note_release(lane, cursor)
            else:
                self.waiting.remove(lane)
        if keys:
            self._target.client.release(keys)

    def sweep(self) -> None:
        self.remove([*filter(attrgetter("done"), self.lanes)])

    def admit(self, info: ServiceInfo, free_pages: int) -> None:
        """Seats waiting lanes in order, while their tokens fit with a page to spare for each seated lane."""
        if not self.waiting:
            return
        for lane, cursor in self.cursors.items():
            free_pages -= info.pages_for(len(lane.history)) - info.pages_for(cursor.held) + 1
        for lane in [lane for lane in self.waiting if not lane.paused]:
            if (pages := info.pages_for(len(lane.history))) > free_pages:
                # A reader that has fallen behind keeps its pages only while nobody waits for them.
                for paused in [each for each in self.cursors if each.paused and not each.done]:
                    self.unseat(paused)
                return
            self.waiting.remove(lane)
            self.cursors[lane] = CacheCursor()
            free_pages -= pages + 1

    def preempt(self) -> Lane:
        """Unseats a paused lane, or else the youngest, so the oldest always finishes."""
        self.unseat(lane := max(reversed(self.cursors), key=attrgetter("paused")))
        return lane

    def unseat(self, lane: Lane) -> None:
        """It goes to the head of the queue, and will send its tokens again."""
        self.remove([lane])
        self.waiting.appendleft(lane)

    def next_mandatory_rows(self, max_rows: int) -> int:
        return max(
            1,
            min(
                max_rows,
                sum([lane.backlog(cursor) for lane, cursor in self.cursors.items() if not (lane.done or lane.paused)]),
            ),
        )

    def next_turn(self, max_rows: int) -> dict[Lane, int]:
        """The lanes of the next pass, each with its count of mandatory rows."""
        if suspect := next((lane for lane in self.cursors if lane.failed_passes and not lane.paused), None):
            # It was in a pass that failed. Alone, it can harm no other lane, and takes no other's blame.
            return {suspect: min(max_rows, suspect.backlog(self.cursors[suspect]))}
        backlogs = self._backlogs()
        decoding = [lane for lane, backlog in backlogs.items() if backlog == 1]
        prompt_rows = sum(backlogs.values()) - len(decoding)
        # Prompts always get a quarter of the pass, or a full house of decoding lanes would starve them.
        room = max_rows - min(prompt_rows, max(1, max_rows // 4))
        if len(decoding) > room:
            decoding = sorted(decoding, key=lambda lane: self._last_turn.get(lane, 0))[:room]
            self._turns += 1
            self._last_turn |= dict.fromkeys(decoding, self._turns)
        turn = dict.fromkeys(decoding, 1)
        room = max_rows - len(turn)
        for lane, backlog in backlogs.items():
            if backlog > 1 and room:
                turn[lane] = min(backlog, room)
                room -= turn[lane]
        return turn

    def _backlogs(self) -> dict[Lane, int]:
        """Less what the target has from other lanes. A lane whose next page an older one is about to compute waits."""
        backlogs, prefixes, coming = {}, self._target.prefixes, set[Key]()
        for lane, cursor in self.cursors.items():
            if lane.paused:
                continue
            if lane.backlog(cursor) > 1:
                prefixes.skip_ahead(lane, cursor)
                if page := prefixes.next_page(lane, cursor):
                    if page in coming:
                        continue
                    coming.add(page)
            backlogs[lane] = lane.backlog(cursor)
        return backlogs
