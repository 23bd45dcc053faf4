"""Compiles every launch of a runner, a sampler and a hold for one architecture, with no GPU, and prints what came out.

It goes through Triton's own just-in-time path, so each kernel is specialised as it would be on the device.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.gpu.device import Interpreter
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.gpu.launch import Op
from draftlane_runtime.backend.interface import Norm
from draftlane_runtime.cache.spec import AttentionSpec
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.layers import Layer, Transformer
from draftlane_runtime.models.rope import Rope
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler

# Vocabulary, hidden, MLP, heads, key heads, head size; weights, cache; whether it has biases, norms and a window.
MODELS = {
    "8B": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.float16, False),
    "8B, bf16 cache": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.bfloat16, False),
    "1B": ((128_256, 2048, 8192, 32, 8, 64), torch.float16, torch.float16, False),
    "1B, int8": ((128_256, 2048, 8192, 32, 8, 64), torch.bfloat16, torch.float16, False, True),
    "gpt2, int8": ((50_257, 768, 3072, 12, 12, 64), torch.float32, torch.float16, True, True, True),
    "ragged": ((259, 72, 300, 6, 2, 20), torch.float32, torch.float32, True),
}


class Shapes(Interpreter):
    place, dtypes = torch.device("meta"), (torch.bfloat16, torch.float16, torch.float32)

    def capture(self, work):
        work()


def record(sizes, dtype, cache_dtype, extras, int8=False, gpt2=False):
    kernels, (vocabulary, hidden, mlp, heads, kv_heads, head_dim) = GpuBackend(Shapes()), sizes

    def linear(outputs, inputs, **options):
        bias = kernels.zeros(outputs, dtype=dtype) if extras else None
        return kernels.pack(kernels.zeros(outputs, inputs, dtype=dtype), bias, int8=int8, **options)

    norm, head_norm = (Norm(*kernels.zeros(1 + gpt2, width, dtype=torch.float32)) for width in (hidden, head_dim))
    qkv, output = linear((heads + 2 * kv_heads) * head_dim, hidden), linear(hidden, heads * head_dim)
    mlps = linear(mlp if gpt2 else 2 * mlp, hidden, gated=not gpt2), linear(hidden, mlp)
    layer = Layer(
        attention_norm=norm,
        qkv=qkv,
        qk_norms=(head_norm, head_norm) if extras else None,
        output=output,
        mlp_norm=norm,
        gate_up=mlps[0],
        down=mlps[1],
    )
    table = linear(vocabulary, hidden)
    weights = Transformer(
        embedding=table, positions=table if gpt2 else None, layers=(layer,), final_norm=norm, head=table
    )
    config = ModelConfig(
        vocabulary_size=vocabulary,
        hidden_size=hidden,
        mlp_size=mlp,
        heads=heads,
        cache_specs=(AttentionSpec(kv_heads=kv_heads, head_dim=head_dim, window=21 if extras else None),),
        norm_epsilon=1e-5,
        rope=Rope((1.0,) * (head_dim // 2)),
        max_context=8192,
    )
    runner = ModelRunner(config, weights, inputs := InputBatch(kernels, 256, 8192), 1000, cache_dtype)
    trace = kernels.zeros(256, vocabulary, dtype=torch.int32) if extras else None
    DraftLoop(inputs, runner, Sampler(inputs, runner.logits, [] if extras else [1, 2], trace))


def compile_all(architecture):
    """Yields the model, the kernel's name, and what it compiled to in each bucket."""
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    binaries = {}

    def launch(op, bucket):
        compiled = op.kernel.warmup(*op.tensors, grid=op.grid(bucket), **op.options)
        binaries.setdefault(id(op), (op, []))[1].append(compiled)

    Op.launch = launch
    for name, settings in MODELS.items():
        record(*settings)
        yield from ((name, op.kernel.__name__, compiled) for op, compiled in binaries.values())
        binaries.clear()


if __name__ == "__main__":
    for model, kernel, by_bucket in compile_all(int(sys.argv[1])):
        first = by_bucket[0]
        facts = {"binaries": len({each.hash for each in by_bucket}), "shared": first.metadata.shared}
        print(
            json.dumps({"model": model, "kernel": kernel, "bytes": len(first.kernel), "ptx": first.asm["ptx"]} | facts)
        )
