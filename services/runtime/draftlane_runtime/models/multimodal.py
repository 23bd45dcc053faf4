"""Checkpoints that hold a text model beside an image encoder. Only the text model is served."""

import re
from collections.abc import Mapping
from typing import TypeVar

ARCHITECTURES = {"mistral3": "Mistral3ForConditionalGeneration", "gemma3": "Gemma3ForConditionalGeneration"}

_FOR_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_TEXT_ROOT = re.compile(r"^(model\.)?language_model\.(model\.)?")  # as published, or as transformers holds it

Value = TypeVar("Value")


def text_tensors(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Under the names that the text model has alone."""
    return {
        _TEXT_ROOT.sub("" if "lm_head." in name else "model.", name): tensor
        for name, tensor in tensors.items()
        if not _FOR_IMAGES.match(name)
    }
