"""Writes a head as a checkpoint, in the format that it came in."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from draftlane_learner.training.student import Student
from draftlane_runtime.loading.checkpoint import TEXT_FILES, read_json
from draftlane_runtime.loading.mtp import MtpLayer

WEIGHTS_FILE = "model.safetensors"
_OF_THE_OLD_WEIGHTS = "quantization_config", "compression_config", "transformers_weights"


def write_checkpoint(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """The weights come last, and replace any earlier ones whole or not at all."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    draft = folder / f".{WEIGHTS_FILE}.new"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft, {"format": "pt"})
    draft.replace(folder / WEIGHTS_FILE)


def write_student(folder: Path, student: Student) -> None:
    """An MTP layer becomes a checkpoint of its model, which has only that layer and the two tables."""
    source = student.stored.checkpoint.folder
    config = read_json(source / "config.json")
    for part in (config, config.get("text_config") or {}):
        for key in _OF_THE_OLD_WEIGHTS:
            part.pop(key, None)
    for name in TEXT_FILES if isinstance(student.stored, MtpLayer) else ():
        if (source / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    write_checkpoint(folder, config, student.whole())
