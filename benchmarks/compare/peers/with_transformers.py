"""transformers' `generate`, batched or assisted."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.compare.peers.worker import Peer, Setup, Tokens, serve


class Transformers(Peer):
    packages = "transformers", "torch"

    def __init__(self, setup: Setup, dtype: str, drafter: str = "") -> None:
        torch.set_num_threads(setup.threads)
        # A kernel may reclaim mapped weights in the middle of a run. Widened ones are copies already.
        load = partial(AutoModelForCausalLM.from_pretrained, dtype=dtype, disable_mmap=dtype != "float32")
        models: list[Any] = [load(setup.target), *([load(setup.drafter)] if drafter else [])]
        for model in models:
            model.generation_config.eos_token_id = None
        self._target = models[0]
        self._drafter = models[-1]

    def generate(self, prompts: Sequence[Tokens], tokens: int, temperature: float, depth: int) -> list[Tokens]:
        longest = max(map(len, prompts))
        inputs = torch.tensor([[0] * (longest - len(each)) + each for each in prompts])
        mask = torch.tensor([[0] * (longest - len(each)) + [1] * len(each) for each in prompts])
        options: dict[str, Any] = {"do_sample": bool(temperature), "max_new_tokens": tokens, "pad_token_id": 0}
        if temperature:
            options |= {"temperature": temperature, "top_k": 0, "top_p": 1.0}
        if depth:
            self._drafter.generation_config.num_assistant_tokens = depth
            options["assistant_model"] = self._drafter
        with torch.inference_mode():
            return list(self._target.generate(inputs, attention_mask=mask, **options)[:, longest:].tolist())

    def logits(self, prompt: Tokens) -> Any:
        with torch.inference_mode():
            return self._target(torch.tensor([prompt])).logits[0].float().numpy()


if __name__ == "__main__":
    serve(Transformers)
