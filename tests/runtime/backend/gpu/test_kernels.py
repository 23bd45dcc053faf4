"""Each GPU kernel beside torch in float64, and beside itself at other row counts, places and buckets."""

import math

import pytest
import torch
from torch.nn.functional import silu

from draftlane_runtime.backend.interface import CacheView, Norm
from tests.support.models import same_bits, uniform
from tests.support.programs import Recorder
from tests.support.sampling import gumbel

pytestmark = pytest.mark.triton

ROWS = 70
UNTOUCHED = 7.0


def assert_close(ours, expected, dtype):
    """Within a few roundings of `dtype`, at the scale of the largest value."""
    error = (ours.double() - expected).abs().max() / expected.abs().max()
    assert error < max(2 * torch.finfo(dtype).eps, 2e-6)


def same_for_every_batch(recorder, inputs, values, out):
    """Runs `values` whole and in pieces, each piece moved to the first rows. Returns what the whole gave."""

    def run(start, end, bucket=None):
        inputs.fill_(math.nan if inputs.is_floating_point() else 0)[: end - start] = values[start:end]
        out.fill_(UNTOUCHED)
        recorder.run(end - start, bucket)
        assert (out[end - start :] == UNTOUCHED).all()
        return out[: end - start].to("cpu", torch.float32, copy=True)

    whole = run(0, ROWS)
    for start, end, bucket in [(0, 1, None), (69, 70, ROWS), (3, 6, 32), (7, 24, None), (5, 69, None), (1, 66, None)]:
        assert same_bits(run(start, end, bucket), whole[start:end]), (start, end, bucket)
    return whole


@pytest.mark.parametrize(("inputs", "outputs", "split"), [(72, 101, False), (1530, 70, True)])
@pytest.mark.parametrize("ending", ["plain", "added", "gated"])
def test_matmul(kernels, dtype, inputs, outputs, split, ending):
    gated = ending == "gated"
    weight, values = (uniform(0, (outputs * (1 + gated), inputs)) / 8).to(dtype), uniform(1, (ROWS, inputs)).to(dtype)
    bias = None if ending == "plain" else uniform(2, len(weight))
    matrix, recorder = kernels.pack(weight, bias, gated=gated), Recorder(kernels, ROWS)
    x, out = kernels.activations(ROWS, inputs, matrix), kernels.activations(ROWS, outputs, matrix if gated else None)
    recorder.program.matmul(x, matrix, out, add=ending == "added")
    assert len(recorder.program.ops) == 1 + split

    expected = values.double() @ weight.double().T + (0 if bias is None else bias)
    if gated:
        expected = silu(expected[:, :outputs]) * expected[:, outputs:]
    ours = same_for_every_batch(recorder, x, values, out)
    error = (ours - expected - UNTOUCHED * (ending == "added")).abs().max() / expected.abs().max()
    assert error < max(1e-5, torch.finfo(out.dtype).eps)  # sums are in fp32, whatever the operands


