"""OpenVINO GenAI's continuous batching, on its documented 16-bit export."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.compare.peers.worker import Peer, Setup, Tokens, serve

_CACHE_GB = 2


def _export(setup: Setup, name: str, model: Path) -> Path:
    command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", f"--model={model}"]
    flags = ["--task=text-generation-with-past", "--weight-format=fp16"]
    return setup.convert(f"openvino-{name}", lambda out: subprocess.run([*command, *flags, out], check=True))


class OpenVino(Peer):
    packages = "openvino", "openvino-genai", "optimum-intel"

    def __init__(self, setup: Setup, precision: str, cache: str, drafted: bool = False) -> None:
        properties = {
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": cache,
            "INFERENCE_NUM_THREADS": setup.threads,
        }
        if drafted:
            drafter = genai.draft_model(_export(setup, "drafter", setup.drafter), "CPU", **properties)
            properties["draft_model"] = drafter
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = _CACHE_GB, 512
        target = _export(setup, "target", setup.target)
        self._pipeline = genai.ContinuousBatchingPipeline(target, scheduler, "CPU", properties)

    def generate(self, prompts: Sequence[Tokens], tokens: int, temperature: float, depth: int) -> list[Tokens]:
        configs = [genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True) for _ in prompts]
        for seed, config in enumerate(configs):
            config.num_assistant_tokens = depth
            if temperature:
                config.do_sample, config.temperature, config.rng_seed = True, temperature, seed
        results = self._pipeline.generate([openvino.Tensor(np.array([each], np.int64)) for each in prompts], configs)
        return [list(result.m_generation_ids[0]) for result in results]


if __name__ == "__main__":
    serve(OpenVino)
