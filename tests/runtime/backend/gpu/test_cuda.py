"""The real CUDA host code over a strict, deferred torch.cuda, and a planted fault for each of its rules."""

import gc
import weakref
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from draftlane_proto.sampling import Sampling
from draftlane_runtime.backend.gpu import cuda
from draftlane_runtime.backend.gpu.device import Device
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.interface import Call
from draftlane_runtime.drafting import DraftInput
from draftlane_runtime.errors import DeviceLostError
from draftlane_runtime.loading.update import update_weights
from draftlane_runtime.runner import Span, sampled_in
from draftlane_runtime.sampler import SampleRequest
from tests.runtime.backend.gpu.strict_cuda import POISON, StrictCuda
from tests.support.adapters import adapted_logits, place_adapters, save_adapter, save_next_version
from tests.support.models import load, same_bits, save_model, table
from tests.support.tiers import RECORD_OPTIONS, RECORD_SHAPE, logits_after_moving_a_page

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real torch.cuda is here"),
]


class Doubling:
    """A program of one launch, and calls of it."""

    def __init__(self, backend):
        self.backend = backend
        self.count = backend.zeros(1, dtype=torch.int32)
        self.x = backend.activations(1, 16).fill_(1)
        self.program = backend.program(1, self.count)
        self.program.scale(self.x, 2)
        self.program.seal()

    def submit(self):
        return self.backend.submit(Call(array("i", [1]), self.count, [(self.program, 1)], [self.x[0]]))


@pytest.fixture
def strict(monkeypatch):
    return StrictCuda(monkeypatch)


@pytest.fixture
def backend(strict):
    return GpuBackend(strict.device())


def decode(model):
    """Two passes that are queued together, as in a run, and then a hold."""
    runner = model.runner
    pages = table(3)
    waits = []
    for tokens, position in (([5, 6], 0), ([sampled_in(0)], 2)):
        launches = runner.stage([Span(tokens, position, pages, 1)])
        draw = model.sampler.stage([SampleRequest(Sampling(temperature=1, seed=1), position + len(tokens), 2)])
        waits.append(model.backend.submit(runner.inputs.finish([*launches, draw], [model.sampler.results[:1]])))
    with ThreadPoolExecutor(1) as other_thread:
        results = [other_thread.submit(wait).result().arrays[0][0, :3].tolist() for wait in waits]
    return results, model.draft_loop.draft([DraftInput([7], 3, pages, SampleRequest(Sampling(), 4, 2), 2)])


def test_a_model_gives_what_it_does_when_every_launch_runs_at_once(tmp_path, monkeypatch):
    folder = save_model(tmp_path, num_hidden_layers=1, intermediate_size=32, num_attention_heads=2)
    options = {"device": "cuda", "max_rows": 2, "max_context": 16, "cache_bytes": 2**16, "head_bytes": 2**14}
    expected = decode(load(folder, **options))
    device = StrictCuda(monkeypatch).device()
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: GpuBackend(device))
    model = load(folder, **options)
    gc.collect()
    assert decode(model) == expected


def test_an_adapter_and_new_weights_reach_the_graphs_that_were_captured_at_start(tmp_path, monkeypatch):
    first = save_model(tmp_path / "first", num_hidden_layers=1, intermediate_size=32, num_attention_heads=2)
    later = save_next_version(tmp_path / "later", first)
    adapter = save_adapter(tmp_path / "adapter", first)
    options = {"device": "cuda", "max_rows": 2, "max_context": 16, "cache_bytes": 2**16}
    options |= {"adapter_bytes": None, "expects_adapters": True}
    fresh = load(later, **options)
    expected = adapted_logits(fresh, [5, 6], *place_adapters(fresh, adapter))
    device = StrictCuda(monkeypatch).device()
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: GpuBackend(device))
    model = load(first, **options)
    monkeypatch.setattr(torch.cuda, "graph", None)
    gc.collect()
    with ThreadPoolExecutor(1) as other_thread:
        (start,) = other_thread.submit(place_adapters, model, adapter).result()
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(update_weights, model, later).result()
    assert same_bits(adapted_logits(model, [5, 6], start), expected)


