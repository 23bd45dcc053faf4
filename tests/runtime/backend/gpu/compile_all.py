"""Compiles every launch of a model and a head for one architecture, with no GPU, and prints what came out.

It goes through Triton's own just-in-time path and launcher, so each kernel is specialised and launched as it would be
on the device.
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
from transformers import AutoConfig

from benchmarks.random_families import FAMILIES
from draftlane_runtime.adapters import AdapterPool, adapter_tables
from draftlane_runtime.backend.adapters import Source
from draftlane_runtime.backend.batch import InputBatch
from draftlane_runtime.backend.gpu import rowwise
from draftlane_runtime.backend.gpu.dry import DryDevice
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.gpu.launch import Op
from draftlane_runtime.backend.group import Ranks, Shares
from draftlane_runtime.backend.interface import FP8_CODES, Curve, Norm
from draftlane_runtime.backend.quantized import InputRounding, Quantized
from draftlane_runtime.cache.spec import AttentionSpec, CacheSize
from draftlane_runtime.drafting import DraftLoop
from draftlane_runtime.heads.block import BlockHead
from draftlane_runtime.heads.formats import Block, HeadConfig
from draftlane_runtime.heads.runner import HeadRunner, head_inputs
from draftlane_runtime.loading.ledger import BlankReader
from draftlane_runtime.loading.quantization.format import Recipe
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
from tests.runtime.backend.gpu.compiled import (
    has_loaded_accumulator,
    overwrites_operand_in_use,
    spilled_bytes,
    sum_orders,
)
from tests.runtime.backend.gpu.stub_driver import StubDriver

MAX_ROWS = 8192
LOGIT_ROWS = 1024
_1B = 128_256, 2048, 8192, 32, 8, 64
# Vocabulary, hidden, MLP, heads, key heads, head size; weights, cache; whether it has biases, norms and a window.
MODELS = {
    "8B": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.float16, False),
    "8B, with a head": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.float16, False, False, False, True),
    "8B, bf16 cache": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, torch.bfloat16, False),
    "8B, fp8 cache": ((128_256, 4096, 14_336, 32, 8, 128), torch.bfloat16, FP8_CODES, False),
    "1B": (_1B, torch.float16, torch.float16, False),
    "1B, int8": (_1B, torch.bfloat16, torch.float16, False, True),
    "gpt2, int8": ((50_257, 768, 3072, 12, 12, 64), torch.float32, torch.float16, True, True, True),
    "1B, int4": (_1B, torch.float16, torch.float16, False, Recipe("int4", 128, has_zeros=True)),
    "1B, int4 by 32": (_1B, torch.bfloat16, torch.float16, False, Recipe("int4", 32)),
    "1B, fp8": (_1B, torch.bfloat16, torch.float16, False, Recipe("fp8", 128, rounding=InputRounding(128))),
    "1B, w8a8": (_1B, torch.bfloat16, torch.float16, False, Recipe("int8", 0, rounding=InputRounding(is_narrow=True))),
    "1B, fp8 weights": (_1B, torch.bfloat16, torch.float16, False, Recipe("fp8", 128)),
    # Its products have one step, which lets the compiler start them from their bias or the residual.
    "shallow": ((256, 128, 128, 2, 2, 64), torch.bfloat16, torch.float16, True),
    "ragged": ((259, 72, 300, 6, 2, 20), torch.float32, torch.float32, True),
}


class Shapes(DryDevice):
    def capture(self, work):
        work()


def blank_weight(outputs, inputs, dtype, recipe=None):
    """A recipe with zeros gets act-order too."""
    weight = torch.empty(outputs, inputs, dtype=dtype, device="meta")
    if not recipe:
        return weight
    scales = weight[:, :: recipe.group or inputs]
    more = {"zeros": scales.byte(), "order": weight[0].int()} if recipe.has_zeros else {}
    return Quantized(
        kind=recipe.kind,
        codes=weight.byte(),
        scales=scales,
        group=recipe.group,
        rounding=recipe.rounding,
        dtype=dtype,
        **more,
    )


def record(sizes, dtype, cache_dtype, extras, quantized=False, gpt2=False, head=False, *, layers=2):
    kernels = GpuBackend(Shapes())
    (vocabulary, hidden, mlp, heads, kv_heads, head_dim) = sizes

    def linear(outputs, inputs, **options):
        bias = kernels.zeros(outputs, dtype=dtype) if extras else None
        weight = blank_weight(outputs, inputs, dtype, quantized if isinstance(quantized, Recipe) else None)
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
        mlp=Mlp(norm=norm, width=mlp, gate_up=gate_up, down=down, curve=Curve.GELU if gpt2 else Curve.PLAIN),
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
    inputs = InputBatch(kernels, MAX_ROWS, 32_768, tap_tables(2, MAX_ROWS), max_logit_rows=LOGIT_ROWS)
    runner = ModelRunner(
        config, weights, inputs, CacheSize(1000), cache_dtype, Taps(inputs, hidden, 2) if head else None
    )
    trace = kernels.zeros(LOGIT_ROWS, vocabulary, dtype=torch.int32) if extras else None
    sampling = {"token_pages": runner.cache.tokens, "eos_token_ids": [] if extras else [1, 2], "trace": trace}
    DraftLoop(inputs, runner, Sampler(inputs, runner.logits, **sampling))
    if head:
        record_head(kernels, config, weights, linear, cache_dtype)


def record_head(kernels, config, weights, linear, cache_dtype):
    """DSpark with a reduced vocabulary, and with DFlash2's two operations, has every kind of launch that a head has."""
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
    inputs = head_inputs(kernels, LOGIT_ROWS, 32_768, config)
    HeadRunner(head, network, inputs, CacheSize(1000), cache_dtype, token_ids=torch.arange(size), eos_token_ids=[1, 2])
    program = kernels.program(LOGIT_ROWS, inputs.table("row_count"))
    width = config.hidden_size
    x, changes, out, logits = (kernels.activations(LOGIT_ROWS, n) for n in (width, width // 8, width, 248_320))
    program.convolve_blocks(x, kernels.zeros(2, width, dtype=torch.float32), changes, 8, out, add=True)
    program.keep_best(logits, 16)
    program.seal()


class Share(Ranks):
    __init__ = Shares.__init__

    def all_gather(self, out, own):
        pass


def record_adapters():
    """Each kind of matrix that an 8B has, with 16-bit inputs."""
    kernels = GpuBackend(Shapes())
    inputs = InputBatch(kernels, MAX_ROWS, 32_768, adapter_tables(2**20, MAX_ROWS, LOGIT_ROWS))
    program = kernels.program(MAX_ROWS, inputs.on_device.row_count)
    program.adapters = AdapterPool(inputs, 2**20, 64).for_all_rows
    for widths, depth, gated in (
        ((4096, 1024, 1024), 4096, False),
        ((14_336,) * 2, 4096, True),
        ((4096,), 14_336, False),
    ):
        source = Source(tuple(map(str, range(len(widths)))), widths, depth, (range(sum(widths)),), gated)
        weight = replace(kernels.pack(blank_weight(sum(widths), depth, torch.bfloat16), gated=gated), source=source)
        x = kernels.activations(MAX_ROWS, depth, weight)
        program.matmul(x, weight, kernels.activations(MAX_ROWS, sum(widths) // (1 + gated)), add=len(widths) == 1)
    program.seal()


def record_family(name, group=None, **config):
    """With 8 experts, which load faster."""
    kernels = GpuBackend(Shapes(), group)
    settings = FAMILIES[name] | ({"num_experts": 8} if "moe" in name else {})
    family = families()[settings["model_type"]](AutoConfig.for_model(**settings), 32_768)
    network = family.load(BlankReader({"dtype": "bfloat16", **config}, kernels, None))
    config = own_config(family.config, kernels.group)
    size = replace(CacheSize.empty(config.cache_specs, 32_768), pages=1000, window_pages=600, pass_pages=2)
    inputs = InputBatch(kernels, MAX_ROWS, 32_768, max_logit_rows=LOGIT_ROWS, has_windows=True)
    ModelRunner(config, network, inputs, size, torch.float16)


def record_model(name):
    if name in MODELS:
        record(*MODELS[name])
    elif name == "adapters":
        record_adapters()
    elif name == "qwen3_moe":
        fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["gate"]}
        record_family(name, quantization_config=fp8)
    elif name == "gpt_oss":
        record_family(name, quantization_config={"quant_method": "mxfp4"})
    elif name == "nemotron_h":
        record_family(name, quantization_config={"quant_algo": "NVFP4", "exclude_modules": ["gate", "in_proj"]})
    else:
        record_family(name)
    if name == "qwen3_5_text":  # with more ranks than it has key heads
        record_family(name, Share(0, 8))


def compile_all(driver, models):
    """Yields the model, one of its launches, and what that compiled to in each bucket."""
    binaries = {}
    Op.launch = lambda op, bucket: binaries.setdefault(id(op), (op, []))[1].append(driver.launch(op, bucket))
    for name in models:
        record_model(name)
        yield from ((name, op, compiled) for op, compiled in binaries.values())
        binaries.clear()


def sums_of(op):
    """Names what a launch sums over, alike for every tiling and on any number of ranks."""
    names = "KIND", "GROUP", "INPUTS", "HEAD_DIM", "KEY_DIM", "EXPERTS"
    width = op.constants["WIDTH"] if op.kernel is rowwise.norm_kernel else None
    return str([width, *map(op.constants.get, names), [getattr(each, "dtype", None) for each in op.tensors if width]])


def describe(op, by_bucket, architecture):
    first = by_bucket[0]
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x(?:b?f16|f8|i8)", first.asm["ttgir"])
    return {
        "kernel": op.kernel.__name__,
        "ptx": first.asm["ptx"],
        "binaries": len({each.hash for each in by_bucket}),
        "spilled": spilled_bytes(first, architecture),
        "buffers": list(map(int, buffers)),
        "has_loaded_accumulator": has_loaded_accumulator(first),
        "overwrites_operand_in_use": overwrites_operand_in_use(first),
        "sums_of": sums_of(op),
        "sum_orders": sum_orders(first),
        "constants": str(op.constants),
    }


if __name__ == "__main__":
    Shapes.architecture = int(sys.argv[1])
    Shapes.shared_bytes = int(sys.argv[2])
    seen = set()
    with tempfile.TemporaryDirectory() as folder:
        driver = StubDriver(folder, Shapes.architecture, Shapes.shared_bytes)
        for model, op, by_bucket in compile_all(driver, sys.argv[3:] or [*MODELS, "adapters", *FAMILIES]):
            if (hashes := frozenset(each.hash for each in by_bucket)) not in seen:
                seen.add(hashes)
                print(json.dumps({"model": model} | describe(op, by_bucket, Shapes.architecture)), flush=True)
