"""One run of `train-head`: what it starts from, the replies that it is given, and its training against the clock."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from draftlane_learner.offline.corpus import Corpus
from draftlane_learner.offline.export import WEIGHTS_FILE, write_checkpoint, write_student
from draftlane_learner.offline.new_head import HeadShape, fusion_for, new_head
from draftlane_learner.offline.survey import Survey
from draftlane_learner.training.replay import Replayed, Replayer
from draftlane_learner.training.student import Student
from draftlane_learner.training.trainer import ANCHORS_A_SAMPLE, SAMPLES_A_STEP, Trainer, choose_device
from draftlane_proto.errors import DraftlaneError
from draftlane_proto.sampling import FIXED_DEPTH
from draftlane_proto.stored import write_stored
from draftlane_runtime.loading.load import find_head_or_mtp, load_stored_head
from draftlane_runtime.loading.mtp import MtpLayer
from draftlane_runtime.loading.stored_head import StoredHead
from draftlane_runtime.loading.target_tables import OUTPUT, TargetTables
from draftlane_runtime.model import ModelOptions

REPORT_FILE = "training.json"
_REPORT_VERSION = 1
_MOST_EPOCHS = 16  # after which it only learns the replies by heart
_WARM_UP_STEPS = 40
_DECAYING_SHARE = 0.5  # of the training, at its end
_FOCUS_REACHED_AT = 0.5
_MOST_FOCUS = 0.8
_CHECKS = 8  # at least, over the whole training
_MOST_SECONDS_UNSAVED = 300.0
_MOST_CHECKING_SHARE = 0.2
_CHECK_ALLOWANCE = 1.5  # for the last check, as a multiple of the time of the one before
_REPLAY_CACHE_SHARE = 0.1


@dataclass
class Standing:
    """How far the training has come."""

    progress: float = 0.0  # from 0 to 1
    steps: int = 0
    anchors: int = 0
    acceptance: float = 0.0  # of first drafts in the latest steps, on the replies that it is trained on
    first: dict[str, int] = field(default_factory=dict)  # these two are the counts of Replayed
    best: dict[str, int] = field(default_factory=dict)

    @property
    def best_tokens_a_round(self) -> float:
        return Replayed(**self.best).tokens_a_round


class _Check(NamedTuple):
    progress: float
    ended_at: float
    seconds: float


class Course:
    def __init__(
        self,
        *,
        out: Path,
        work: Path,
        target_model: str,
        revision: str | None,
        start: str | None,
        shape: dict[str, int],
        device: str,
    ) -> None:
        """It goes on from the head or the MTP layer of `start`. Otherwise `shape` has fields of HeadShape."""
        self._out = out
        self._work = work
        self._shape = HeadShape(**shape)
        self._device = choose_device(device, None)
        self._target = TargetTables(target_model, revision)
        self._read_output = self._target.read()[OUTPUT]
        self._options = ModelOptions(
            device=device,
            quantize="auto",
            cpu_arithmetic="fastest",
            cache_fraction=_REPLAY_CACHE_SHARE,
            target_model=str(self._target.checkpoint.folder),  # so that no later check asks the hub again
        )
        self._start = None
        if start:
            own_revision = revision if start == target_model else None
            self._start = find_head_or_mtp(start, replace(self._options, revision=own_revision))
        self.fusion = (self._start.fusion if self._start else fusion_for(self._target)).as_raw()
        self.tokenizer_fingerprint = self._target.vocabulary.fingerprint
        self.is_on_cpu = self._device.type == "cpu"
        self.is_mtp = isinstance(self._start, MtpLayer)
        self.corpus = Corpus(work / "replies", self.fusion.vector_bytes)
        self._last_check = _Check(0.0, 0.0, 0.0)

    def train(self, deadline: float, show: Callable[[Standing], None]) -> dict[str, Any]:
        """Trains until `deadline` on the monotonic clock, and leaves the best head in `out`. Returns the report."""
        survey = Survey.of(self.corpus, self._target.shape.vocab_size)
        student = Student(self._start or self._untrained(survey), self._device, tap_scales=survey.tap_scales)
        trainer = Trainer(student, is_from_nothing=not self._start)
        standing = self._resume(student, trainer)
        self._check(student, trainer, standing, survey)
        student.adapt_vocabulary(survey.token_counts, self._read_output())
        try:
            for _ in self._steps(student, trainer, standing, survey, deadline):
                show(standing)
                if self._is_check_due(standing):
                    self._check(student, trainer, standing, survey)
        except torch.OutOfMemoryError as error:
            raise DraftlaneError(f"{self._device} has too little free memory to train this head") from error
        self._check(student, trainer, standing, survey)
        return self._report(standing, survey)

    def _steps(
        self, student: Student, trainer: Trainer, standing: Standing, survey: Survey, deadline: float
    ) -> Iterator[None]:
        """Trains until the time or the replies are used up. It yields after each step, and leaves time for a check."""
        names = list(survey.num_anchors)
        sizes = np.array(list(survey.num_anchors.values()))
        most_anchors = _MOST_EPOCHS * int(sizes.sum())
        # A reply is drawn as often as makes each of its anchors about as likely as any other.
        chances = np.maximum(sizes, ANCHORS_A_SAMPLE) / np.maximum(sizes, ANCHORS_A_SAMPLE).sum()
        if standing.progress >= 1 and standing.anchors < most_anchors:  # it has been given more time
            standing.progress = 1 - _DECAYING_SHARE
        while standing.progress < 1:
            began = time.monotonic()
            seconds_left = deadline - _CHECK_ALLOWANCE * self._last_check.seconds - began
            if seconds_left <= 0:
                break
            random = np.random.default_rng(standing.steps)
            drawn = random.choice(len(names), SAMPLES_A_STEP, p=chances)
            rate = min(1, (standing.steps + 1) / _WARM_UP_STEPS, (1 - standing.progress) / _DECAYING_SHARE)
            focus = _MOST_FOCUS * (1 if self._start else min(1, standing.progress / _FOCUS_REACHED_AT))
            samples = self.corpus.read_all([names[index] for index in drawn])
            acceptance = trainer.step(samples, random, rate=rate, focus=focus)
            standing.acceptance += (acceptance - standing.acceptance) / min(20, standing.steps + 1)
            standing.steps += 1
            anchors = int(np.minimum(sizes[drawn], ANCHORS_A_SAMPLE).sum())
            of_time = (time.monotonic() - began) / seconds_left
            of_replies = anchors / max(1, most_anchors - standing.anchors)
            standing.anchors += anchors
            standing.progress = min(1.0, standing.progress + (1 - standing.progress) * max(of_time, of_replies))
            yield
        standing.progress = 1.0

    def _is_check_due(self, standing: Standing) -> bool:
        last = self._last_check
        since = time.monotonic() - last.ended_at
        is_time = standing.progress - last.progress > 1 / _CHECKS or since > _MOST_SECONDS_UNSAVED
        return is_time and standing.progress < 1 and last.seconds < _MOST_CHECKING_SHARE * since

    def _untrained(self, survey: Survey) -> StoredHead:
        folder = self._work / "untrained"
        if not (folder / WEIGHTS_FILE).exists():
            made = new_head(self._target, self._shape, token_mass=survey.token_mass, tap_scales=survey.tap_scales)
            write_checkpoint(folder, *made)
        return find_head_or_mtp(str(folder), self._options)

    def _resume(self, student: Student, trainer: Trainer) -> Standing:
        standing = Standing()
        if (path := self._work / "checkpoint.pt").exists():
            fields, weights, moments = torch.load(path, weights_only=True, map_location="cpu")
            standing = Standing(**fields)
            student.take_version(weights)
            for optimizer, own in zip(trainer.optimizers, moments, strict=True):
                optimizer.load_state_dict(own)
        return standing

    def _check(self, student: Student, trainer: Trainer, standing: Standing, survey: Survey) -> None:
        """Serves the head as it would be written, keeps it if it is the best so far, and saves the training."""
        began = time.monotonic()
        latest = self._work / "latest"
        write_student(latest, student)
        with closing(Replayer(load_stored_head(find_head_or_mtp(str(latest), self._options), self._options))) as head:
            samples = list(map(student.with_features, self.corpus.read_all(survey.kept_back)))
            found = Replayed.total(head.replay(samples))
        standing.first = standing.first or asdict(found)
        if found.tokens_a_round >= standing.best_tokens_a_round:
            standing.best = asdict(found)
            write_student(self._out, student)
        draft = self._work / "checkpoint.new"
        moments = [optimizer.state_dict() for optimizer in trainer.optimizers]
        torch.save((asdict(standing), student.version(torch.float32), moments), draft)
        draft.replace(self._work / "checkpoint.pt")
        write_stored(self._out / REPORT_FILE, "training", _REPORT_VERSION, self._report(standing, survey))
        self._last_check = _Check(standing.progress, time.monotonic(), time.monotonic() - began)

    def _report(self, standing: Standing, survey: Survey) -> dict[str, Any]:
        best = Replayed(**standing.best)
        return {
            "target_model": self._target.checkpoint.name,
            "from": self._start and self._start.checkpoint.name,
            "replies": len(survey.num_anchors),
            "reply_tokens": int(survey.token_counts.sum()),
            "steps": standing.steps,
            "kept_back_replies": len(survey.kept_back),
            "depth": FIXED_DEPTH,
            "tokens_a_round": best.tokens_a_round,
            "acceptance": best.acceptance,
            "first_tokens_a_round": Replayed(**standing.first).tokens_a_round,
        }
