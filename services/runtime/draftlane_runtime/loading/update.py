"""Gives a loaded model new weights, in the memory that its programs already read.

The checkpoint is read twice, by the same code that loaded the model. The first reading writes nothing.
"""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from draftlane_runtime.backend.group import Group
from draftlane_runtime.backend.interface import WEIGHT_DTYPES, Matrix
from draftlane_runtime.backend.mirror import Notice
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.errors import DeviceLostError, ModelError, cause_of
from draftlane_runtime.loading.checkpoint import TOKENIZER_FILES, Checkpoint, find_checkpoint
from draftlane_runtime.loading.hub import Progress
from draftlane_runtime.loading.load import checked
from draftlane_runtime.loading.numerics import numerics_id
from draftlane_runtime.loading.placements import form_of
from draftlane_runtime.loading.quantization.format import Format
from draftlane_runtime.loading.quantization.registry import read_format
from draftlane_runtime.loading.reader import CheckpointReader, Tensors, list_tensors, makes_int8
from draftlane_runtime.loading.tokenizer import read_vocabulary
from draftlane_runtime.model import Model
from draftlane_runtime.models import multimodal
from draftlane_runtime.models.registry import read_family

Result = TypeVar("Result")


class _Rereader(CheckpointReader):
    """Requires each matrix and vector to have the form of the one in its place, and if it `writes`, replaces that."""

    def __init__(
        self, model: Model, tensors: Tensors, format_: Format | None, progress: Progress, *, writes: bool
    ) -> None:
        super().__init__(tensors, 0, model.backend, progress, quantize=model.options.quantize, format_=format_)
        self.copied_names: set[str] = set()  # of tensors that the checkpoint leaves to the one that they are tied to
        self._present = model.placements
        self._places = iter(model.placements.in_order)
        self._writes = writes
        self._last_name = ""

    def take(
        self, name: str, shape: Sequence[int] | None, dtypes: Collection[torch.dtype], rows: Sequence[range] = ()
    ) -> Tensor:
        self._last_name = name
        tensor = super().take(name, shape, dtypes, rows)
        if not self._writes and not _is_finite(tensor):  # as when training has diverged
            raise ModelError(f"its {name} is not finite")
        return tensor

    def tie(self, embedding: str, head: str) -> None:
        """Trainers differ in whether they save both, so the checkpoint is read as if it had those that are loaded."""
        present = {embedding, head} & self._present.tensor_names
        stored = sorted({embedding, head} & self.unread.keys())
        if not stored or present == set(stored):
            return
        read = self.unread[stored[0]]
        if not all(torch.equal(read(), self.unread[name]()) for name in stored[1:]):
            raise ModelError(f"its {embedding} and {head} differ, where the loaded weights have one matrix for both")
        for name in set(stored) - present:
            self.digests.add(name, self.unread.pop(name)())
        self.copied_names = present - set(stored)
        self.unread |= dict.fromkeys(self.copied_names, read)

    def pack(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, *, gated: bool = False, exact: bool = False
    ) -> Matrix:
        matrix = self._next_place(form_of(weight))
        assert isinstance(matrix, Matrix)
        if self._writes:
            self._backend.overwrite(matrix, weight, bias, int8=self.is_int8 and not exact)
        return matrix

    def place(self, values: Tensor) -> Tensor:
        values = values.to(torch.float32, copy=True)  # a family may go on to change what it is given
        vector = self._next_place(form_of(values))
        assert isinstance(vector, Tensor)
        return vector.copy_(values) if self._writes else values

    def number(self, name: str) -> float:
        value = float(self.tensor(name, 1))
        self._next_place(str(value))
        return value

    def _stack(self, matrices: Sequence[Matrix]) -> Sequence[Matrix]:
        return matrices

    def _next_place(self, form: str) -> Matrix | Tensor | None:
        present_form, held = next(self._places, ("nothing", None))
        if form != present_form:
            raise ModelError(f"its {self._last_name} gives {form}, where the loaded weights have {present_form}")
        return held


