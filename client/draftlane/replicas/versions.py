"""The latest weights that any replica of a model is known to have been given."""

import time

from draftlane.protocol import ServiceInfo
from draftlane_proto.messages import WeightsVersion

_AS_STARTED = WeightsVersion()


class Versions:
    """The targets are the record, so a gateway learns of another's updates, and of its own after a restart.

    Replicas belong together if they were started with the same `--model`. So a restart or a new image is brought up to
    date, and a rollout of another checkpoint starts afresh.
    """

    def __init__(self) -> None:
        self._latest: dict[str, WeightsVersion] = {}

    def note(self, info: ServiceInfo) -> None:
        if self.latest_for(info).is_behind(info.weights):
            self._latest[info.model] = info.weights

    def latest_for(self, info: ServiceInfo) -> WeightsVersion:
        return self._latest.get(info.model, _AS_STARTED)

    def is_behind(self, info: ServiceInfo) -> bool:
        return bool(self._latest) and info.weights.is_behind(self.latest_for(info))

    def next_in(self, folder: str) -> WeightsVersion:
        """Numbers an update by the clock, so that it comes after any that this gateway has yet to hear of."""
        return WeightsVersion(max([time.time_ns(), *(each.serial + 1 for each in self._latest.values())]), folder)
