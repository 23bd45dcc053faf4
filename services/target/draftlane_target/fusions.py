"""The fusions that heads have sent, in the slots reserved at start. An upload never takes the model's turn."""

import hashlib
import threading
from collections.abc import Callable, Iterable

import numpy as np

from draftlane_host.service import NotNowError
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.fusion import PIECE_BYTES, Fusion
from draftlane_runtime.model import Model
from draftlane_runtime.taps import PlacedFusion

_IDLE_SECONDS = 3.0  # before a fusion, or an upload that has stopped, gives way to another
_EXPONENT = 0x7F80  # of a bf16


class Fusions:
    def __init__(self, model: Model, clock: Callable[[], float]) -> None:
        self._backend = model.backend
        self._config = model.runner.config
        self._clock = clock
        self._matrices = model.runner.taps.matrices if model.runner.taps else []
        self.max_taps = len(self._matrices)
        self._lock = threading.Lock()  # for uploads. A pass only looks a fusion up, and must not wait for one
        self._ready: dict[str, PlacedFusion] = {}
        self._placed: set[PlacedFusion] = set()  # those too that are still on their way
        self._used_at: dict[int, float] = {}  # by first slot

    @property
    def digests(self) -> list[str]:
        return list(self._ready)

    def use(self, digest: str) -> PlacedFusion | None:
        if placed := self._ready.get(digest):
            self._used_at[placed.slots[0]] = self._clock()
        return placed

    def put(self, fusion: Fusion, pieces: Iterable[bytes]) -> None:
        if cause := fusion.misfit(self._config.hidden_size, len(self._config.cache_specs), self.max_taps):
            raise InvalidRequestError(f"the head does not suit this target: {cause}")
        if self.use(fusion.digest):
            return
        placed = self._place(fusion)
        digest = hashlib.sha256()
        unwritten = bytearray()
        num_written = 0
        try:
            for piece in pieces:
                digest.update(piece)
                unwritten += piece
                if num_written * fusion.vector_bytes + len(unwritten) > fusion.weight_bytes:
                    raise InvalidRequestError(f"the fusion's weights are longer than {fusion.weight_bytes} bytes")
                while count := self._write(placed, num_written, unwritten):
                    del unwritten[: count * fusion.vector_bytes]
                    num_written += count
            if num_written * fusion.vector_bytes < fusion.weight_bytes or fusion.with_digest(digest) != fusion:
                raise InvalidRequestError("the fusion's weights are cut short, or do not match its digest")
            with self._lock:
                self._keep(placed)
                self._ready[fusion.digest] = placed
        except BaseException:
            with self._lock:
                self._placed.discard(placed)
            raise

    def _place(self, fusion: Fusion) -> PlacedFusion:
        with self._lock:
            cutoff = self._clock() - _IDLE_SECONDS
            by_age = sorted(self._placed, key=self._last_use)
            kept = set(by_age)
            idle = [each for each in by_age if self._last_use(each) < cutoff]
            if any(each.fusion == fusion and each not in idle for each in kept):
                raise NotNowError("another call is bringing the same fusion")
            kept -= {each for each in idle if each.fusion == fusion}
            while len(free := self._free_slots(kept)) < len(fusion.taps):
                if not idle:
                    raise NotNowError(f"other heads are using its {self.max_taps} taps: see the target's --head-memory")
                kept.discard(idle.pop(0))
            self._ready = {digest: each for digest, each in self._ready.items() if each in kept}
            self._placed = kept | {placed := PlacedFusion(fusion, free[: len(fusion.taps)])}
            self._keep(placed)
            return placed

    def _last_use(self, placed: PlacedFusion) -> float:
        return self._used_at[placed.slots[0]]

    def _free_slots(self, placed: Iterable[PlacedFusion]) -> list[int]:
        return sorted(set(range(self.max_taps)).difference(*(each.slots for each in placed)))

    def _keep(self, placed: PlacedFusion) -> None:
        if placed not in self._placed:
            raise NotNowError("the upload paused, and another took its place")
        self._used_at[placed.slots[0]] = self._clock()

    def _write(self, placed: PlacedFusion, num_written: int, unwritten: bytearray) -> int:
        """Some whole outputs of one tap's matrix, few enough not to hold a pass up. Returns how many."""
        width = placed.fusion.hidden_size
        size = placed.fusion.vector_bytes
        tap, first = divmod(num_written, width)
        if count := min(len(unwritten) // size, width - first, PIECE_BYTES // size):
            weights = np.frombuffer(unwritten[: count * size], np.int16).reshape(count, width)
            if (
                weights & _EXPONENT == _EXPONENT
            ).any():  # times the zeros of another fusion's rows, it would spoil them
                raise InvalidRequestError("the fusion's weights are not finite")
            with self._lock:
                self._keep(placed)
                self._backend.write_outputs(self._matrices[placed.slots[tap]], first, weights)
        return count
