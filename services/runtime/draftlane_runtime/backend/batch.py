"""All that a call tells the kernels. It goes up as one array, with a list of where on the device each part belongs."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from struct import Struct

import numpy as np
import torch
from torch import Tensor

from draftlane_proto.sampling import MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS
from draftlane_runtime.backend.interface import Backend, BatchTensors, Call, Launch, round_up
from draftlane_runtime.cache.pages import PAGE_TOKENS, pages_for

# These four are mirrored, field for field, in csrc/ops.h and gpu/layout.py.
SETTINGS = Struct("6dQ11q")
CHAIN = Struct("2i2f")
TAP_SLOT = Struct("3ifi")
RESULT = np.dtype(f"i4, i4, f4, f4, ({MAX_TOP_LOGPROBS},)i4, ({MAX_TOP_LOGPROBS},)f4, i4")

_ALIGNMENT_WORDS = 4
_COUNTS = "row_count", "logit_count", "draw_count", "copy_count"
_WORDS_A_ROW = {
    "tokens": 1,
    "lanes": 1,  # where in `words` its page table starts
    "positions": 1,
    "extra_pages": 1,  # see CacheView
}
_WORDS_A_LOGIT_ROW = {
    "wanted": 1,  # its row of the pass
    "draw_lanes": 1,  # its index in the two tables below
    "draw_positions": 1,  # of the token to be chosen
    # For each lane that samples:
    "settings": SETTINGS.size // 4,
    "chains": CHAIN.size // 4,
    "page_copies": 2,  # source and destination
}
_COPIES_A_LANE = 3  # of words: one for a lane's page table, and two for a branch's


class InputBatch:
    """The device has one tensor of words: the latest upload, then tables that keep what was last put in them."""

    def __init__(
        self,
        backend: Backend,
        max_rows: int,
        max_context: int,
        more_tables: Mapping[str, int] | None = None,
        more_upload: int = 0,
        *,
        max_logit_rows: int | None = None,
        has_windows: bool = False,
    ) -> None:
        """The two that are more are in words. With windows, every page table has a twin, of the pages' places.

        A pass has at most `max_logit_rows` rows of logits, and as many lanes and as many branches.
        """
        self.backend = backend
        self.max_rows = max_rows
        self.max_logit_rows = logit_rows = max_logit_rows or max_rows
        self.max_context = max_context
        self.num_calls = 0
        self.table_size = pages_for(max_context)
        sizes = dict.fromkeys(_COUNTS, 1) | {name: max_rows * words for name, words in _WORDS_A_ROW.items()}
        sizes |= {name: logit_rows * words for name, words in _WORDS_A_LOGIT_ROW.items()}
        sizes |= more_tables or {}
        sizes |= {"window_extra_pages": max_rows, "window_copies": 2 * logit_rows} if has_windows else {}
        tables = round_up(logit_rows * self.table_size, _ALIGNMENT_WORDS)
        twins = 1 + has_windows
        max_copies = len(sizes) + twins * _COPIES_A_LANE * logit_rows
        upload = 2 + 3 * max_copies + sum(sizes.values()) + twins * (tables + max_rows + logit_rows * PAGE_TOKENS)
        upload = self._upload_limit = upload + logit_rows * 2 * MAX_LOGIT_BIASES + more_upload
        self.window_offset = 2 * tables  # from a table to its twin
        sizes |= {"branch_tables": tables, "lane_tables": tables, "window_tables": self.window_offset * has_windows}
        *starts, total = accumulate(round_up(size, _ALIGNMENT_WORDS) for size in (upload, *sizes.values()))
        self.starts = dict(zip(sizes, starts, strict=True))
        self._sizes = sizes
        self._words = backend.zeros(total, dtype=torch.int32)
        self.on_device = BatchTensors(
            **{name: self.table(name) for name in sizes if name in BatchTensors.__dataclass_fields__},
            results=backend.zeros(logit_rows, RESULT.itemsize // 4, dtype=torch.int32),
            words=self._words,
            max_logit_rows=logit_rows,
        )
        self._scatter = backend.program(max_copies, self._words[:1])
        self._scatter.copy_words(self._words)
        self._scatter.seal()
        self.clear()

    def table(self, name: str) -> Tensor:
        return self._words[self.starts[name] :][: self._sizes[name]]

    @property
    def is_empty(self) -> bool:
        return not self._copies

    def clear(self) -> None:
        self._upload = array("i", (0, 0))  # how many copies there are, and where their list is
        self._copies: list[int] = []

    def append(self, words: list[int] | bytes) -> int:
        """Returns where on the device they will be, during this call."""
        start = len(self._upload)
        if isinstance(words, bytes):
            self._upload.frombytes(words)
        else:
            self._upload.fromlist(words)
        return start

    def copy(self, source: int, destination: int, length: int) -> None:
        """Words that are on the device already, and that this call does not change."""
        if length:
            self._copies += source, destination, length

    def write(self, destination: int, words: list[int] | bytes) -> None:
        start = self.append(words)
        if length := len(self._upload) - start:
            self._copies += start, destination, length

    def fill(self, table: str, words: list[int] | bytes) -> None:
        """Writes a table from its start. Each table may be filled only once in a call."""
        if words:
            self.write(self.starts[table], words)

    def finish(self, launches: Sequence[Launch], fetch: Sequence[Tensor] = ()) -> Call:
        """Calls must be made in the order in which they were finished."""
        upload = self._upload
        count = len(self._copies) // 3
        upload[0] = count
        upload[1] = self.append(self._copies)
        if len(upload) > self._upload_limit:
            raise ValueError(f"a call of {len(upload)} words is outside the runner's limits")
        self.clear()
        self.num_calls += 1
        return Call(upload, self._words, [(self._scatter, count), *launches], fetch)
