"""The learner's gRPC edge."""

import math
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc
import numpy as np

from draftlane_host.lane_table import LaneTable
from draftlane_host.service import Measure, Service
from draftlane_learner.online.scopes import Scopes
from draftlane_learner.online.store import Store, lock_store
from draftlane_learner.online.tutor import Tutor
from draftlane_learner.training.lessons import choices_of, vectors_of
from draftlane_learner.training.replay import Replayer
from draftlane_learner.training.student import Student
from draftlane_learner.training.trainer import choose_device
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.fusion import PIECE_BYTES
from draftlane_proto.learner_wire import action_from_wire, result_from_wire, sample_from_wire, scope_to_wire
from draftlane_proto.samples import Sample
from draftlane_proto.v1 import learner_pb2, learner_pb2_grpc, model_pb2
from draftlane_runtime.cache.pages import PagePool
from draftlane_runtime.loading.head_assembly import Head
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.load import find_head_or_mtp, load_stored_head
from draftlane_runtime.loading.target_tables import OUTPUT, TargetTables
from draftlane_runtime.model import ModelOptions

_EXPONENT = 0x7F80  # the exponent bits of a bf16


@dataclass(frozen=True, kw_only=True)
class LearningOptions:
    store: str
    sample_bytes: int
    kept_versions: int
    session_tokens: int


class LearnerService(Service, learner_pb2_grpc.LearnerServiceServicer):
    role = model_pb2.ROLE_LEARNER

    def __init__(self, head: Head, options: LearningOptions, store_lock: int) -> None:
        super().__init__(
            LaneTable(PagePool(1), head.runner.max_context, head.runner.config.vocabulary_size),
            head.runner.max_rows,
            model=head.checkpoint.name,
            revision=head.checkpoint.revision,
            hardware=head.backend.hardware,
            head_digest=head.digest,
        )
        self._head = head
        self._store_lock = store_lock
        self.scopes = Scopes(
            Store(Path(options.store), head.digest),
            sample_bytes=options.sample_bytes,
            kept_versions=options.kept_versions,
        )
        target = TargetTables(head.options.target_model or head.checkpoint.name, self._target_revision())
        student = Student(head.stored, choose_device(head.options.device, head.options.threads))
        self._replayer = Replayer(head)
        self.tutor = Tutor(
            self.scopes, student, self._replayer, target.read()[OUTPUT](), session_tokens=options.session_tokens
        )
        self._thread = threading.Thread(target=self.tutor.run, args=(self.stopping,), daemon=True)

    @classmethod
    def load(cls, model: str, options: Mapping[str, Any], progress: Progress) -> Self:
        """`options` has the fields of LearningOptions, under "learning", beside those of ModelOptions."""
        fields = dict(options)
        learning = LearningOptions(**fields.pop("learning"))
        # It comes first, so that a wrong folder is refused before the head is loaded.
        store_lock = lock_store(Path(learning.store))
        of_model = ModelOptions(**fields)
        head = load_stored_head(find_head_or_mtp(model, of_model, progress), of_model, progress)
        return cls(head, learning, store_lock)

    def _target_revision(self) -> str | None:
        options = self._head.options
        return options.target_revision if options.target_model else options.revision

    def warm_up(self) -> None:
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._thread.join(5)
        self._replayer.close()
        if self._store_lock >= 0:
            os.close(self._store_lock)
            self._store_lock = -1

    def add_own_calls(self, server: grpc.Server) -> str:
        learner_pb2_grpc.add_LearnerServiceServicer_to_server(self, server)
        return str(learner_pb2.DESCRIPTOR.services_by_name["LearnerService"].full_name)

    def own_measures(self) -> Iterator[Measure]:
        sample_bytes = sum(pupil.samples.size_bytes for pupil in self.scopes.pupils)
        yield Measure("sample_bytes", "The size of the samples in memory.", sample_bytes)
        yield Measure("training_steps", "Steps of training.", self.tutor.num_steps, is_counter=True)

    def PutSample(
        self, request: learner_pb2.PutSampleRequest, context: grpc.ServicerContext
    ) -> learner_pb2.PutSampleResponse:
        with self.reporting_errors(context, ()):
            if request.fusion_digest != self._head.fusion.digest:
                raise InvalidRequestError("the sample's features were made for another head")
            self._check(sample := sample_from_wire(request.sample))
            self.scopes.add_sample(request.scope, sample, request.age_seconds)
        return learner_pb2.PutSampleResponse()

    def Sync(self, request: learner_pb2.SyncRequest, context: grpc.ServicerContext) -> learner_pb2.SyncResponse:
        timed = [each for each in request.results if 0 < each.plain_ms < math.inf and 0 < each.spent_ms < math.inf]
        with self.reporting_errors(context, ()):
            self.scopes.add_results(list(map(result_from_wire, timed)))
            states = self.scopes.states()
        return learner_pb2.SyncResponse(head_digest=self._head.digest, scopes=map(scope_to_wire, states))

    def GetVersion(
        self, request: learner_pb2.GetVersionRequest, context: grpc.ServicerContext
    ) -> Iterator[learner_pb2.GetVersionResponse]:
        with self.reporting_errors(context, ()):
            content = self.scopes.read_version(request.digest)
        for start in range(0, len(content), PIECE_BYTES):
            yield learner_pb2.GetVersionResponse(weights=content[start : start + PIECE_BYTES])

    def Command(
        self, request: learner_pb2.CommandRequest, context: grpc.ServicerContext
    ) -> learner_pb2.CommandResponse:
        with self.reporting_errors(context, ()):
            self.scopes.command(request.scope, action_from_wire(request.action), request.version)
        return learner_pb2.CommandResponse()

    def _check(self, sample: Sample) -> None:
        """One bad sample would otherwise fail every session of its scope."""
        sample.require_shape(self._head.fusion.vector_bytes)
        choices, logprobs = choices_of(sample)
        if len(sample.tokens) > self.lanes.max_context:
            raise InvalidRequestError(f"the sample does not fit the context of {self.lanes.max_context}")
        if not 0 <= choices.min() <= max(choices.max(), max(sample.tokens)) < self.lanes.vocabulary_size:
            raise InvalidRequestError("the sample has a token that is outside the vocabulary")
        is_finite = np.isfinite(logprobs[:, 0]).all() and (logprobs <= logprobs[:, :1]).all()
        if not is_finite or (vectors_of(sample) & _EXPONENT == _EXPONENT).any():
            raise InvalidRequestError("the sample has numbers that are not finite")
