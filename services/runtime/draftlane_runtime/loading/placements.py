"""What a reader has put on the device, in the order of reading, so that new weights can take the same places."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from draftlane_runtime.backend.interface import Matrix
from draftlane_runtime.backend.quantized import Quantized


class Placement(NamedTuple):
    form: str  # all that its memory and the programs depend on
    held: Matrix | Tensor | None  # None for a constant


@dataclass(frozen=True)
class Placements:
    in_order: list[Placement] = field(default_factory=list)
    tensor_names: set[str] = field(default_factory=set)  # of the checkpoint's that were read


def form_of(weight: Tensor | Quantized) -> str:
    if isinstance(weight, Tensor):
        return f"{weight.dtype} {tuple(weight.shape)}"
    traits = [f"{weight.kind} {tuple(weight.codes.shape)} of {weight.dtype}", f"scales in {form_of(weight.scales)}"]
    traits += ["zero points"] * (weight.zeros is not None)
    traits += ["act-order"] * (weight.order is not None)
    traits += ["int8 inputs"] * weight.int8_inputs
    traits += [str(weight.rounding)] * bool(weight.rounding)
    return ", ".join([*traits, f"groups of {weight.group}"])
