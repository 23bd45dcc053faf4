"""Runs single operations of either back end."""


class Recorder:
    """A program of its own, with the cell that says how many rows it runs."""

    def __init__(self, kernels, max_rows):
        self.kernels, self.count = kernels, kernels.buffer(1)
        self.program, self.sealed = kernels.program(max_rows, self.count.device), False

    def run(self, rows, bucket=None):
        if not self.sealed:
            self.program.seal()
            self.sealed = True
        self.count.host[0] = rows
        self.kernels.run([(self.program, bucket or rows)], self.count)
