"""All that one call tells the kernels, in one buffer, so that it reaches a device in one copy."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from draftlane_proto.sampling import MAX_DEPTH, MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS
from draftlane_runtime.backend.interface import Backend, BatchTensors, HostDeviceBuffer, Launch, round_up
from draftlane_runtime.cache.pages import pages_for

# These three are mirrored, field for field, in csrc/ops.h and in the GPU kernels.
_REALS = "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"
_COUNTS = "top_k prompt_length history_start bias_start bias_count ban_until top_logprobs"
SETTINGS = np.dtype([*((n, "f8") for n in _REALS.split()), ("seed", "u8"), *((n, "i8") for n in _COUNTS.split())])
CHAIN = np.dtype([("slot", "i4"), ("last_slot", "i4"), ("chance", "f4"), ("min_chance", "f4")])
RESULT = np.dtype(f"i4, i4, f4, f4, ({MAX_TOP_LOGPROBS},)i4, ({MAX_TOP_LOGPROBS},)f4, i4")

_ALIGNMENT_WORDS = 4


class InputBatch:
    """Tables of a fixed size, then a heap for lists of any length. Only the part of the heap in use is copied."""

    def __init__(self, backend: Backend, max_rows: int, max_context: int) -> None:
        self.backend, self.max_rows, self.max_context = backend, max_rows, max_context
        widths = [1] * 7 + [SETTINGS.itemsize // 4, CHAIN.itemsize // 4]
        sizes = [round_up(size, _ALIGNMENT_WORDS) for size in (1, 1, *(max_rows * width for width in widths))]
        sizes.append(max_rows * (pages_for(max_context) + max_context + MAX_DEPTH + 2 * MAX_LOGIT_BIASES))
        self._words = backend.buffer(sum(sizes))
        (
            self.row_count,
            self.logit_count,
            # For each row of the pass:
            self.tokens,
            self.lanes,  # where in the heap its page table starts
            self.positions,
            self.extra_pages,  # see CacheView
            # For each row of logits:
            self.wanted,  # its row of the pass
            self.draw_lanes,  # its index in the two tables below
            self.draw_positions,  # of the token to be chosen
            # For each lane that samples:
            self.settings,
            self.chains,
            self.heap,
        ) = map(HostDeviceBuffer, self._words.host.split_with_sizes(sizes), self._words.device.split_with_sizes(sizes))
        self._heap, self._heap_start, self._heap_used = self.heap.host.numpy(), sum(sizes[:-1]), 0

    @property
    def on_device(self) -> BatchTensors:
        names = [field.name for field in fields(BatchTensors) if field.name != "max_rows"]
        return BatchTensors(**{name: getattr(self, name).device for name in names}, max_rows=self.max_rows)

    @staticmethod
    def fill(
        table: HostDeviceBuffer, values: Sequence[Any], dtype: "np.dtype[np.void] | type[np.int32]" = np.int32
    ) -> None:
        table.host.numpy().view(dtype)[: len(values)] = values

    def append(self, words: ArrayLike, spare: int = 0) -> int:
        """Returns where in the heap they start. The kernels may write the `spare` words after them."""
        start, array = self._heap_used, np.asarray(words, np.int32)
        self._heap[start : start + len(array)] = array
        self._heap_used += len(array) + spare
        return start

    def run(self, launches: Sequence[Launch], fetch: HostDeviceBuffer | None = None) -> None:
        used, self._heap_used = self._heap_used, 0
        self.backend.run(launches, self._words[: self._heap_start + used], fetch)
