"""Buckets and buffers, on a device that only takes notes."""

from contextlib import contextmanager

import pytest
import torch

pytest.importorskip("triton")

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.gpu.device import Interpreter
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.gpu.launch import Op, bucket_for, buckets
from draftlane_runtime.drafting import DraftInput
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from tests.support.models import load, save_model


class Notebook(Interpreter):
    def __init__(self):
        self.notes, self.captures, self.launched = [], 0, []

    def capture(self, work):
        """Like a graph, it repeats the launches made now, and runs no Python of ours again."""
        self.captures += 1
        self.launched.clear()
        work()
        (bucket,) = set(self.launched)
        return lambda: self.notes.append(bucket)

    @contextmanager
    def turn(self):
        yield
        self.notes.append("wait")


@pytest.fixture
def noted(tmp_path, monkeypatch):
    device, copy = Notebook(), torch.Tensor.copy_
    monkeypatch.setattr(Op, "launch", lambda op, bucket: device.launched.append(bucket))
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: GpuBackend(device))
    model = load(save_model(tmp_path, dtype=torch.float16), max_rows=24, cache_bytes=None)
    assert device.captures == 4 * 6  # at start: every program in every bucket

    def noted_copy(to, source, **options):
        device.notes.append(f"copy {to.nbytes}")
        return copy(to, source, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", noted_copy)
    monkeypatch.setattr(device, "capture", None)
    monkeypatch.setattr(GpuBackend, "zeros", None)  # nothing is allocated after start
    return model, device.notes


@pytest.mark.parametrize("max_rows", [1, 2, 3, 24, 256, 300])
def test_every_row_count_gets_the_smallest_bucket_that_holds_it(max_rows):
    sizes = buckets(max_rows)
    assert sizes == sorted(set(sizes))
    for rows in range(1, max_rows + 1):
        assert rows <= bucket_for(rows, sizes) <= min(2 * rows - 1, max_rows)
    with pytest.raises(ValueError, match="at most"):
        bucket_for(max_rows + 1, sizes)


def test_a_pass_is_one_copy_in_its_graphs_and_one_copy_back(noted):
    model, notes = noted
    spans = [Span([1] * 17, 0, [0, 1], 0), Span([2, 3, 4], 0, [2], 3)]
    model.sampler.sample([SampleRequest(Sampling(), [2, 3, 4], 1, 3)], model.runner.stage(spans))
    assert notes[0].startswith("copy")
    assert notes[1:] == [24, 4, 4, f"copy {3 * 180}", "wait"]


def test_a_whole_hold_is_too_and_its_passes_narrow_as_chains_end(noted):
    model, notes = noted
    depths = [3, 0, 1, 2, 1]
    model.draft_loop.draft(
        [DraftInput([1, 2], 0, [n], SampleRequest(Sampling(), [1, 2], 2), d) for n, d in enumerate(depths)]
    )
    assert notes[0].startswith("copy")
    assert notes[1:] == [16, 4, 4, 4, *[2] * 4, *[1] * 4, f"copy {12 * 11}", "wait"]


def test_the_copy_in_holds_only_what_this_call_needs(noted):
    model, notes = noted
    for sampling in (Sampling(), Sampling(presence_penalty=1), Sampling()):
        model.sampler.sample(
            [SampleRequest(sampling, [1] * 300, 1)], model.runner.stage([Span([1], 299, range(19), 1)])
        )
    plain, with_history, again = (int(note.split()[1]) for note in notes[::6])
    assert plain == again < 4096
    assert with_history == plain + 4 * (300 + 64)


def test_a_gpu_cache_takes_its_fraction_of_the_free_memory(tmp_path, monkeypatch, noted):
    assert noted[0].pages.total == 24 * 512 // 16  # no more than every lane could fill
    monkeypatch.undo()
    monkeypatch.setattr(Interpreter, "spare_bytes", lambda _: 100 * 8192)
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: GpuBackend(Interpreter()))
    assert [load(tmp_path, cache_bytes=None, cache_fraction=each).pages.total for each in (None, 0.3)] == [80, 30]
