"""Buckets and buffers, on a device that only takes notes."""

import gc
import shutil
import weakref
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

pytest.importorskip("triton")

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend import gpu
from draftlane_runtime.backend.gpu.cuda import CudaDevice
from draftlane_runtime.backend.gpu.interpreter import Interpreter
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.gpu.launch import Op, bucket_for, buckets
from draftlane_runtime.backend.gpu.source import source_digest
from draftlane_runtime.backend.gpu.tilings import Tilings
from draftlane_runtime.drafting import DraftInput
from draftlane_runtime.runner import Span
from draftlane_runtime.sampler import SampleRequest
from tests.support.models import load, save_model, table


class Notebook(Interpreter):
    def __init__(self):
        self.notes = []
        self.captures = 0
        self.launched = []

    def capture(self, work):
        """Like a graph, it repeats the launches made now, and runs no Python of ours again."""
        self.captures += 1
        self.launched.clear()
        work()
        (bucket,) = set(self.launched)
        return lambda: self.notes.append(bucket)

    def queue(self, work):
        work()
        return lambda: self.notes.append("wait") or 0.0


@pytest.fixture
def noted(tmp_path, monkeypatch):
    device = Notebook()
    copy = torch.Tensor.copy_
    monkeypatch.setattr(Op, "launch", lambda op, bucket: device.launched.append(bucket))
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: GpuBackend(device))
    model = load(save_model(tmp_path, dtype=torch.float16), max_rows=24, cache_bytes=None)
    assert device.captures == 5 * 6 + 7  # at start: every program in every bucket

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
    spans = [Span([1] * 17, 0, table(0, 1), 0), Span([2, 3, 4], 0, table(2), 3)]
    model.pages.copy(0, 5)
    model.sampler.sample([SampleRequest(Sampling(), 3, 1, 3)], model.runner.stage(spans))
    assert notes[0].startswith("copy")
    assert notes[1:] == [16, 1, 24, 4, 4, f"copy {3 * 180}", "wait"]  # the tables, the page, the pass, the sampler


def test_a_whole_hold_is_too_and_its_passes_narrow_as_chains_end(noted):
    model, notes = noted
    depths = [3, 0, 1, 2, 1]
    model.draft_loop.draft(
        [DraftInput([1, 2], 0, table(n), SampleRequest(Sampling(), 2, 2), d) for n, d in enumerate(depths)]
    )
    assert notes[0].startswith("copy")
    assert notes[2:] == [16, 4, 4, 4, *[2] * 4, *[1] * 4, f"copy {12 * 11}", "wait"]


def test_a_graph_keeps_the_tensors_that_it_captured(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock())
    device = CudaDevice.__new__(CudaDevice)
    tensor = torch.ones(4)
    device.place = None
    alive = weakref.ref(tensor)
    graph = device.capture(tensor.sum)
    del tensor
    gc.collect()
    assert alive() is not None
    graph()
    torch.cuda.CUDAGraph().replay.assert_called_once()


def test_the_numerics_name_the_kernels_source_and_the_compiler(tmp_path, monkeypatch):
    before = GpuBackend(Interpreter()).numerics
    copy = shutil.copytree(Path(gpu.__file__).parent, tmp_path / "gpu")
    assert source_digest(copy) in before
    (copy / "matmul.py").write_text((copy / "matmul.py").read_text().replace("_MOST_SPLITS = 8", "_MOST_SPLITS = 4"))
    assert source_digest(copy) not in before
    monkeypatch.setattr(Interpreter, "compiler", "ptxas 13.0")
    assert GpuBackend(Interpreter()).numerics != before


@pytest.mark.parametrize(("rows", "launches"), [(1, 9), (2048, 8)])
def test_a_layer_of_an_8b_model_takes_few_launches(monkeypatch, rows, launches):
    from tests.runtime.backend.gpu.compile_all import MODELS, record

    monkeypatch.setattr(Tilings, "_allows", lambda *_: True)
    counts = []
    monkeypatch.setattr(Op, "launch", lambda op, bucket: counts.append(bucket) if bucket == rows else None)
    record(*MODELS["8B"], layers=1)
    one = len(counts)
    record(*MODELS["8B"], layers=2)
    assert len(counts) - 2 * one == launches


@pytest.mark.parametrize(("gib", "rows"), [(60, 2048), (7, 256), (0.5, 256)])
def test_a_gpus_passes_are_as_large_as_its_memory_affords(gib, rows):
    from draftlane_runtime.backend.group import Group
    from draftlane_runtime.loading.sizing import count_rows
    from draftlane_runtime.model import ModelOptions

    backend = MagicMock(group=Group(), default_rows=2048, spare_bytes=lambda: gib * 2**30)
    assert (
        count_rows(
            ModelOptions(),
            backend,
            MagicMock(cache_specs=(), vocabulary_size=128_256, hidden_size=4096, mlp_size=14_336),
            2**17,
        )
        == rows
    )


def test_a_gpu_cache_takes_its_fraction_of_the_free_memory(tmp_path, monkeypatch, noted):
    assert noted[0].pages.total == 24 * 512 // 16  # no more than every lane could fill
    monkeypatch.undo()
    monkeypatch.setattr(Interpreter, "spare_bytes", lambda _: 100 * 8192)
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: GpuBackend(Interpreter()))
    assert [load(tmp_path, max_rows=24, cache_bytes=None, cache_fraction=each).pages.total for each in (None, 0.3)] == [
        80,
        30,
    ]