def test_pages_are_copied_through_pinned_memory_in_order_with_the_passes(tmp_path, monkeypatch, backend):
    monkeypatch.setattr("draftlane_runtime.loading.load.open_backend", lambda *_: backend)
    kept, moved, blank = logits_after_moving_a_page(load(save_model(tmp_path, **RECORD_SHAPE), **RECORD_OPTIONS))
    assert kept == moved != blank


def test_work_runs_only_when_it_is_waited_for_and_a_control_that_does_not_wait_reads_poison(backend, monkeypatch):
    doubling = Doubling(backend)
    first, second = doubling.submit(), doubling.submit()
    assert doubling.x[0, 0] == 1
    assert [wait().arrays[0][0] for wait in (second, first)] == [4, 2]
    queue = backend.device.queue
    monkeypatch.setattr(backend.device, "queue", lambda work: queue(work) and float)
    assert doubling.submit()().arrays[0].view("i4")[0] == POISON


def test_a_graph_keeps_its_tensors_and_a_control_that_lets_them_go_fails(backend, monkeypatch):
    def replay_after_its_program_is_gone():
        graph = Doubling(backend).program._graphs[1]
        backend.programs.clear()
        gc.collect()
        backend.device.queue(graph)()

    replay_after_its_program_is_gone()
    monkeypatch.setattr(cuda, "Graph", lambda graph, work: graph.replay)
    with pytest.raises(AssertionError, match="freed memory"):
        replay_after_its_program_is_gone()


def test_a_programs_graphs_end_with_it_and_not_when_the_collector_runs(backend):
    with cuda._without_collection():
        graph = weakref.ref(Doubling(backend).program._graphs[1].graph)
        backend.programs.clear()
        assert graph() is None


@pytest.mark.parametrize("is_guarded", [True, False])
def test_no_dead_graph_is_collected_during_a_capture(backend, monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr(cuda, "_without_collection", nullcontext)

    def leave_a_dead_graph():
        cycle = [torch.cuda.CUDAGraph()]
        cycle.append(cycle)

    with nullcontext() if is_guarded else pytest.raises(AssertionError, match="destroyed during a capture"):
        backend.device.capture(leave_a_dead_graph)
    assert gc.isenabled()


def test_a_capture_refuses_a_wait_and_a_kernel_that_is_not_yet_compiled(backend, monkeypatch):
    with pytest.raises(AssertionError, match="a wait during a capture"):
        backend.device.capture(torch.zeros(1).cpu)
    monkeypatch.setattr(backend.device, "queue", lambda work: float)
    with pytest.raises(AssertionError, match="compiled during a capture"):
        Doubling(backend)


def test_copies_go_through_pinned_memory_and_a_control_with_pageable_memory_fails(backend, monkeypatch):
    doubling = Doubling(backend)
    monkeypatch.setattr(cuda.CudaDevice, "host_buffer", Device.host_buffer)
    with pytest.raises(AssertionError, match="pageable"):
        doubling.submit()


def test_each_thread_chooses_the_gpu_and_a_control_that_does_not_fails(backend, monkeypatch):
    doubling = Doubling(backend)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: doubling.submit()()).result().arrays[0][0] == 2
    monkeypatch.setattr(backend.device, "_in_use", nullcontext)
    with ThreadPoolExecutor(1) as thread, pytest.raises(AssertionError, match="without choosing"):
        thread.submit(doubling.submit).result()


def test_a_lost_device_is_reported_as_such_even_when_pinning_memory_finds_it(strict, backend):
    doubling = Doubling(backend)
    waiting = doubling.submit()
    strict.is_lost = True
    for call in (doubling.submit, waiting):
        with pytest.raises(DeviceLostError, match=r"a strict GPU failed: CUDA error: .* encountered$"):
            call()
