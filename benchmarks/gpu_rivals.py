"""What the GPU kernels are timed against. Rivals are captured as graphs too, so that launches cost them no more."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from benchmarks.timing import alternate, median_ratio
from draftlane_runtime.backend.gpu.kernels import GpuBackend
from draftlane_runtime.backend.interface import Backend, Matrix

_MOST_BYTES = 2**31  # far more than any cache holds


def _wait_for(kernels: GpuBackend, work: Callable[[], None]) -> None:
    kernels.device.queue(work)()


def gpu_readers(kernels: Backend, size: int) -> list[Callable[[], object]]:
    """Functions that each read `size` bytes, in pieces so large that the gaps between them do not count."""
    assert isinstance(kernels, GpuBackend)
    pieces = -(-size // _MOST_BYTES)
    piece = kernels.zeros(size // pieces // 4, dtype=torch.float32).normal_()

    def read(reduce: Callable[[], object]) -> None:
        for _ in range(pieces):
            reduce()

    graphs = [kernels.device.capture(partial(read, reduce)) for reduce in (piece.sum, piece.amax)]
    return [partial(_wait_for, kernels, graph) for graph in graphs]


def against_cublas(
    kernels: Backend, matrices: Mapping[str, Sequence[Matrix]], counts: Sequence[int], rounds: int
) -> dict[str, dict[str, float]]:
    """Our time over torch.matmul's, by rows and kind of matrix. Every layer's matrix is used, so none is in a cache.

    Ours include the gated activation, and cuBLAS's do not.
    """
    assert isinstance(kernels, GpuBackend)
    most = max(counts)
    count = kernels.zeros(1, dtype=torch.int32)
    ours = {}
    operands = {}
    for kind, weights in matrices.items():
        outputs, inputs = weights[0].data.shape
        x = kernels.activations(most, inputs, weights[0]).normal_()
        out = kernels.activations(most, outputs // (1 + weights[0].gated))
        ours[kind] = kernels.new_program(most, count)
        for weight in weights:
            ours[kind].matmul(x, weight, out)
        ours[kind].seal()
        operands[kind] = x, kernels.activations(most, outputs, weights[0])

    def theirs(kind: str, rows: int) -> None:
        x, out = operands[kind]
        for weight in matrices[kind]:
            torch.matmul(x[:rows], weight.data.T, out=out[:rows])

    ratios = {}
    for rows in counts:
        count.fill_(rows)
        rivals = {(kind, "ours"): partial(ours[kind].replay, rows) for kind in matrices}
        graphs = {(kind, "theirs"): kernels.device.capture(partial(theirs, kind, rows)) for kind in matrices}
        times = alternate({name: partial(_wait_for, kernels, work) for name, work in (rivals | graphs).items()}, rounds)
        for side in ("ours", "theirs"):
            times["all", side] = list(map(sum, zip(*(times[kind, side] for kind in matrices), strict=True)))
        ratios[str(rows)] = {
            kind: median_ratio(times[kind, "ours"], times[kind, "theirs"]) for kind in (*matrices, "all")
        }
    return ratios
