"""The LoRA adapters that coordinators have sent, in the memory reserved at start.

An upload is read and laid out on its own thread. It takes the model's turn only to find room, and to queue its copies.
"""

import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from draftlane_host.lane_table import AdapterMissingError, LaneTable
from draftlane_host.model_lock import AbandonedError, ModelLock
from draftlane_proto.adapter import MAX_CONFIG_BYTES, MAX_WEIGHTS_BYTES, begin_digest
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.messages import Entry
from draftlane_runtime.adapters import AdapterPool, Lines
from draftlane_runtime.backend.adapters import LINE_BYTES, NO_ADAPTER
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.lora import read_adapter

_IDLE_SECONDS = 30.0  # after this long with no row, an adapter gives way though it has lanes, or has yet to get any
_POLL_SECONDS = 0.05
_LINES_A_TURN = 2**24 // LINE_BYTES


@dataclass(eq=False)
class _Resident:
    digest: str
    lines: range
    used_at: float
    was_used: bool = False
    is_leaving: bool = False  # another waits for its memory, so it takes no new lane


class Adapters:
    """`put` takes the model's turn as it needs to. The other methods must be called in that turn."""

    def __init__(self, pool: AdapterPool | None, lanes: LaneTable, lock: ModelLock, clock: Callable[[], float]) -> None:
        self._pool = pool
        self._lanes = lanes
        self._lock = lock
        self._clock = clock
        self._residents: dict[str, _Resident] = {}
        # One upload at a time takes host memory, and one check beside it.
        self._loading = threading.Lock()
        self._checking = threading.Lock()

    @property
    def total_bytes(self) -> int:
        return len(self._pool.room) * LINE_BYTES if self._pool else 0

    @property
    def used_bytes(self) -> int:
        return sum(len(each.lines) for each in self._residents.copy().values()) * LINE_BYTES

    def place_for(self, entry: Entry) -> int:
        """Returns what the entry's spans give as their adapter, or raises a refusal."""
        if not entry.adapter_digest:
            return NO_ADAPTER
        resident = self._residents.get(entry.adapter_digest)
        if not resident or (resident.is_leaving and resident.was_used and entry.key not in self._lanes):
            raise AdapterMissingError
        resident.used_at = self._clock()
        resident.was_used = True
        return resident.lines.start

    def put(
        self, digest: str, config: bytes, pieces: Iterable[bytes], *, only_check: bool, is_wanted: Callable[[], bool]
    ) -> None:
        if not self._pool:
            raise InvalidRequestError("this target has no memory for adapters: give it --enable-lora or --lora-memory")
        if (resident := self._residents.get(digest)) and (only_check or not resident.is_leaving):
            return
        with _holding(self._checking if only_check else self._loading, is_wanted):
            if digest in self._residents:
                return
            by_rank = _receive(digest, config, pieces, self._pool)
            if (size := by_rank[0].nbytes) > self.total_bytes:
                raise InvalidRequestError(
                    f"it takes {size:,} bytes, and the target's --lora-memory has room for {self.total_bytes:,}"
                )
            if not only_check:
                lines = self._make_room(len(by_rank[0]), is_wanted)
                self._write(lines, by_rank, is_wanted)
                self._residents = self._residents | {digest: _Resident(digest, lines, self._clock())}

    def _make_room(self, count: int, is_wanted: Callable[[], bool]) -> range:
        """Drops idle adapters. If that is not enough, it waits for the lanes of others to end, and lets in no more."""
        leaving: Sequence[_Resident] = ()
        try:
            while True:
                with self._lock.turn(is_wanted):
                    busy = self._busy()
                    for each in leaving:
                        each.is_leaving = False
                    lines, leaving = self._choose_lines(count, busy, leaving)
                    if busy.isdisjoint(leaving):
                        self._residents = {key: each for key, each in self._residents.items() if each not in leaving}
                        return lines
                    for each in leaving:
                        each.is_leaving = True
                time.sleep(_POLL_SECONDS)
        finally:
            for each in leaving:
                each.is_leaving = False

    def _busy(self) -> set[_Resident]:
        with_lanes = self._lanes.adapter_digests
        recent = (each for each in self._residents.values() if self._clock() - each.used_at < _IDLE_SECONDS)
        return {each for each in recent if each.digest in with_lanes or not each.was_used}

    def _choose_lines(
        self, count: int, busy: set[_Resident], chosen_before: Sequence[_Resident]
    ) -> tuple[range, list[_Resident]]:
        """Returns that many lines, and the adapters that are in them. The idle and the longest unused go first."""
        assert self._pool
        kept = sorted(self._residents.values(), key=lambda each: each.lines.start)
        in_turn = sorted(kept, key=lambda each: (each in busy, each not in chosen_before, each.used_at))
        while (start := _first_gap(self._pool.room, [each.lines for each in kept], count)) is None:
            kept.remove(in_turn.pop(0))
        end = start + count
        in_the_way = [each for each in self._residents.values() if each.lines.start < end and start < each.lines.stop]
        return range(start, end), in_the_way

    def _write(self, lines: range, by_rank: Sequence[Lines], is_wanted: Callable[[], bool]) -> None:
        assert self._pool
        for first in range(0, len(lines), _LINES_A_TURN):
            with self._lock.turn(is_wanted):
                wait = self._pool.write(lines[first], [each[first : first + _LINES_A_TURN] for each in by_rank])
            wait()


@contextmanager
def _holding(lock: threading.Lock, is_wanted: Callable[[], bool]) -> Iterator[None]:
    while not lock.acquire(timeout=1):
        if not is_wanted():
            raise AbandonedError
    try:
        yield
    finally:
        lock.release()


def _first_gap(room: range, taken: Sequence[range], count: int) -> int | None:
    """Where the first run of that many free lines starts. `taken` is in order."""
    starts = [room.start, *(each.stop for each in taken)]
    ends = [*(each.start for each in taken), room.stop]
    return next((start for start, end in zip(starts, ends, strict=True) if end - start >= count), None)


def _receive(digest: str, config: bytes, pieces: Iterable[bytes], pool: AdapterPool) -> list[Lines]:
    if len(config) > MAX_CONFIG_BYTES:
        raise InvalidRequestError(f"its config is over the limit of {MAX_CONFIG_BYTES} bytes")
    hashed = begin_digest(config)
    with tempfile.NamedTemporaryFile(prefix="draftlane-adapter-") as file:
        for piece in pieces:
            if file.tell() + len(piece) > MAX_WEIGHTS_BYTES:
                raise InvalidRequestError(f"its weights are over the limit of {MAX_WEIGHTS_BYTES} bytes")
            hashed.update(piece)
            file.write(piece)
        file.flush()
        if hashed.hexdigest() != digest:
            raise InvalidRequestError("it is cut short, or does not match its digest")
        try:
            return read_adapter(config, Path(file.name), pool)
        except ModelError as error:
            raise InvalidRequestError(str(error)) from None
