"""Only some processors compress their weights, so this moves stand-ins for such matrices on any."""

import ctypes

import torch

from draftlane_runtime.backend.cpu.arena import Arena
from draftlane_runtime.backend.cpu.overwriting import Overwriter
from draftlane_runtime.backend.cpu.packing import Packed


def two_panels(allocate, size, value):
    data = allocate(size, dtype=torch.uint8).fill_(value)
    data[size // 2 :] += 1
    return Packed(data, torch.bfloat16, layout=0, panels=2, inputs=1, starts=torch.tensor([0, size // 2, size]))


def test_a_compressed_matrix_is_found_from_its_first_address_as_it_grows_and_shrinks():
    arena = Arena()
    before, matrix, after = (two_panels(arena.zeros, 20_000, 1) for _ in range(3))
    overwriter = Overwriter(arena)
    for value, size in enumerate([18_000, 30_000, 30_100, 100, 90_000], 10):
        overwriter.overwrite(matrix, lambda allocate, size=size, value=value: two_panels(allocate, size, value))
        for panel in range(2):
            found = ctypes.string_at(matrix.data.data_ptr() + int(matrix.starts[panel]), size // 2)
            assert found == bytes([value + panel]) * (size // 2)
    assert (bool(before.data.all()), bool(after.data.all()), bool(matrix.data[8000:12_000].any())) == (
        True,
        True,
        False,
    )
