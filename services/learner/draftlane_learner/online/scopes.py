"""All of a learner's scopes, with their samples and their files. Any thread may call it."""

import hashlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import structlog
from torch import Tensor

from draftlane_host.service import NotNowError
from draftlane_learner.online.memory import Samples, trim
from draftlane_learner.online.pace import Pace
from draftlane_learner.online.scope import Record, Scope
from draftlane_learner.online.store import Store
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.samples import Sample
from draftlane_proto.scopes import MOST_TRANSIT_SECONDS, Action, LaneResult, ScopeState, check_scope

MOST_SCOPES = 256


@dataclass(repr=False)
class Studies:
    """What the tutor keeps of a scope between its sessions."""

    pace: Pace
    lineage: int
    weights: dict[str, Tensor] | None = None  # where the last session ended, whether or not that was nominated


@dataclass(eq=False, repr=False)
class Pupil:
    """All that the learner has of one scope. Forgetting the scope lets go of this."""

    scope: Scope
    samples: Samples = field(default_factory=Samples)
    activity: str = "collecting"
    studies: Studies | None = None

    @property
    def name(self) -> str:
        return self.scope.record.name


class Scopes:
    def __init__(self, store: Store, *, sample_bytes: int, kept_versions: int) -> None:
        self.lock = threading.RLock()  # which whoever reads a pupil must hold
        self._store = store
        self._sample_bytes = sample_bytes
        self._kept_versions = kept_versions
        self._pupils = {record.name: self._new_pupil(record) for record in store.records()}
        self._refused_until: dict[str, float] = {}  # by forgotten scope, for the lanes that began before then
        for pupil in self._pupils.values():
            store.save(pupil.scope.record)

    @property
    def pupils(self) -> list[Pupil]:
        with self.lock:
            return list(self._pupils.values())

    def has(self, pupil: Pupil) -> bool:
        return self._pupils.get(pupil.name) is pupil

    def states(self) -> list[ScopeState]:
        with self.lock:
            return [
                each.scope.state(activity=each.activity, sample_tokens=each.samples.num_tokens) for each in self.pupils
            ]

    def add_sample(self, name: str, sample: Sample, age_seconds: float) -> None:
        with self.lock:
            if name in self._refused_until and time.monotonic() - age_seconds <= self._refused_until[name]:
                return
            if name not in self._pupils:
                if len(self._pupils) >= MOST_SCOPES:
                    raise NotNowError(f"it has {MOST_SCOPES} scopes already: forget one")
                self._pupils[name] = self._new_pupil(Record(check_scope(name)))
            self._pupils[name].samples.add(sample)
            trim((each.samples for each in self._pupils.values()), self._sample_bytes)

    def add_results(self, results: Sequence[LaneResult]) -> None:
        with self.lock:
            for result in results:
                if (pupil := self._pupils.get(result.scope)) and pupil.scope.observe(result):
                    self._save(pupil)

    def nominate(self, pupil: Pupil, content: bytes, *, against: str) -> None:
        """Puts a version on trial, unless the one that it has beaten has been replaced meanwhile."""
        digest = hashlib.sha256(content).hexdigest()
        with self.lock:
            record = pupil.scope.record
            is_new = digest not in record.digests
            if self.has(pupil) and is_new and pupil.scope.takes_candidates and record.version == against:
                self._store.write_version(pupil.name, digest, content)
                pupil.scope.nominate(digest)
                self._save(pupil)

    def read_version(self, digest: str) -> bytes:
        with self.lock:
            pupil = next((each for each in self.pupils if digest in each.scope.record.digests), None)
        if not pupil:
            raise InvalidRequestError("it has no such version")
        if content := self._store.read_version(pupil.name, digest):
            return content
        with self.lock:
            if self.has(pupil) and digest in pupil.scope.record.digests:
                pupil.scope.note_damage(digest)
                self._save(pupil)
        raise InvalidRequestError("the file of that version is damaged, so the version has been dropped")

    def command(self, name: str, action: Action, version: str) -> None:
        with self.lock:
            pupil = self._pupils.get(check_scope(name))
            if action == "forget":
                self._forget(name)
                return
            if not pupil:
                raise InvalidRequestError(f"nothing has been learnt for scope {name}")
            if action == "pin":
                pupil.scope.pin(version)
            elif action == "unpin":
                pupil.scope.unpin()
            else:
                pupil.scope.roll_back()
            self._save(pupil)

    def _forget(self, name: str) -> None:
        """A scope that is not known may still have samples on their way, so they are refused in any case."""
        self._refused_until[name] = time.monotonic() + MOST_TRANSIT_SECONDS
        had_files = self._store.forget(name)
        if not (self._pupils.pop(name, None) or had_files):
            raise InvalidRequestError(f"nothing has been learnt for scope {name}")
        structlog.get_logger().info("scope forgotten", scope=name)

    def _new_pupil(self, record: Record) -> Pupil:
        return Pupil(Scope(record, kept_versions=self._kept_versions, clock=time.time))

    def _save(self, pupil: Pupil) -> None:
        record = pupil.scope.record
        latest = record.history[-1].kind if record.history else ""
        log = structlog.get_logger()
        log.info("scope changed", scope=record.name, why=latest, version=record.version, candidate=record.candidate)
        self._store.save(record)
