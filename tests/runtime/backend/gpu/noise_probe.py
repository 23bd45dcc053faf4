"""Reaches the noise function, which no sampling call can give chosen bits."""

import torch
import triton
import triton.language as tl

from draftlane_runtime.backend.gpu.noise import gumbel


@triton.jit
def _probe(bits, out, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    tl.store(out + index, gumbel(tl.load(bits + index).to(tl.uint64, bitcast=True)))


def noise_of(kernels, bits):
    signed = kernels.vector(torch.tensor([(each + 2**63) % 2**64 - 2**63 for each in bits]))
    out = kernels.zeros(len(bits), dtype=torch.float32)
    _probe[(1,)](signed, out, len(bits))
    return out.tolist()
