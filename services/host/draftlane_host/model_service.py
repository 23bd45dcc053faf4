"""A service that runs a model."""

from collections.abc import Mapping
from typing import Any, Self

from draftlane_host.lanes import LaneTable
from draftlane_host.service import Service
from draftlane_runtime.hub import Progress
from draftlane_runtime.model import Model, ModelOptions, load_model


def lanes_for(model: Model) -> LaneTable:
    limits = model.decoder.max_context, model.decoder.config.vocabulary_size
    return LaneTable(model.pages, *limits, share_prefixes=model.options.prefix_cache)


class ModelService(Service):
    def __init__(self, model: Model) -> None:
        super().__init__(
            lanes_for(model),
            model.decoder.max_rows,
            model=model.checkpoint.name,
            revision=model.checkpoint.revision,
            tokenizer_fingerprint=model.vocabulary.fingerprint,
            base_fingerprint=model.vocabulary.base_fingerprint,
            hardware=model.kernels.hardware,
            device_id=model.kernels.device_id,
        )
        self.model = model

    @classmethod
    def load(cls, model: str, options: Mapping[str, Any], progress: Progress) -> Self:
        return cls(load_model(model, ModelOptions(**options), progress))
