"""A service that runs a model."""

from collections.abc import Mapping
from typing import Any, Self

import structlog

from draftlane_host.lane_table import LaneTable
from draftlane_host.service import Service
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.model import Model, ModelOptions


def lanes_for(model: Model) -> LaneTable:
    limits = model.runner.max_context, model.runner.config.vocabulary_size
    return LaneTable(model.pages, *limits, share_prefixes=model.options.prefix_cache)


class ModelService(Service):
    def __init__(self, model: Model) -> None:
        super().__init__(
            lanes_for(model),
            model.runner.max_rows,
            model=model.checkpoint.name,
            revision=model.checkpoint.revision,
            tokenizer_fingerprint=model.vocabulary.fingerprint,
            base_fingerprint=model.vocabulary.base_fingerprint,
            hardware=model.backend.hardware,
            device_id=model.backend.device_id,
        )
        self.model = model

    @property
    def busy_seconds(self) -> float:
        return self.model.backend.busy_ms / 1000

    def wait_for_device(self) -> None:
        self.model.backend.wait()

    @classmethod
    def load(cls, model: str, options: Mapping[str, Any], progress: Progress) -> Self:
        loaded = load_model(model, ModelOptions(**options), progress)
        if refused := loaded.backend.refused_tilings:
            structlog.get_logger().warning("large passes will be slower: these tilings change bits", tilings=refused)
        return cls(loaded)