def test_the_gated_activation_is_right_at_extremes(kernels):
    gates = torch.tensor([-6e4, -100, -20, -1, 0, 1e-3, 1, 20, 100, 6e4]).half()
    matrix, recorder = (
        kernels.pack(torch.cat([gates, torch.ones(10).half()])[:, None], gated=True),
        Recorder(kernels, 1),
    )
    recorder.program.matmul(kernels.activations(1, 1, matrix).fill_(1), matrix, out := kernels.activations(1, 10))
    recorder.run(1)
    torch.testing.assert_close(out[0].cpu().double(), silu(gates.double()), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(("width", "segments"), [(72, 1), (20, 6), (3000, 1)])
def test_rms_norm(kernels, dtype, width, segments):
    values, weight = uniform(0, (ROWS, width * segments)) * 300, uniform(1, width)
    x, out = kernels.activations(ROWS, width * segments), kernels.zeros(ROWS, width * segments, dtype=dtype)
    (recorder := Recorder(kernels, ROWS)).program.norm(x, Norm(kernels.vector(weight)), 1e-5, out)
    expected = torch.rms_norm(values.double().view(ROWS, segments, width), [width], weight.double(), 1e-5)
    assert_close(same_for_every_batch(recorder, x, values, out), expected.flatten(1), dtype)


def test_embedding(kernels, dtype):
    table, values = uniform(0, (259, 300)).to(dtype), torch.arange(ROWS, dtype=torch.int32) * 37 % 259
    tokens, out = kernels.zeros(ROWS, dtype=torch.int32), kernels.activations(ROWS, 300)
    (recorder := Recorder(kernels, ROWS)).program.embed(kernels.pack(table), tokens, out)
    assert torch.equal(same_for_every_batch(recorder, tokens, values, out), table[values].float())


def test_rotary_angles_far_into_a_context(kernels):
    values, frequencies = torch.arange(ROWS, dtype=torch.int32) ** 3 * 3, uniform(0, 10).abs()
    positions, recorder = kernels.zeros(ROWS, dtype=torch.int32), Recorder(kernels, ROWS)
    out = recorder.program.angles(positions, kernels.vector(frequencies), 1.25)
    angles = (values[:, None] * frequencies).double()
    expected = 1.25 * torch.cat([angles.cos(), angles.sin()], 1)
    assert_close(same_for_every_batch(recorder, positions, values, out), expected, torch.float32)


class Attention:
    """The rotary step, the cache and attention together, over one lane of 600 tokens: past one round of splits."""

    LENGTH, MAX_ROWS = 600, 256

    def __init__(self, kernels, dtype, heads, kv_heads, head_dim, window):
        self.shape, self.window, self.dtype = (heads, kv_heads, head_dim), window, dtype
        self.values = uniform(0, (self.LENGTH, (heads + 2 * kv_heads) * head_dim)) * 2
        self.frequencies = uniform(1, head_dim // 2).abs()
        self.pages = kernels.zeros(40, *kernels.page_shape(kv_heads, head_dim), dtype=dtype)
        self.lanes, self.positions = (kernels.zeros(self.MAX_ROWS, dtype=torch.int32) for _ in range(2))
        tables = kernels.vector(torch.tensor([39, *(7 * page % 39 for page in range(38))], dtype=torch.int32))
        cache = CacheView(self.pages, head_dim, self.LENGTH, tables, self.lanes, self.positions)
        self.qkv = kernels.activations(self.MAX_ROWS, self.values.shape[1])
        self.out, self.recorder = kernels.activations(self.MAX_ROWS, heads * head_dim), Recorder(kernels, self.MAX_ROWS)
        angles = self.recorder.program.angles(self.positions, kernels.vector(self.frequencies), 1.0)
        self.recorder.program.rotate_store(self.qkv, angles, heads, cache)
        self.recorder.program.attention(self.qkv, heads, cache, window, self.out)

    def run(self, start, end, neighbours=0, bucket=None):
        rows = neighbours + end - start
        self.qkv[:rows] = torch.cat([-self.values[:neighbours], self.values[start:end]])
        self.lanes[:rows] = torch.tensor([0] * neighbours + [1] * (end - start))
        self.positions[:rows] = torch.tensor([*range(neighbours), *range(start, end)])
        self.recorder.run(rows, bucket)
        return self.out[neighbours:rows].to("cpu", copy=True)

    def whole(self):
        return torch.cat([self.run(start, min(start + 256, self.LENGTH)) for start in range(0, self.LENGTH, 256)])

    def expected(self):
        heads, kv_heads, head_dim = self.shape
        position = torch.arange(self.LENGTH)
        angles = (position[:, None] * self.frequencies).double().repeat(1, 2)
        q, k, v = self.values.double().view(self.LENGTH, -1, head_dim).transpose(0, 1).split([heads, *[kv_heads] * 2])
        q, k = (x * angles.cos() + torch.cat([-x.chunk(2, 2)[1], x.chunk(2, 2)[0]], 2) * angles.sin() for x in (q, k))
        back = position[:, None] - position
        seen = (back >= 0) & (back < (self.window or self.LENGTH))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("shape", [(6, 2, 20, None), (4, 1, 128, None), (1, 1, 64, 37)], ids=str)
def test_rotary_and_attention(kernels, dtype, shape):
    attention = Attention(kernels, dtype, *shape)
    whole = attention.whole()
    assert_close(whole, attention.expected(), dtype)
    pieces = [(0, 1), (1, 2), (15, 18), (63, 64), (62, 67), (100, 171), (511, 512), (505, 520), (560, 561), (599, 600)]
    for index, (start, end) in enumerate(pieces):
        ours = attention.run(start, end, neighbours=index % 3 * 5, bucket=256 if index % 4 == 1 else None)
        assert same_bits(ours, whole[start:end]), (start, end)


@pytest.mark.parametrize("column", [120, 160], ids=["key", "value"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
def test_a_later_row_that_is_not_finite_spoils_only_the_rows_that_see_it(kernels, column, poison):
    attention = Attention(kernels, torch.float16, 6, 2, 20, None)
    clean = attention.run(0, 8)
    attention.values[5, column] = poison
    spoilt = attention.run(0, 8)
    assert same_bits(spoilt[:5], clean[:5])
    if math.isnan(poison):
        assert spoilt[5:].isnan().any(1).all()
    elif math.isfinite(poison):  # the cache saturates
        assert spoilt.isfinite().all()


def test_the_noise_is_right_over_the_whole_range_of_the_hash(kernels):
    from tests.runtime.backend.gpu.noise_probe import noise_of

    bits = [0, 2**64 - 1, *(2**power for power in range(11, 64)), *(2**64 - 2**power for power in range(11, 64))]
    bits += [2**60 - 2**20] * (128 - len(bits))  # where the series is least accurate
    assert noise_of(kernels, bits) == pytest.approx([gumbel(each) for each in bits], abs=1e-5)
