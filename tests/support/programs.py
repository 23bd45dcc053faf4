"""Runs single operations of either back end."""

from array import array

import torch

from draftlane_runtime.backend.interface import Call


class Recorder:
    """A program of its own, with the cell that says how many rows it runs."""

    def __init__(self, kernels, max_rows):
        self.kernels = kernels
        self.count = kernels.zeros(1, dtype=torch.int32)
        self.program = kernels.program(max_rows, self.count)
        self.sealed = False

    def run(self, rows, bucket=None):
        if not self.sealed:
            self.program.seal()
            self.sealed = True
        self.kernels.run(Call(array("i", [rows]), self.count, [(self.program, bucket or rows)]))
