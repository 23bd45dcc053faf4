"""Writes out the layers that a checkpoint has quantized, since only floats can be trained."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftlane_learner.training.forward import TorchReader
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.loading.stored_head import SharedMatrices, StoredHead


class _Widener(TorchReader):
    def __init__(self, stored: StoredHead) -> None:
        tensors = stored.arranged(stored.tensors)
        super().__init__(tensors, torch.device("cpu"), shared=SharedMatrices(), format_=stored.format_)
        self.widened: dict[str, Tensor] = {}

    def _quantized(self, name: str, outputs: int, inputs: int, rows: Sequence[range]) -> Quantized | None:
        """Leaves the layer to be read as if it had been stored in floats."""
        if weight := super()._quantized(name, outputs, inputs, [range(outputs)]):
            self.widened[f"{name}.weight"] = weight.widen().to(weight.dtype)
            self.unread[f"{name}.weight"] = self.widened[f"{name}.weight"].contiguous
        return None


def read_as_floats(stored: StoredHead) -> dict[str, Tensor]:
    """Reads all of a head's tensors. A quantized layer gives its weight in place of its codes and scales."""
    widened: dict[str, Tensor] = {}
    if stored.format_:
        reader = _Widener(stored)
        stored.read_network(reader)
        widened = reader.widened

    def is_replaced(name: str) -> bool:
        layer, _, part = name.rpartition(".")
        return f"{layer}.weight" in widened and part != "bias"

    return {name: read() for name, read in stored.tensors.items() if not is_replaced(name)} | widened
