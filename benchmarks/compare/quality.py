"""How far each engine's logits are from those of the model in fp32, on one prompt."""

import gc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.compare.engine import Prompt
from draftlane_runtime.loading.load import load_model
from draftlane_runtime.model import ModelOptions
from draftlane_target.probes.quality import divergences, read_logits


@dataclass(frozen=True)
class Quality:
    model: Path
    _references: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def own_logits(self, prompt: Prompt, **options: Any) -> Tensor:
        model = load_model(str(self.model), ModelOptions(device="cpu", cache_fraction=0.25, **options))
        logits = read_logits(model, prompt.tokens)
        del model
        gc.collect()  # a model has cycles, and the engines leave no memory for two
        return logits

    def divergence(self, prompt: Prompt, logits: Tensor) -> float:
        if (key := tuple(prompt.tokens)) not in self._references:
            self._references[key] = self.own_logits(prompt, cpu_arithmetic="fp32", cache_dtype="fp32")
        return float(divergences(self._references[key], logits).mean())
