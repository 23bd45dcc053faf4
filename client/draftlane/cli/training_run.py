"""The folder and the clock of one run of `train-head`, which both outlive a kill."""

import fcntl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import FiniteFloat

from draftlane.errors import DraftlaneError
from draftlane_proto.stored import write_stored
from draftlane_proto.stored_types import read_stored_as

_FORMAT_VERSION = 1
_WRITING_SHARE = 0.5  # of the time, for the target's replies
_SAVING_SECONDS = 5.0


@dataclass
class _Spent:
    seconds: FiniteFloat = 0.0
    writing_seconds: FiniteFloat = 0.0  # since the first start, so that loading is counted too
    written_for_seconds: FiniteFloat = 0.0  # the whole time that it had been given when its replies were last finished


@dataclass
class _Stored:
    settings: dict[str, object]
    spent: _Spent


class TrainingRun:
    def __init__(self, work: Path, settings: Mapping[str, object], seconds: float, began: float) -> None:
        """`settings` are named by their flags, and must be those of any earlier start. `began` is this start's time."""
        self.work = work
        self._path = work / "run.json"
        self._settings = dict(settings)
        self._seconds = seconds
        self._spent = _Spent()
        if self._path.exists():
            stored = read_stored_as(_Stored, self._path, "training-run", _FORMAT_VERSION)
            for flag, value in settings.items():
                if stored.settings.get(flag) != value:
                    raise DraftlaneError(
                        f"{work.parent} holds a run with another {flag}: give another --out, or delete it"
                    )
            self._spent = stored.spent
        self._saved_at = began
        self.deadline = self._saved_at + seconds - self._spent.seconds
        self._is_writing = self._spent.written_for_seconds < seconds

    @classmethod
    @contextmanager
    def open(cls, out: Path, settings: Mapping[str, object], seconds: float, began: float) -> Iterator["TrainingRun"]:
        work = out / "work"
        if out.exists() and not (work / "lock").exists() and any(out.iterdir()):
            raise DraftlaneError(f"{out} is not empty, and holds no run to resume: give another --out")
        out.mkdir(parents=True, exist_ok=True)
        work.mkdir(mode=0o700, exist_ok=True)
        with (work / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DraftlaneError(f"another run is using {out}") from None
            yield cls(work, settings, seconds, began)

    @property
    def writing_seconds_left(self) -> float:
        if not self._is_writing:
            return 0.0
        now = time.monotonic()
        own = _WRITING_SHARE * self._seconds - self._spent.writing_seconds - (now - self._saved_at)
        return max(0.0, min(own, self.deadline - now))

    def end_writing(self) -> None:
        self._spent.written_for_seconds = max(self._seconds, self._spent.written_for_seconds)
        self.save()
        self._is_writing = False

    def save_if_due(self) -> None:
        if time.monotonic() > self._saved_at + _SAVING_SECONDS or not self._path.exists():
            self.save()

    def save(self) -> None:
        elapsed = time.monotonic() - self._saved_at
        self._saved_at += elapsed
        self._spent.seconds += elapsed
        if self._is_writing:
            self._spent.writing_seconds += elapsed
        content = {"settings": self._settings, "spent": asdict(self._spent)}
        write_stored(self._path, "training-run", _FORMAT_VERSION, content)
