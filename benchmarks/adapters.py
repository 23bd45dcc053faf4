"""What adapters cost a pass, what a hundred of them take in memory, and how long new weights take to load."""

import asyncio
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
import typer
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.timing import alternate, median_ratio
from draftlane import Coordinator, Request
from draftlane.cli.deployment import DeploymentOptions, deploy
from draftlane.cli.services import DEFAULT_TARGET
from draftlane_proto.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE
from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.adapters import NO_ADAPTER
from draftlane_runtime.backend.select import open_backend
from draftlane_runtime.cache.pages import PageTable
from draftlane_runtime.loading.checkpoint import find_checkpoint
from draftlane_runtime.loading.load import checked, load_model
from draftlane_runtime.loading.lora import read_adapter
from draftlane_runtime.loading.reader import CheckpointReader, list_tensors
from draftlane_runtime.loading.update import update_weights
from draftlane_runtime.model import Model, ModelOptions
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest

_LANES = 16
_RANK = 16
_CONTEXT = 32
_OPTIONS = ModelOptions(cache_bytes=2**29)
_MIB = 2**20

app = typer.Typer(help=__doc__)


def _linear_layers(model: str) -> dict[str, torch.Size]:
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(find_checkpoint(model, None).folder))
    linear = ((name, each) for name, each in module.named_modules() if isinstance(each, torch.nn.Linear))
    return {name: each.weight.shape for name, each in linear if name != "lm_head"}


def _save_adapter(folder: Path, layers: Mapping[str, torch.Size]) -> None:
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        for part, shape in {"A": (_RANK, inputs), "B": (outputs, _RANK)}.items():
            tensors[f"base_model.model.{name}.lora_{part}.weight"] = (torch.rand(shape) / 50 - 0.01).bfloat16()
    save_file(tensors, folder / ADAPTER_WEIGHTS_FILE)
    (folder / ADAPTER_CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))


def _pass_of(model: Model, adapters: list[int]) -> Callable[[], object]:
    """Returns what makes a pass of one row for each of these adapters."""
    spans = []
    for lane, adapter in enumerate(adapters):
        model.pages.resize(pages := PageTable(), _CONTEXT + 1)
        spans.append(Span([lane], _CONTEXT, pages, 1, adapter=adapter))
    requests = [SampleRequest(Sampling(), _CONTEXT + 1, _CONTEXT, 1)] * len(spans)
    return lambda: model.sampler.sample(requests, model.runner.stage(spans))


@app.command()
def passes(model: str = DEFAULT_TARGET, rounds: int = 40) -> None:
    """A pass of 16 lanes, each with a bf16 adapter of its own, of rank 16 on every linear layer."""
    plain = load_model(model, _OPTIONS)
    adapted = load_model(model, replace(_OPTIONS, adapter_bytes=None, expects_adapters=True))
    pool = adapted.runner.adapters
    assert pool
    layers = _linear_layers(model)
    starts = [pool.room.start]
    with tempfile.TemporaryDirectory() as name:
        for _ in range(_LANES):
            _save_adapter(folder := Path(name), layers)
            by_rank = read_adapter((folder / ADAPTER_CONFIG_FILE).read_bytes(), folder / ADAPTER_WEIGHTS_FILE, pool)
            pool.write(starts[-1], by_rank)()
            starts.append(starts[-1] + len(by_rank[0]))
    rivals = {
        "no memory for adapters": _pass_of(plain, [NO_ADAPTER] * _LANES),
        "none in use": _pass_of(adapted, [NO_ADAPTER] * _LANES),
        "one for all lanes": _pass_of(adapted, starts[:1] * _LANES),
        "one for each lane": _pass_of(adapted, starts[:_LANES]),
    }
    times = alternate(rivals, rounds)
    print(f"{_LANES} lanes on {adapted.backend.hardware}; adapters of {by_rank[0].nbytes / _MIB:.0f} MiB")
    for name, own in times.items():
        print(f"{name:24} {statistics.median(own):7.1f} ms {median_ratio(own, times['no memory for adapters']):6.3f}")


@app.command()
def many(model: str = DEFAULT_TARGET, count: int = 100, memory_mib: int = 512) -> None:
    """Registers such adapters with a real target, and asks each for a token, twice in a row."""

    async def measure() -> None:
        services = DeploymentOptions(target_model=model, kv_cache_size=2**28).without_drafters()
        flags = [f"--lora-memory={memory_mib * _MIB}"]
        async with deploy(services, more_target_flags=flags) as at, Coordinator.connect(at.targets) as coordinator:
            (target,) = psutil.Process().children()
            await coordinator.generate(request := Request([1, 2, 3], max_tokens=1, logits_digests=True))
            before = most = target.memory_info().rss
            for index in range(count):
                with tempfile.TemporaryDirectory() as folder:
                    _save_adapter(Path(folder), layers)
                    await coordinator.load_adapter(str(index), folder)
            digests = set()
            times: dict[str, list[float]] = {"first": [], "again": []}
            for index in range(count):
                for own in times.values():
                    started = time.perf_counter()
                    digests.add((await coordinator.generate(replace(request, model=str(index)))).logits_digests[0])
                    own.append(time.perf_counter() - started)
                most = max(most, target.memory_info().rss)
        first, again = (1000 * statistics.median(own) for own in times.values())
        print(f"{count} adapters gave {len(digests)} different logits, with --lora-memory {memory_mib}MiB")
        print(f"the target's resident memory grew by at most {(most - before) / _MIB:.0f} MiB")
        print(f"a first token took {first:.0f} ms if the adapter had to be sent, and otherwise {again:.0f} ms")

    layers = _linear_layers(model)
    asyncio.run(measure())


@app.command()
def update(model: str = DEFAULT_TARGET, rounds: int = 3) -> None:
    """An update from the model's own files, beside reading and packing them and the start-up check."""
    loaded = load_model(model, replace(_OPTIONS, check_invariance=True))

    def load_afresh() -> None:
        backend = open_backend(_OPTIONS.device, 0, None, None)
        tensors = list_tensors(loaded.checkpoint.fetch_weights())
        loaded.family.load(CheckpointReader(tensors, 0, backend, lambda *_: None, quantize=None))
        checked(loaded)

    times = alternate(
        {"load": load_afresh, "update": partial(update_weights, loaded, loaded.checkpoint.folder)}, rounds
    )
    load_seconds, update_seconds = (statistics.median(own) / 1000 for own in times.values())
    ratio = median_ratio(times["update"], times["load"])
    print(
        f"reading, packing and the check take {load_seconds:.1f} s, and an update {update_seconds:.1f} s: {ratio:.2f}"
    )


if __name__ == "__main__":
    app()
