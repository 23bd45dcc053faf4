"""LoRA adapters in peft's format, and the models that they stand for."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from draftlane_proto.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.loading.lora import read_adapter
from draftlane_runtime.runner import Span
from tests.support.models import edit_weights, load, uniform

POOL = {"adapter_bytes": 2**23}
PREFIX = "base_model.model."


def layers_of(model):
    """The outputs and inputs of each layer that the model lets an adapter change."""
    sources = model.runner.adapters.sources_by_rank[0]
    return {name: (width, each.inputs) for each in sources for name, width in zip(each.names, each.widths, strict=True)}


def save_adapter(folder, layers, seed=0, *, rank=5, dtype=torch.bfloat16, only="", size=0.1, **config):
    """`layers` is as from `layers_of`, or a model's folder. `only` is a pattern for the layers to adapt."""
    layers = layers if isinstance(layers, dict) else layers_of(load(layers, **POOL))
    tensors = {}
    for index, (name, (outputs, inputs)) in enumerate(layers.items()):
        if re.search(only, name):
            for offset, (part, shape) in enumerate({"A": (rank, inputs), "B": (outputs, rank)}.items()):
                values = uniform(7919 * seed + 2 * index + offset, shape) * size
                tensors[f"{PREFIX}{name}.lora_{part}.weight"] = values.to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / ADAPTER_WEIGHTS_FILE)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "bias": "none", "use_dora": False}
    (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(settings | config))
    return folder


def edit_adapter(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / ADAPTER_WEIGHTS_FILE).items()}
    change(tensors)
    save_file(tensors, folder / ADAPTER_WEIGHTS_FILE)


def merge(module, adapter):
    """Adds an adapter from `save_adapter` to the weights of transformers' model."""
    tensors = load_file(adapter / ADAPTER_WEIGHTS_FILE)
    for name in {name.removeprefix(PREFIX).partition(".lora_")[0] for name in tensors}:
        place = re.search(r"\.\d+\..+|\.[^.]+$", name)[0]
        (layer,) = (each for path, each in module.named_modules() if path.endswith(place) and "vis" not in path)
        change = 2 * tensors[f"{PREFIX}{name}.lora_B.weight"].float() @ tensors[f"{PREFIX}{name}.lora_A.weight"].float()
        layer.weight.data += change.T if isinstance(layer, Conv1D) else change
    return module


def place_adapters(model, *folders):
    """Writes the adapters into the model's pool, on this rank alone. Returns where each starts."""
    pool = model.runner.adapters
    starts = [pool.room.start]
    for folder in folders:
        by_rank = read_adapter((folder / ADAPTER_CONFIG_FILE).read_bytes(), folder / ADAPTER_WEIGHTS_FILE, pool)
        pool.write(starts[-1], by_rank)()
        starts.append(starts[-1] + len(by_rank[0]))
    return starts[:-1]


def adapted_logits(model, tokens, adapter=NO_ADAPTER, chunk=None, beside=()):
    """Every row's logits. Each pass also has a row for each of the adapters `beside` it."""
    tables = [PageTable() for _ in range(1 + len(beside))]
    pages, *others = tables
    assert all(model.pages.resize(each, 1) for each in others)
    rows = []
    for number, position in enumerate(range(0, len(tokens), chunk or len(tokens))):
        own = tokens[position : position + (chunk or len(tokens))]
        model.pages.slide(pages, position)
        assert model.pages.resize(pages, position + len(own))
        spans = [Span([at], 0, others[at], 1, adapter=each) for at, each in enumerate(beside)]
        place = (7 * number + 3) % (len(beside) + 1)
        spans.insert(place, Span(own, position, pages, len(own), adapter=adapter))
        rows.append(model.runner.forward(spans)[place : place + len(own)].to("cpu", copy=True))
    for each in tables:
        model.pages.resize(each, 0)
    return torch.cat(rows)


def save_next_version(folder, source, step=1):
    """A copy of a checkpoint in which every tensor of floats has moved, as in training."""
    shutil.copytree(source, folder)

    def change(tensors):
        for index, (name, tensor) in enumerate(sorted(tensors.items())):
            if (
                tensor.is_floating_point()
                and tensor.itemsize > 1
                and not name.endswith(("layer_scalar", "input_scale"))
            ):
                tensors[name] = (tensor * (1 + uniform(100 * step + index, tensor.shape) / 4)).to(tensor.dtype)

    edit_weights(folder, change)
    return folder
