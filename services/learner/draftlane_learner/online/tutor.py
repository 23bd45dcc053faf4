"""Trains one scope at a time, replays what comes of it, and nominates what is clearly better."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import safetensors.torch
import structlog
import torch
from torch import Tensor

from draftlane_learner.online.pace import Pace
from draftlane_learner.online.scopes import Pupil, Scopes, Studies
from draftlane_learner.training.replay import Replayed, Replayer, clear_gain
from draftlane_learner.training.student import Student
from draftlane_learner.training.trainer import ANCHORS_A_SAMPLE, SAMPLES_A_STEP, Trainer, count_tokens
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.samples import Sample

_POLL_SECONDS = 0.2
_NICENESS = 10  # so that a service on the same cores goes first
_LEAST_HELD_OUT = 8
_VISITS = 4  # to each new token, on average
_LEAST_STEPS = 16
_MOST_STEPS = 256
_WARM_UP_SHARE = 0.1
_FOCUS = 0.8
_LEAST_GAIN = 1.03  # in tokens a round. A trial would need thousands of lanes to show less


@dataclass(frozen=True, kw_only=True, repr=False)
class _Session:
    """A scope as it was when its session began."""

    pupil: Pupil
    studies: Studies
    for_training: Sequence[Sample]
    held_out: Sequence[Sample]
    new_tokens: int


class Tutor:
    def __init__(
        self, scopes: Scopes, student: Student, replayer: Replayer, target_output: Tensor, *, session_tokens: int
    ) -> None:
        self.num_steps = 0
        self._scopes = scopes
        self._student = student
        self._replayer = replayer
        self._target_output = target_output
        self._session_tokens = session_tokens
        self._first = student.version(torch.float32)
        self._trained: tuple[Pupil, Studies, Trainer] | None = None  # whose weights the student has now
        self._random = np.random.default_rng(0)

    def run(self, stopping: threading.Event) -> None:
        os.nice(_NICENESS)
        while not stopping.wait(_POLL_SECONDS):
            try:
                self.teach_each(stopping.is_set)
            except Exception as error:  # the text of any other error might quote a sample
                cause = str(error) if isinstance(error, DraftlaneError | OSError) else type(error).__name__
                structlog.get_logger().warning("a session of training failed", cause=cause)
                self._drop_trained()

    def teach_each(self, is_stopping: Callable[[], bool] = lambda: False) -> None:
        """Gives a session to each scope that is due one."""
        for pupil in self._scopes.pupils:
            if not is_stopping() and (session := self._begin(pupil)):
                try:
                    self._teach(session, is_stopping)
                finally:
                    pupil.activity = "resting" if session.studies.pace.is_resting else "collecting"
            self._let_go_of_forgotten()
        self._let_go_of_forgotten()

    def _let_go_of_forgotten(self) -> None:
        if self._trained and not self._scopes.has(self._trained[0]):
            self._drop_trained()

    def _drop_trained(self) -> None:
        self._trained = None
        self._student.take_version(self._first)
        for parameter in self._student.parameters.values():
            parameter.grad = None

    def _begin(self, pupil: Pupil) -> _Session | None:
        with self._scopes.lock:
            scope = pupil.scope
            samples = pupil.samples
            if not pupil.studies or pupil.studies.lineage != scope.lineage:
                pupil.studies = Studies(Pace(self._session_tokens), scope.lineage)
            pace = pupil.studies.pace
            can_judge = samples.for_training and len(samples.held_out) >= _LEAST_HELD_OUT
            if scope.record.is_pinned or not (can_judge and pace.is_due(samples.tokens_ever, scope.tokens_a_round)):
                return None
            session = _Session(
                pupil=pupil,
                studies=pupil.studies,
                for_training=list(samples.for_training),
                held_out=list(samples.held_out),
                new_tokens=pace.new_tokens(samples.tokens_ever),
            )
            pace.note_start(samples.tokens_ever, scope.tokens_a_round)
            return session

    def _teach(self, session: _Session, is_stopping: Callable[[], bool]) -> None:
        pupil = session.pupil
        scope = pupil.scope

        def is_wanted() -> bool:
            is_unchanged = self._scopes.has(pupil) and scope.lineage == session.studies.lineage
            return is_unchanged and not (scope.record.is_pinned or is_stopping())

        pupil.activity = "training"
        self._train(session, is_wanted)
        if is_wanted():
            pupil.activity = "replaying"
            self._judge(session)

    def _train(self, session: _Session, is_wanted: Callable[[], bool]) -> None:
        """Takes half of each step's samples from those that are new, and half from all."""
        student = self._student
        studies = session.studies
        if not (self._trained and self._trained[1] is studies):
            student.take_version(studies.weights or self._weights_of(session.pupil.scope.record.version) or self._first)
            self._trained = session.pupil, studies, Trainer(student, is_from_nothing=False)
        trainer = self._trained[2]
        samples = session.for_training
        student.adapt_vocabulary(count_tokens(samples, len(self._target_output)), self._target_output)
        latest_first = accumulate(len(each.anchors) for each in reversed(samples))
        num_new = max(1, sum(total <= session.new_tokens for total in latest_first))
        steps = math.ceil(_VISITS * session.new_tokens / (SAMPLES_A_STEP * ANCHORS_A_SAMPLE))
        steps = min(_MOST_STEPS, max(_LEAST_STEPS, steps))
        for step in range(steps):
            if not is_wanted():
                break
            backs = self._random.integers([num_new, len(samples)] * (SAMPLES_A_STEP // 2))
            rate = min((step + 1) / (_WARM_UP_SHARE * steps), 1 - step / steps)
            trainer.step([samples[-1 - back] for back in backs], self._random, rate=rate, focus=_FOCUS)
            self.num_steps += 1
        studies.weights = student.version()

    def _judge(self, session: _Session) -> None:
        pupil = session.pupil
        weights = session.studies.weights
        assert weights
        with self._scopes.lock:
            version = pupil.scope.record.version
            candidate = pupil.scope.record.candidate
        found = self._replayer.replay(session.held_out, weights)
        present = self._replayer.replay(session.held_out, self._weights_of(version))
        gain = clear_gain(present, found)
        session.studies.pace.note_gain(gain, against=version)
        structlog.get_logger().info(
            "trained",
            scope=pupil.name,
            replayed=len(found),
            tokens_a_round=round(Replayed.total(found).tokens_a_round, 3),
            present_tokens_a_round=round(Replayed.total(present).tokens_a_round, 3),
        )
        if gain < _LEAST_GAIN or not pupil.scope.takes_candidates:
            return
        if candidate and candidate == pupil.scope.record.candidate:
            on_trial = self._replayer.replay(session.held_out, self._weights_of(candidate))
            if clear_gain(on_trial, found) < _LEAST_GAIN:
                return
        self._scopes.nominate(pupil, safetensors.torch.save(weights), against=version)

    def _weights_of(self, version: str) -> dict[str, Tensor] | None:
        return safetensors.torch.load(self._scopes.read_version(version)) if version else None
