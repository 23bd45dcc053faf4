"""bf16 arithmetic is one sum in one order, whichever instructions work it out."""

import pytest
import torch
from torch.nn.functional import pad

from draftlane_runtime.backend.cpu.kernels import CpuBackend, instruction_sets
from draftlane_runtime.backend.cpu.packing import BF16_SETS
from tests.support.models import load, logits_in_chunks, same_bits, save_model, uniform
from tests.support.programs import Recorder

SETS = instruction_sets()


def product(instruction_set, x, weight, **options):
    kernels = CpuBackend(2, instruction_set, "bf16")
    rows = kernels.activations(*x.shape).copy_(x)
    out = kernels.activations(len(x), len(weight))
    recorder = Recorder(kernels, len(x))
    recorder.program.matmul(rows, kernels.pack(weight, **options), out)
    recorder.run(len(x))
    return out


def as_specified(x, weight):
    """Products of bf16 values are exact in fp32, so a multiplication and an addition round as an FMA does."""
    x, weight = (each.where(each.abs() >= 2**-50, 0).bfloat16().float() for each in (x, weight.bfloat16()))
    x, weight = (pad(each, (0, -each.shape[1] % 32)) for each in (x, weight))
    total = torch.zeros(len(x), len(weight))
    for kblock in range(0, x.shape[1], 32):
        even, odd = (
            sum(x[:, k, None] * weight[:, k] for k in range(first, kblock + 32, 2)) for first in (kblock, kblock + 1)
        )
        total += even + odd
    return total


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (3, 33, 70), (17, 301, 33), (40, 600, 64), (67, 8230, 330)]
)
def test_a_product_is_the_specified_sum(instruction_set, rows, inputs, outputs):
    x = uniform(0, (rows, inputs)) / 3
    weight = uniform(1, (outputs, inputs)) ** 5
    assert same_bits(product(instruction_set, x, weight), as_specified(x, weight))


@pytest.mark.parametrize("instruction_set", SETS)
def test_factors_too_small_to_count_never_make_a_denormal_sum(instruction_set):
    x = uniform(0, (5, 64)) * 2.0**-48
    weight = uniform(1, (32, 64)) * 2.0 ** -torch.arange(48, 112, 2)[:, None]
    found = product(instruction_set, x, weight)
    assert same_bits(found, as_specified(x, weight))
    assert found[:, 0].all()
    assert not found[:, 2:].any()


@pytest.mark.parametrize("instruction_set", SETS)
def test_a_row_that_is_not_finite_stays_so_and_harms_no_other(instruction_set):
    x = uniform(0, (3, 40))
    weight = uniform(1, (8, 40))
    x.view(torch.int32)[1, 7] = 2**31 - 1  # the NaN that careless rounding turns into zero
    found = product(instruction_set, x, weight)
    assert found[1].isnan().all()
    assert same_bits(found[::2], as_specified(x[::2], weight))


@pytest.mark.parametrize("instruction_set", SETS)
def test_every_bf16_weight_survives_packing_however_rare_its_exponent(instruction_set):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    table = values[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))].view(64, 1024)
    kernels = CpuBackend(1, instruction_set, "bf16")
    out = kernels.activations(64, 1024)
    recorder = Recorder(kernels, 64)
    recorder.program.embed(kernels.pack(table), torch.arange(64, dtype=torch.int32), out)
    recorder.run(64)
    torch.testing.assert_close(out, table.where(~(table.abs() < 2**-50), 0).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("instruction_set", [name for name in SETS if name in BF16_SETS])
def test_bf16_instructions_keep_ordinary_weights_in_about_twelve_bits(instruction_set):
    weight = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert CpuBackend(1, instruction_set, "bf16").pack(weight).data.nbytes < 0.76 * weight.nbytes


def test_the_numerics_id_covers_the_arithmetic_and_not_the_instruction_set(tiny):
    ids = {load(tiny, instruction_set=each).numerics_id for each in SETS}
    assert ids == {load(tiny, cpu_arithmetic="bf16").numerics_id}
    assert load(tiny, cpu_arithmetic="fp32").numerics_id not in ids


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_checkpoints_keep_fp32_by_default(tmp_path, dtype):
    default, fp32 = (load(save_model(tmp_path, dtype=dtype), cpu_arithmetic=each) for each in ("auto", "fp32"))
    assert default.numerics_id == fp32.numerics_id
    assert same_bits(*(logits_in_chunks(each, [1, 2, 3], [3]) for each in (default, fp32)))
