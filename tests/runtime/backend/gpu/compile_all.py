"""Compiles every launch of a model and a head for one architecture, with no GPU, and prints what came out.

It goes through Triton's own just-in-time path, so each kernel is specialised as it would be on the device.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

from benchmarks.random_families import FAMILIES
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.gpu.cuda import prepare_compiler
from draftlane_runtime.backend.gpu.interpreter import Interpreter
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.gpu.launch import Op
from draftlane_runtime.backend.gpu.tilings import Tilings
from draftlane_runtime.backend.group import Ranks, Shares
from draftlane_runtime.backend.interface import Norm
from draftlane_runtime.backend.quantized import Quantized
from draftlane_runtime.cache.spec import AttentionSpec, CacheSize
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.heads.block import BlockHead
from draftlane_runtime.heads.formats import Block, HeadConfig
from draftlane_runtime.heads.runner import HeadRunner, head_inputs
from draftlane_runtime.loading.reader import CheckpointReader
from draftlane_runtime.models.interface import ModelConfig
from draftlane_runtime.models.layers.attention import Attention
from draftlane_runtime.models.layers.mlp import Mlp
from draftlane_runtime.models.layers.transformer import Layer, Transformer
from draftlane_runtime.models.registry import families
from draftlane_runtime.models.rope import Rope
from draftlane_runtime.models.shares import own_config
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler
from draftlane_runtime.taps import Taps, tap_tables

# Vocabulary, hidden, MLP, heads, key heads, head size; weights, cache; whether it has biases, norms and a window.
MODELS = {
    "8B": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.float16, False),
    "8B, with a head": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.float16, False, False, False, True),
    "8B, bf16 cache": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.bfloat16, False),
    "1B": ((128_256, 2048, 8192, 32, 8, 64), torch.float16, torch.float16, False),
    "1B, int8": ((128_256, 2048, 8192, 32, 8, 64), torch.bfloat16, torch.float16, False, True),
    "gpt2, int8": ((50_257, 768, 3072, 12, 12, 64), torch.float32, torch.float16, True, True, True),
    "1B, int4": ((128_256, 2048, 8192, 32, 8, 64), torch.float16, torch.float16, False, ("int4", 128, True)),
    "1B, int4 by 32": ((128_256, 2048, 8192, 32, 8, 64), torch.bfloat16, torch.float16, False, ("int4", 32, False)),
    "1B, fp8": ((128_256, 2048, 8192, 32, 8, 64), torch.bfloat16, torch.float16, False, ("fp8", 128, False)),
    "ragged": ((259, 72, 300, 6, 2, 20), torch.float32, torch.float32, True),
}


class Shapes(Interpreter):
    place = torch.device("meta")
    processors = 132

    def capture(self, work):
        work()


def record(sizes, dtype, cache_dtype, extras, quantized=False, gpt2=False, head=False, *, layers=2):
    kernels = GpuBackend(Shapes())
    (vocabulary, hidden, mlp, heads, kv_heads, head_dim) = sizes

    def linear(outputs, inputs, **options):
        bias = kernels.zeros(outputs, dtype=dtype) if extras else None
        weight = kernels.zeros(outputs, inputs, dtype=dtype)
        if isinstance(
            quantized, tuple
        ):  # a published format: its kind, its group, and whether it has zeros and act-order
            (kind, group, is_full) = quantized
            scales = weight[:, :: quantized[1]]
            more = {"zeros": scales.byte(), "order": weight[0].int()} if is_full else {}
            weight = Quantized(kind=kind, codes=weight.byte(), scales=scales, group=group, dtype=dtype, **more)
        return kernels.pack(weight, bias, int8=bool(quantized), **options)

    norm, head_norm = (Norm(*kernels.zeros(1 + gpt2, width, dtype=torch.float32)) for width in (hidden, head_dim))
    qkv = linear((heads + 2 * kv_heads) * head_dim, hidden)
    output = linear(hidden, heads * head_dim)
    gate_up = linear(mlp if gpt2 else 2 * mlp, hidden, gated=not gpt2)
    down = linear(hidden, mlp)
    spec = AttentionSpec(kv_heads=kv_heads, head_dim=head_dim, window=21 if extras else None)
    rope = Rope.none(head_dim)
    norms = dict.fromkeys(("query_norm", "key_norm") * extras, head_norm)
    layer = Layer(
        mixer_norm=norm,
        mixer=Attention(heads=heads, spec=spec, rope=rope, input=qkv, **norms),
        output=output,
        mlp=Mlp(norm=norm, width=mlp, gate_up=gate_up, down=down, gelu=gpt2),
    )
    table = linear(vocabulary, hidden)
    weights = Transformer(
        embedding=table,
        positions=table if gpt2 else None,
        layers=tuple(replace(layer) for _ in range(layers)),
        final_norm=norm,
        head=table,
    )
    config = ModelConfig(
        vocabulary_size=vocabulary,
        hidden_size=hidden,
        mlp_size=mlp,
        heads=heads,
        cache_specs=(spec,) * layers,
        norm_epsilon=1e-5,
        ropes=(rope,) * layers,
        max_context=32_768,
    )
    inputs = InputBatch(kernels, 2048, 32_768, tap_tables(2, 2048))
    runner = ModelRunner(
        config, weights, inputs, CacheSize(1000), cache_dtype, Taps(inputs, hidden, 2) if head else None
    )
    trace = kernels.zeros(2048, vocabulary, dtype=torch.int32) if extras else None
    sampling = {"token_pages": runner.cache.tokens, "eos_token_ids": [] if extras else [1, 2], "trace": trace}
    DraftLoop(inputs, runner, Sampler(inputs, runner.logits, **sampling))
    if head:
        record_head(kernels, config, weights, linear, cache_dtype)


def record_head(kernels, config, weights, linear, cache_dtype):
    """DSpark with a reduced vocabulary has every kind of launch that any head has."""
    masks = {"is_causal": [False] * 2, "windows": [None] * 2}
    heads = {"markov_rank": 256, "has_confidence": True, "confidence_reads_markov": True}
    block = Block(size=7, first_slot=0, mask_token=0, **masks, **heads)
    size = 32_000
    network = BlockHead(
        config=config,
        block=block,
        embedding=weights.embedding,
        feature_norm=weights.final_norm,
        layers=weights.layers,
        final_norm=weights.final_norm,
        output=linear(size + 1, config.hidden_size),
        markov=(linear(config.vocabulary_size, 256), linear(size + 1, 256)),
    )
    head = HeadConfig(family=SimpleNamespace(config=config), taps=(0, 1), draft_vocabulary=size, block=block)
    inputs = head_inputs(kernels, 2048, 32_768, config)
    HeadRunner(head, network, inputs, CacheSize(1000), cache_dtype, token_ids=torch.arange(size), eos_token_ids=[1, 2])


class Half(Ranks):
    __init__ = Shares.__init__

    def all_gather(self, out, own):
        pass


class Blank(CheckpointReader):
    def take(self, name, shape, dtypes, rows=()):
        shape = (sum(map(len, rows)), shape[1]) if rows else shape
        return torch.zeros(shape, dtype=torch.bfloat16, device="meta" if len(shape) == 2 else "cpu")


def record_family(name):
    """With 8 experts, which load faster. One family is the first of two ranks."""
    kernels = GpuBackend(Shapes(), Half(0, 2) if name == "lfm2_moe" else None)
    settings = FAMILIES[name] | ({"num_experts": 8} if "moe" in name else {})
    family = families()[settings["model_type"]](AutoConfig.for_model(**settings), 32_768)
    network = family.load(Blank({}, 0, kernels, print, quantize="int8" if name == "qwen3_moe" else None))
    inputs = InputBatch(kernels, 2048, 32_768, has_windows=True)
    ModelRunner(
        own_config(family.config, kernels.group), network, inputs, CacheSize(1000, 500, 1024, 128), torch.float16
    )


def compile_all(architecture, models):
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
    Tilings._allows = lambda *_: True
    Shapes.architecture = architecture
    prepare_compiler(architecture)
    for name in models:
        record(*MODELS[name]) if name in MODELS else record_family(name)
        yield from ((name, op.kernel.__name__, compiled) for op, compiled in binaries.values())
        binaries.clear()


def spilled_bytes(compiled, architecture):
    """Only a kernel with a stack can have spilled, and only the assembler can tell that from an array."""
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.kernel)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        if not int(re.search(r"STACK:(\d+)", usage)[1]):
            return 0
        (source := Path(folder, "kernel.ptx")).write_text(ptx := compiled.asm["ptx"])
        flags = "-v", "--fmad=false", f"--gpu-name={re.search(r'[.]target (sm_[0-9a]+)', ptx)[1]}", "-o", binary
        log = subprocess.check_output(
            [get_ptxas(architecture).path, *flags, source], stderr=subprocess.STDOUT, text=True
        )
        return sum(map(int, re.findall(r"(\d+) bytes spill", log)))


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    Shapes.shared_bytes = int(sys.argv[2])
    seen = set()
    for model, kernel, by_bucket in compile_all(architecture, sys.argv[3:] or [*MODELS, *FAMILIES]):
        if (hashes := frozenset(each.hash for each in by_bucket)) in seen:
            continue
        seen.add(hashes)
        first = by_bucket[0]
        buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+xb?f16", first.asm["ttgir"])
        facts = {"binaries": len(hashes), "shared": first.metadata.shared}
        facts |= {"spilled": spilled_bytes(first, architecture), "buffers": list(map(int, buffers))}
        print(json.dumps({"model": model, "kernel": kernel, "ptx": first.asm["ptx"]} | facts), flush=True)
