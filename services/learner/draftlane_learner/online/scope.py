"""Which version drafts for one scope, and why. It does no I/O: its owner stores it, and deletes what it lets go of."""

from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from draftlane_learner.online.contest import Contest, chance_for_trial
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.scopes import FIRST_HEAD, FIRST_HEAD_NAME, Event, LaneResult, ScopeState

MOST_TRIAL_LANES = 2000
_PROTECTED_LANES = 128  # of a trial, before a newer candidate may take its place
_ODDS_TO_REJECT = 50
_ODDS_TO_ROLL_BACK = 5000  # this contest never ends, so chance would reach lower odds too often
_RECENT_LANES = 200
_KEPT_EVENTS = 32
_LEAST_DIGITS = 4


@dataclass
class Record:
    """All that outlives a restart."""

    name: str
    version: str = FIRST_HEAD
    candidate: str = ""
    promoted: list[str] = field(default_factory=list)  # those that are kept, oldest first
    is_pinned: bool = False
    trials: int = 0
    promotions: int = 0
    rollbacks: int = 0
    history: list[Event] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def digests(self) -> list[str]:
        return [*self.promoted, self.candidate] if self.candidate else list(self.promoted)


class Scope:
    def __init__(self, record: Record, *, kept_versions: int, clock: Callable[[], float]) -> None:
        self.record = record
        self.lineage = 0  # rises when training must start again from the version that drafts
        self._kept_versions = kept_versions
        self._clock = clock
        self._trial = Contest()
        self._floor = Contest(forgives=True)
        self._recent: deque[LaneResult] = deque(maxlen=_RECENT_LANES)
        if record.candidate:  # its trial starts again, which is one more chance to be wrong
            record.trials += 1

    @property
    def takes_candidates(self) -> bool:
        record = self.record
        return not record.is_pinned and (not record.candidate or self._trial.num_lanes >= _PROTECTED_LANES)

    @property
    def tokens_a_round(self) -> float | None:
        rounds = sum(each.rounds for each in self._recent)
        return sum(each.tokens for each in self._recent) / rounds if rounds else None

    def state(self, *, activity: str, sample_tokens: int) -> ScopeState:
        record = self.record
        trials = sum(each.trials for each in self._recent)
        plain_ms = sum(each.plain_ms for each in self._recent)
        return ScopeState(
            name=record.name,
            version=record.version,
            candidate=record.candidate,
            versions=record.digests,
            is_pinned=record.is_pinned,
            activity="pinned" if record.is_pinned else activity,
            sample_tokens=sample_tokens,
            acceptance=sum(each.hits for each in self._recent) / trials if trials else None,
            tokens_a_round=self.tokens_a_round,
            time_saved=1 - sum(each.spent_ms for each in self._recent) / plain_ms if plain_ms else None,
            promotions=record.promotions,
            rollbacks=record.rollbacks,
            history=list(record.history),
        )

    def nominate(self, digest: str) -> None:
        self._end_trial("superseded")
        self.record.candidate = digest
        self.record.trials += 1
        self._trial = Contest()
        self._note("nominated", digest)

    def observe(self, result: LaneResult) -> bool:
        """Takes in how a lane did. Returns whether the record has changed."""
        record = self.record
        if result.version == record.version:
            self._recent.append(result)
        if record.is_pinned or result.rival is None or result.rival == result.version:
            return False
        pair = {result.version, result.rival}
        is_challenger = result.version != record.version
        time_saved = max(-1.0, 1 - result.spent_ms / result.plain_ms)
        if record.candidate and pair == {record.version, record.candidate}:
            self._trial.add(is_challenger=is_challenger, time_saved=time_saved, tokens=result.tokens)
            return self._judge_trial()
        if pair == {record.version, FIRST_HEAD}:
            self._floor.add(is_challenger=is_challenger, time_saved=time_saved, tokens=result.tokens)
            if self._floor.odds_for_challenger >= _ODDS_TO_ROLL_BACK:
                self._withdraw("fell below the first head", FIRST_HEAD)
                return True
        return False

    def pin(self, wanted: str) -> None:
        """`wanted` is as in CommandRequest."""
        record = self.record
        found = [each for each in record.promoted if len(wanted) >= _LEAST_DIGITS and each.startswith(wanted)]
        if wanted in ("", FIRST_HEAD_NAME):
            found = [FIRST_HEAD if wanted else record.version]
        if len(found) != 1:
            kept = ", ".join([FIRST_HEAD_NAME, *(each[:12] for each in record.promoted)])
            raise InvalidRequestError(f"the version must be one of {kept}")
        self._end_trial("withdrawn")
        if found[0] != record.version:
            self._use(found[0])
            self.lineage += 1
        record.is_pinned = True
        self._note("pinned", record.version)

    def unpin(self) -> None:
        if self.record.is_pinned:
            self.record.is_pinned = False
            self._note("unpinned", self.record.version)

    def roll_back(self) -> None:
        record = self.record
        if not record.version:
            raise InvalidRequestError(f"scope {record.name} already has the first head")
        self._withdraw("rolled back", [FIRST_HEAD, *record.promoted][record.promoted.index(record.version)])

    def note_damage(self, digest: str) -> None:
        """Lets go of a version whose file can no longer be read."""
        record = self.record
        if digest == record.candidate:
            self._end_trial("damaged")
        elif digest == record.version:
            self._withdraw("damaged", FIRST_HEAD)
        elif digest in record.promoted:
            record.promoted.remove(digest)

    def _judge_trial(self) -> bool:
        record = self.record
        trial = self._trial
        if trial.odds_for_challenger >= 1 / chance_for_trial(record.trials):
            record.promoted = [*record.promoted, record.candidate][-self._kept_versions :]
            record.promotions += 1
            self._use(record.candidate)
            self._end_trial("promoted")
        elif trial.odds_for_holder >= _ODDS_TO_REJECT or trial.num_lanes >= MOST_TRIAL_LANES:
            self._end_trial("rejected")
        return not record.candidate

    def _withdraw(self, why: str, successor: str) -> None:
        record = self.record
        self._end_trial("withdrawn")
        self._note(why, record.version)
        record.promoted.remove(record.version)
        record.rollbacks += 1
        self.lineage += 1
        self._use(successor)

    def _use(self, version: str) -> None:
        self.record.version = version
        self._floor = Contest(forgives=True)
        self._recent.clear()

    def _end_trial(self, why: str) -> None:
        if self.record.candidate:
            self._note(why, self.record.candidate)
            self.record.candidate = ""

    def _note(self, kind: str, version: str) -> None:
        event = Event(at_seconds=self._clock(), kind=kind, version=version)
        self.record.history = [*self.record.history, event][-_KEPT_EVENTS:]
