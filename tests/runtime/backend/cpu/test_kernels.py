import math

import numpy as np
import pytest
import torch

from draftlane_runtime import _kernels
from draftlane_runtime.backend.cpu.kernels import CpuBackend, instruction_sets
from draftlane_runtime.backend.interface import CacheView
from tests.support.models import uniform
from tests.support.programs import Recorder
from tests.support.sampling import noise_bits


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_every_finite_fp16_weight_is_widened_exactly(instruction_set):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    halves = halves[halves.isfinite()]
    kernels = CpuBackend(1, instruction_set)
    x = kernels.activations(1, 1).fill_(1)
    out = kernels.activations(1, len(halves))
    recorder = Recorder(kernels, 1)
    recorder.program.matmul(x, kernels.pack(halves[:, None]), out)
    recorder.run(1)
    assert torch.equal(out[0], halves.float())


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_the_cache_rounds_to_nearest_even_and_saturates(instruction_set):
    steps = torch.arange(0, 0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (steps[:-1] + steps[1:]) / 2
    values = torch.cat(
        [steps, -ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1]), torch.tensor([1e9, -7e4, 0])]
    )
    kernels = CpuBackend(1, instruction_set)
    width = len(values)
    pages = torch.zeros(1, *kernels.page_shape(1, width), dtype=torch.float16)
    zeros = dict.fromkeys(("page_tables", "lanes", "positions"), kernels.zeros(1, dtype=torch.int32))
    cache = CacheView(pages=pages, head_dim=width, max_context=1, **zeros)
    qkv = kernels.activations(1, 3 * width)
    recorder = Recorder(kernels, 1)
    qkv[0, 2 * width :] = values
    recorder.program.rotate_store(qkv, torch.zeros(1, width), 1, cache)
    recorder.run(1)
    assert torch.equal(pages[0, 0, 1, :width], values.clamp(-65504, 65504).half())


def test_rotary_angles_are_right_far_into_a_context():
    positions = torch.tensor([0, 1, 777, 131_071, 1_000_000], dtype=torch.int32)
    frequencies = uniform(0, (32,)).abs()
    recorder = Recorder(CpuBackend(1), 5)
    out = recorder.program.angles(positions, frequencies, 1.0)
    recorder.run(5)
    angles = (positions[:, None] * frequencies).double()
    assert (out - torch.cat([angles.cos(), angles.sin()], 1)).abs().max() < 6e-8


def test_the_gated_activation_is_right_at_extremes():
    gates = torch.tensor([-1e30, -100, -20, -1, 0, 1e-20, 1, 20, 100, 1e30])
    kernels = CpuBackend(1)
    x = kernels.activations(1, 1).fill_(1)
    out = kernels.activations(1, 10)
    recorder = Recorder(kernels, 1)
    recorder.program.matmul(x, kernels.pack(torch.cat([gates, torch.ones(10)])[:, None], gated=True), out)
    recorder.run(1)
    np.testing.assert_allclose(out[0], torch.nn.functional.silu(gates.double()), rtol=3e-7, atol=1e-30)


def test_the_noise_is_the_specified_hash_and_finite_at_its_extremes():
    assert _kernels.noise_bits(2**64 - 1, 5, 77) == noise_bits(-1, 5, 77)
    assert _kernels.gumbel(0) == pytest.approx(53 * math.log(2))
    assert _kernels.gumbel(2**64 - 1) == pytest.approx(-math.log(53 * math.log(2)))
