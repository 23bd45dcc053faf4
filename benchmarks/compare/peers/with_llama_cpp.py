"""llama.cpp's batch API: every stream has a row in each pass, as in its server."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import llama_cpp as llama

from benchmarks.compare.peers.worker import Peer, Setup, Tokens, serve

_BATCH_ROWS = 512


class LlamaCpp(Peer):
    packages = ("llama-cpp-python",)

    def __init__(self, setup: Setup, weights: str, flash_attention: bool) -> None:
        def convert(out: Any) -> None:
            from benchmarks.compare.peers.gguf_file import write_gguf  # brings torch, whose threads would compete

            write_gguf(setup.target, out, weights)

        llama.llama_backend_init()
        path = setup.convert(f"target-{weights}.gguf", convert)
        options = llama.llama_model_default_params()
        options.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a kernel may reclaim mapped weights in the middle of a run
        self._model = llama.llama_model_load_from_file(bytes(path), options)
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path.name}")
        weakref.finalize(self, llama.llama_model_free, self._model)
        self._threads, self._flash_attention = setup.threads, flash_attention
        self._batch = llama.llama_batch_init(_BATCH_ROWS, 0, 1)
        self._free_context: Callable[[], object] = lambda: None

    def prepare(self, streams: int, length: int) -> None:
        options = llama.llama_context_default_params()
        options.n_seq_max, options.n_ctx, options.n_batch = streams, streams * -(-length // 256) * 256, _BATCH_ROWS
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = int(self._flash_attention)
        self._free_context()
        self._context = llama.llama_init_from_model(self._model, options)
        self._free_context = weakref.finalize(self, llama.llama_free, self._context)

    def generate(self, prompts: Sequence[Tokens], tokens: int, temperature: float, depth: int) -> list[Tokens]:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        samplers, texts = [_sampler(temperature, seed) for seed in range(len(prompts))], list(map(list, prompts))
        rows = [(stream, position) for stream, text in enumerate(texts) for position in range(len(text))]
        for _ in range(tokens):
            for first in range(0, len(rows), _BATCH_ROWS):
                self._pass(rows[first : first + _BATCH_ROWS], texts, samplers)
            rows = [(stream, len(text) - 1) for stream, text in enumerate(texts)]
        for sampler in samplers:
            llama.llama_sampler_free(sampler)
        return [text[-tokens:] for text in texts]

    def _pass(self, rows: Sequence[tuple[int, int]], texts: Sequence[Tokens], samplers: Sequence[Any]) -> None:
        """Adds a token to each text whose last row is among these."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for row, (stream, position) in enumerate(rows):
            batch.token[row], batch.pos[row] = texts[stream][position], position
            batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, position == len(texts[stream]) - 1
        if code := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {code}")
        for row, (stream, _) in enumerate(rows):
            if batch.logits[row]:
                texts[stream].append(llama.llama_sampler_sample(samplers[stream], self._context, row))


def _sampler(temperature: float, seed: int) -> Any:
    if not temperature:
        return llama.llama_sampler_init_greedy()
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_temp(temperature))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(seed))
    return chain


if __name__ == "__main__":
    serve(LlamaCpp)
