"""Reads a checkpoint's tensors into the backend's layout, one at a time, so that loading needs little extra memory."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, cast

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftlane_runtime.backend.adapters import Source
from draftlane_runtime.backend.interface import WEIGHT_DTYPES, Backend, Matrix, Norm
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.errors import ModelError
from draftlane_runtime.loading.digests import Digests
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.placements import Placement, Placements, form_of
from draftlane_runtime.loading.quantization.format import Format
from draftlane_runtime.loading.quantization.mxfp4 import Mxfp4
from draftlane_runtime.loading.sizing import require_room
from draftlane_runtime.models.interface import StoredExperts
from draftlane_runtime.models.shares import rows_of

_BUFFERS = "rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"  # constants that older checkpoints store
# Fixed scales for activations or the KV cache. Only a GPU uses any, and only those of a layer's inputs.
_ACTIVATION_SCALES = tuple(
    f".{of}_{part}"
    for of in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for part in ("scale", "global_scale", "zero_point")
)
_INT8_SHARE = 0.52  # of 16-bit weights


Tensors = dict[str, Callable[[], Tensor]]
"""By name, what reads each."""


def list_tensors(files: Sequence[Path]) -> Tensors:
    def read(file: Path, name: str) -> Tensor:
        # Opened anew for each tensor: pages read through a mapping count as our memory until it is closed.
        with safe_open(file, "pt") as tensors:
            return cast(Tensor, tensors.get_tensor(name))

    listed: Tensors = {}
    for file in files:
        try:
            with safe_open(file, "pt") as tensors:
                listed |= {name: partial(read, file, name) for name in tensors.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ModelError(f"{file.name} is not a whole safetensors file: {error}") from None
    return listed


def makes_int8(quantize: str | None, backend: Backend) -> bool:
    """`quantize` is as in ModelOptions."""
    return quantize == "int8" or (quantize == "auto" and backend.kind == "cpu")


class CheckpointReader:
    def __init__(
        self,
        tensors: Tensors,
        total_bytes: int,
        backend: Backend,
        progress: Progress,
        *,
        quantize: str | None,
        format_: Format | None = None,
    ) -> None:
        self.unread = tensors
        self.digests = Digests()
        self.placements = Placements()
        self.group = backend.group
        self.is_int8 = makes_int8(quantize, backend)
        self._backend = backend
        self._format = format_
        self._progress = progress
        self._read_bytes = 0
        self._total_bytes = total_bytes

    @property
    def quantization(self) -> str:
        if self._format:
            return self._format.name + ", the rest int8" * self.is_int8
        return "int8" * self.is_int8

    def require_room(self) -> None:
        shrinks = self.is_int8 and not self._format
        require_room(int(self._total_bytes * (_INT8_SHARE if shrinks else 1) / self.group.size), self._backend)

    def has(self, name: str) -> bool:
        return name in self.unread

    def discard(self, *prefixes: str) -> None:
        for name in [name for name in self.unread if name.startswith(prefixes)]:
            del self.unread[name]

    def require_all_read(self) -> None:
        spare = _BUFFERS + (_ACTIVATION_SCALES if self._format else ())
        if unused := [name for name in self.unread if not name.endswith(spare)]:
            raise ModelError(f"its weights hold {min(unused)}, which this architecture does not use")

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.take(name, shape, WEIGHT_DTYPES)

    def take(
        self, name: str, shape: Sequence[int] | None, dtypes: Collection[torch.dtype], rows: Sequence[range] = ()
    ) -> Tensor:
        """Takes a tensor, or only its `rows`, which must be in order.

        The file is mapped, so other rows are not read.
        """
        if name not in self.unread:
            raise ModelError(f"its weights have no tensor {name}")
        tensor = (read := self.unread.pop(name))()
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"tensor {name} is {tensor.dtype}, where the config implies {' or '.join(map(str, dtypes))}"
            )
        if shape is not None and tensor.shape != shape:
            raise ModelError(f"tensor {name} has shape {tuple(tensor.shape)}, where the config implies {shape}")
        self.placements.tensor_names.add(name)
        self._read_bytes += tensor.nbytes
        self._progress("loading", self._read_bytes, self._total_bytes)
        if not (rows and self.group.size > 1):
            self.digests.add(name, tensor)
            return tensor
        self.digests.add_rows(name, tensor, rows, read)
        first, *others = (tensor[..., each.start : each.stop, :] for each in rows)  # a stack has them in each
        return torch.cat([first, *others], -2) if others else first

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        matrix = self._backend.pack(weight, bias, gated=gated, int8=self.is_int8 and not exact)
        self.placements.in_order.append(Placement(form_of(weight), matrix))
        return matrix

    def place(self, values: Tensor) -> Tensor:
        placed = self._backend.vector(values.float())
        self.placements.in_order.append(Placement(form_of(placed), placed))
        return placed

    def number(self, name: str) -> float:
        value = float(self.tensor(name, 1))
        self.placements.in_order.append(Placement(str(value), None))
        return value

    def tie(self, embedding: str, head: str) -> None:
        """At a first load, the checkpoint alone decides whether they are one matrix."""

    def norm(self, name: str, width: int, *, bias: bool = False) -> Norm:
        parts = ("weight", "bias") if bias else ("weight",)
        return Norm(*(self.place(self.tensor(f"{name}.{part}", width)) for part in parts))

    def transposed(self, name: str, outputs: int, inputs: int, rows: Sequence[range] = ()) -> Matrix:
        """A linear layer as GPT-2 stores it. Quantizers store it like any other."""
        own, bounds = (rows, ()) if rows else self._share(outputs, gated=False)
        weight = self._quantized(name, outputs, inputs, own) or _chosen(
            self.tensor(f"{name}.weight", inputs, outputs).T, own
        )
        matrix = self.pack(weight, _chosen(self.tensor(f"{name}.bias", outputs), own))
        return replace(
            matrix, whole_outputs=outputs, bounds=bounds, source=Source((name,), (outputs,), inputs, (*own,))
        )

    def linear(
        self,
        outputs: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        rows: Sequence[range] = (),
        whole: bool = False,
        exact: bool = False,
    ) -> Matrix:
        total = sum(outputs.values())
        weights = dict[str, Tensor | Quantized]()
        rows, bounds = (rows or [range(total)], ()) if rows or whole else self._share(total, gated=gated)
        in_order = sorted(rows, key=lambda each: each.start)
        for (name, width), start in zip(outputs.items(), accumulate(outputs.values(), initial=0), strict=False):
            within = (range(max(0, each.start - start), min(width, each.stop - start)) for each in in_order)
            own = list(filter(None, within)) or [range(0)]  # a rank's share may lie wholly in the other layers
            weight = self._quantized(name, width, inputs, own)
            weights[name] = weight or self.take(f"{name}.weight", (width, inputs), WEIGHT_DTYPES, own)
        biases = torch.cat([self.tensor(f"{name}.bias", width) for name, width in outputs.items()]) if bias else None
        for name, width in outputs.items():  # AutoGPTQ gives every layer a bias
            if self._format and self.has(f"{name}.bias") and self.tensor(f"{name}.bias", width).any():
                raise ModelError(f"its weights hold {name}.bias, which this architecture does not use")
        starts = dict(zip(in_order, accumulate(map(len, in_order), initial=0), strict=False))
        order = [range(starts[each], starts[each] + len(each)) for each in rows]
        joined = _joined(weights)
        joined = (
            _chosen(joined, order) if isinstance(joined, Tensor) else joined.by_output(partial(_chosen, rows=order))
        )
        matrix = self.pack(joined, None if biases is None else _chosen(biases, rows), gated=gated, exact=exact)
        source = Source(tuple(outputs), tuple(outputs.values()), inputs, tuple(rows), gated)
        return replace(matrix, whole_outputs=total, bounds=bounds, source=source)

    def experts(self, stored: StoredExperts) -> tuple[Sequence[Matrix], Sequence[Matrix]]:
        gated = stored.is_gated
        first = "gate_up_proj" if gated else "up_proj"
        if self.has(f"{stored.name}.{first}") or self.has(f"{stored.name}.{first}_blocks"):
            ups = self._stack(self._stacked(stored, first, stored.width * (1 + gated), stored.inputs, gated=gated))
            return ups, self._stack(self._stacked(stored, "down_proj", stored.inputs, stored.width, gated=False))

        def linear(layers: Sequence[str], outputs: int, inputs: int, *, gated: bool) -> Matrix:
            matrix = self.linear(dict.fromkeys(layers, outputs), inputs, bias=stored.has_biases, gated=gated)
            return replace(matrix, source=None)  # experts take no adapters

        names = [[f"{stored.name}.{index}.{part}" for part in stored.parts] for index in range(stored.count)]
        ups = self._stack([linear(each[:-1], stored.width, stored.inputs, gated=gated) for each in names])
        return ups, self._stack([linear(each[-1:], stored.inputs, stored.width, gated=False) for each in names])

    def written_out(self, name: str, outputs: int, inputs: int) -> Tensor:
        if weight := self._quantized(name, outputs, inputs, [range(outputs)]):
            return weight.widen().to(weight.dtype)
        return self.take(f"{name}.weight", (outputs, inputs), WEIGHT_DTYPES)

    def stack(self, weights: Tensor) -> Sequence[Matrix]:
        return self._stack([self.pack(each, exact=True) for each in weights])

    def _stack(self, matrices: Sequence[Matrix]) -> Sequence[Matrix]:
        """Stacks the matrices that were packed last, which may move them."""
        stacked = self._backend.stack(matrices)
        placed = self.placements.in_order
        last = zip(placed[-len(stacked) :], stacked, strict=False)
        placed[-len(stacked) :] = [Placement(each.form, matrix) for each, matrix in last]
        return stacked

    def _stacked(self, stored: StoredExperts, part: str, outputs: int, inputs: int, *, gated: bool) -> list[Matrix]:
        name = f"{stored.name}.{part}"
        rows, bounds = self._share(outputs, gated=gated)
        if stored.stacking == "plain":
            plain = self.take(name, (stored.count, outputs, inputs), WEIGHT_DTYPES, rows)
            return [replace(self.pack(each, gated=gated), bounds=bounds) for each in plain]

        def own(by_output: Tensor) -> Tensor:
            if gated and stored.stacking == "interleaved":
                by_output = torch.cat([by_output[::2], by_output[1::2]])
            return _chosen(by_output, rows)

        biases = self.tensor(f"{name}_bias", stored.count, outputs) if stored.has_biases else None
        matrices = []
        for index, weight in enumerate(self._whole_stack(stored, part, outputs, inputs)):
            chosen = own(weight) if isinstance(weight, Tensor) else weight.by_output(own)
            matrix = self.pack(chosen, None if biases is None else own(biases[index]), gated=gated)
            matrices.append(replace(matrix, bounds=bounds))
        return matrices

    def _whole_stack(self, stored: StoredExperts, part: str, outputs: int, inputs: int) -> Iterable[Tensor | Quantized]:
        """Each expert's weight, as [outputs, inputs]. As in transformers, only a shape can show that it is perhaps
        transposed.
        """
        name = f"{stored.name}.{part}"
        shape = stored.count, outputs, inputs
        if isinstance(self._format, Mxfp4) and self.has(f"{name}_blocks"):
            return self._format.read_stack(_Layer(self, stored.name, ()), part, *shape)
        if stored.stacking == "perhaps transposed" and self.has(name) and self.unread[name]().shape == shape:
            return self.tensor(name, *shape)
        return self.tensor(name, stored.count, inputs, outputs).mT

    def _share(self, outputs: int, *, gated: bool) -> tuple[list[range], tuple[int, ...]]:
        """This rank's rows, and the bounds."""
        if (width := outputs // (1 + gated)) < self.group.size:
            raise ModelError(f"it has a matrix with {width} outputs, which is its largest tensor-parallel size")
        return rows_of([(self.group.own(width), width)] * (1 + gated)), self.group.bounds(width)

    def _quantized(self, name: str, outputs: int, inputs: int, rows: Sequence[range]) -> Quantized | None:
        if not (weight := self._format and self._format.read(_Layer(self, name, rows), outputs, inputs)):
            return None
        # What the config adds to the tensors. The rest of it may be edited with no new numerics id.
        zeros = b"" if weight.zeros is None else weight.zeros.contiguous().numpy().tobytes()
        self.digests.whole[name] = (
            f"{weight.kind} {weight.group} {weight.int8_inputs} {weight.dtype} {xxhash.xxh3_64_hexdigest(zeros)}"
        )
        if weight.rounding and self._backend.kind != "cpu":
            rounding = weight.rounding
            if rounding.is_static and self.has(f"{name}.input_scale"):
                scale = float(self.take(f"{name}.input_scale", None, WEIGHT_DTYPES).max())
                if not 0 < scale < math.inf:
                    raise ModelError(f"layer {name} has an input_scale of {scale}")
                weight = replace(weight, rounding=rounding._replace(scale=scale))
            self.digests.whole[name] += f" inputs by {rounding.group} {rounding.is_static} {rounding.is_narrow}"
        return weight.by_output(lambda each: _chosen(each, rows) if len(each) == outputs else each)


@dataclass(frozen=True)
class _Layer:
    reader: CheckpointReader
    name: str
    rows: Sequence[range]

    def has(self, part: str) -> bool:
        return self.reader.has(f"{self.name}.{part}")

    def take(
        self, part: str, shape: Sequence[int] | None = None, dtypes: Collection[torch.dtype] = WEIGHT_DTYPES
    ) -> Tensor:
        return self.reader.take(f"{self.name}.{part}", shape, dtypes)

    def take_rows(self, part: str, shape: Sequence[int] | None, dtypes: Collection[torch.dtype]) -> Tensor:
        return self.reader.take(f"{self.name}.{part}", shape, dtypes, self.rows)

    def count_rows(self) -> int:
        return sum(map(len, self.rows))

    def refuse(self, cause: str) -> ModelError:
        return ModelError(f"layer {self.name} {cause}")


def _chosen(by_output: Tensor, rows: Sequence[range]) -> Tensor:
    """The chosen rows of a tensor. They are not copied if they follow each other."""
    if all(one.stop == other.start for one, other in pairwise(rows)):
        return by_output[rows[0].start : rows[-1].stop]
    return torch.cat([by_output[each.start : each.stop] for each in rows])


def _joined(weights: dict[str, Tensor | Quantized]) -> Tensor | Quantized:
    def scheme(weight: Tensor | Quantized) -> object:
        if isinstance(weight, Tensor):
            return None
        order = None if weight.order is None else weight.order.tolist()
        return weight.kind, weight.group, weight.zeros is None, order

    (name, first), *others = weights.items()
    for other, weight in others:
        if scheme(weight) != scheme(first):
            raise ModelError(f"layers {name} and {other} share their input, and are not quantized alike")
    if not others:
        return first
    if isinstance(first, Tensor):
        return torch.cat(cast(list[Tensor], list(weights.values())))
    names = [part for part in ("codes", "scales", "zeros", "factors") if getattr(first, part) is not None]
    joined: dict[str, Any] = {part: torch.cat([getattr(each, part) for each in weights.values()]) for part in names}
    roundings = [each.rounding for each in weights.values() if isinstance(each, Quantized) and each.rounding]
    return replace(first, **joined, rounding=max(roundings, key=lambda each: each.scale or 0, default=None))