def update_weights(
    model: Model,
    folder: Path,
    expected_digest: str = "",
    progress: Progress = lambda *_: None,
    before_writing: Callable[[], None] = lambda: None,
) -> tuple[Model, str]:
    """Returns the model with its new numerics id, and the digest of its tensors. No call may be running.

    A ModelError that comes before `before_writing` is called has changed nothing. Every page must be free by the time
    that it returns. The model keeps its tokenizer, chat template and defaults.
    """
    group = model.backend.group
    text = json.dumps([str(folder), expected_digest]).encode()
    model.backend.notify([Notice.UPDATE_WEIGHTS, *text])
    _on_every_rank(group, partial(_require_same_model, model, folder))
    digests = _read(model, folder, progress, writes=False)
    digest = hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
    if expected_digest not in ("", digest):
        raise ModelError("it no longer holds the weights that the other replicas took from it")
    before_writing()
    if _read(model, folder, progress, writes=True) != digests:
        raise ModelError("it changed while it was being read")
    numerics = numerics_id(
        model.family.config,
        digests,
        model.vocabulary,
        model.backend,
        cache_dtype=model.options.cache_dtype,
        quantization="int8" if makes_int8(model.options.quantize, model.backend) else None,
    )
    return checked(replace(model, numerics_id=numerics, inexact=False)), digest


def follow_update(model: Model, notice: Sequence[int]) -> None:
    """Does this rank's part of an update that rank 0 has begun. All ranks fail alike, and rank 0 reports that."""
    folder, expected_digest = json.loads(bytes(list(notice[1:])))
    model.backend.wait()
    with suppress(ModelError):
        update_weights(model, Path(folder), expected_digest)


def _require_same_model(model: Model, folder: Path) -> None:
    if not folder.is_dir():
        raise ModelError("there is no such folder")
    find_checkpoint(str(folder), None)
    family = read_family(folder, model.options.max_context)
    if type(family) is not type(model.family):
        raise ModelError(f"it is a {family.model_type}, and the loaded model is a {model.family.model_type}")
    for name in (each.name for each in fields(family.config)):
        if getattr(family.config, name) != getattr(model.family.config, name):
            raise ModelError(f"its config differs from the loaded model's in its {name.replace('_', ' ')}")
    has_tokenizer = any((folder / name).exists() for name in TOKENIZER_FILES)
    if has_tokenizer and read_vocabulary(folder).fingerprint != model.vocabulary.fingerprint:
        raise ModelError("its tokenizer has other tokens than the loaded model's")


def _read(model: Model, folder: Path, progress: Progress, *, writes: bool) -> dict[str, str]:
    """Reads every tensor, and returns their digests."""

    def read() -> _Rereader:
        checkpoint = Checkpoint(str(folder), folder)
        tensors = multimodal.text_tensors(list_tensors(checkpoint.fetch_weights()))
        reader = _Rereader(model, tensors, read_format(checkpoint.raw_config), progress, writes=writes)
        model.family.load(reader)
        reader.require_all_read()
        return reader

    reader = _on_every_rank(model.backend.group, read)
    digests = reader.digests.complete(model.backend.group)
    return {name: digest for name, digest in digests.items() if name not in reader.copied_names}


def _is_finite(tensor: Tensor) -> bool:
    if tensor.dtype not in WEIGHT_DTYPES or not tensor.numel():
        return True
    return all(map(math.isfinite, tensor.aminmax()))


def _on_every_rank(group: Group, work: Callable[[], Result]) -> Result:
    """Does the work, and raises on all ranks if it has failed on any."""
    results = []
    cause = None
    try:
        results.append(work())
    except DeviceLostError:
        raise
    except Exception as error:
        cause = cause_of(error)
    if causes := list(filter(None, group.exchange(cause))):
        raise ModelError(causes[0])
    return results[0]
