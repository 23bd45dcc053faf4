"""What the families with experts share."""

from dataclasses import dataclass, replace

import torch

from draftlane_runtime.backend.interface import Norm, Routing
from draftlane_runtime.errors import ModelError
from draftlane_runtime.models.interface import ModelConfig, WeightReader
from draftlane_runtime.models.layers.mlp import Experts


@dataclass(frozen=True, kw_only=True)
class ExpertSettings:
    """See Routing."""

    count: int
    per_row: int
    width: int
    normalise: bool = True
    sigmoid: bool = False
    epsilon: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < (self.per_row or 0) <= (self.count or 0):
            raise ModelError(f"its config gives each token {self.per_row} of {self.count} experts")

    def added_to(self, config: ModelConfig) -> ModelConfig:
        return config.with_settings(experts=[self.per_row, self.normalise, self.scale])

    def read(
        self, reader: WeightReader, norm: Norm, *, router: str, experts: str, parts: tuple[str, str, str]
    ) -> Experts:
        """`parts` are the names of an expert's gate, up and down."""
        hidden = len(norm.weight)
        gate_ups, downs = reader.experts(experts, parts, self.count, hidden=hidden, width=self.width)
        routing = Routing(per_row=self.per_row, scales=reader.place(torch.full((self.count,), float(self.scale))))
        return Experts(
            norm=norm,
            router=reader.linear({router: self.count}, hidden, whole=True, exact=True),
            routing=replace(routing, normalise=self.normalise, sigmoid=self.sigmoid, epsilon=self.epsilon),
            width=self.width,
            gate_ups=gate_ups,
            downs=downs,
        )
