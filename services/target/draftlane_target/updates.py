"""Takes a target from one version of its weights to the next, with no lane or cached page left over."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import structlog

from draftlane_host.lane_table import LaneTable
from draftlane_host.model_lock import AbandonedError, ModelLock
from draftlane_host.service import NotNowError
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.folders import confined
from draftlane_proto.messages import WeightsVersion
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.update import update_weights
from draftlane_runtime.model import Model

_POLL_SECONDS = 0.01
_FLAG = "the target's --weights-dir"


class Updates:
    def __init__(
        self,
        model: Model,
        lanes: LaneTable,
        lock: ModelLock,
        *,
        empty_cache: Callable[[], None],
        on_change: Callable[[Model, WeightsVersion], None],
    ) -> None:
        """Both functions are called in the model's turn. After a failure half-way, the model has no numerics id."""
        self._model = model
        self._lanes = lanes
        self._lock = lock
        self._empty_cache = empty_cache
        self._on_change = on_change
        self._version = WeightsVersion()
        self._updating = threading.Lock()
        self._visitors: set[int] = set()  # by thread

    @contextmanager
    def visit(self) -> Iterator[None]:
        """Keeps an update waiting during the block, as a lane does. It is for a call that holds pages with no lane."""
        self._visitors.add(threading.get_ident())
        try:
            if self._lanes.is_updating:
                raise NotNowError("this target is taking new weights")
            yield
        finally:
            self._visitors.discard(threading.get_ident())

    def update(self, wanted: WeightsVersion, is_wanted: Callable[[], bool]) -> None:
        with self._updating:
            if not self._version.is_behind(wanted):
                return
            folder = self._allowed(wanted.folder)
            self._lanes.is_updating = True
            try:
                while not self._update_if_idle(wanted, folder, is_wanted):
                    if not is_wanted():
                        raise AbandonedError
                    time.sleep(_POLL_SECONDS)
            finally:
                self._lanes.is_updating = False

    def _allowed(self, path: str) -> Path:
        folders = self._model.options.weights_folders
        folder = confined(path, folders, _FLAG)
        for each in folder.rglob("*"):  # any may be a link
            confined(each, folders, _FLAG)
        return folder

    def _update_if_idle(self, wanted: WeightsVersion, folder: Path, is_wanted: Callable[[], bool]) -> bool:
        with self._lock.turn(is_wanted):
            if len(self._lanes) or self._visitors:
                return False
            self._model.backend.wait()
            self._write(wanted, folder)
            return True

    def _write(self, wanted: WeightsVersion, folder: Path) -> None:
        started = time.monotonic()
        has_begun = False
        structlog.get_logger().info("updating weights", folder=str(folder))

        def before_writing() -> None:
            nonlocal has_begun
            self._empty_cache()
            has_begun = True

        def progress(stage: str, done: int, total: int) -> None:
            self._lock.note_progress()

        try:
            model, digest = update_weights(self._model, folder, wanted.digest, progress, before_writing)
        except Exception as error:
            if has_begun:
                self._become(replace(self._model, numerics_id=""), WeightsVersion())
            if not isinstance(error, ModelError):
                raise
            if has_begun:
                raise ModelError(f"the update from {folder} failed half-way: {error}") from error
            raise InvalidRequestError(f"cannot take the weights in {folder}: {error}") from None
        self._become(model, replace(wanted, digest=digest))
        seconds = round(time.monotonic() - started, 3)
        structlog.get_logger().info(
            "weights updated", folder=str(folder), numerics_id=model.numerics_id, seconds=seconds
        )

    def _become(self, model: Model, version: WeightsVersion) -> None:
        self._model = model
        self._version = version
        self._on_change(model, version)
