"""What each layer keeps in the cache. Each has a `window`: how many tokens a row reads, its own included, or None."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlane_runtime.cache.pages import PAGE_TOKENS, pages_for

STATE_COLUMNS = 64  # a state's rows are padded to a multiple of this, as in csrc/ops.h


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """A key and a value for each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    shares_with: int | None = None  # an earlier layer, whose keys and values it reads in place of its own


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    """The cache of a convolution, which keeps each token's input."""

    width: int
    taps: int

    @property
    def window(self) -> int:
        return self.taps


@dataclass(frozen=True, kw_only=True)
class DeltaSpec:
    """A convolution's inputs, each token's update of the state, and the state at the end of each page.

    So the state at any position is that of the page before, and up to 15 updates. Rolling back changes nothing.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def window(self) -> int:
        return max(self.taps, PAGE_TOKENS + 1)

    @property
    def widths(self) -> list[int]:
        """The widths of a row's queries, keys, values and gates.

        The first three are convolved, and the last three are its update.
        """
        return [*[self.key_heads * self.key_dim] * 2, self.value_heads * self.value_dim, 2 * self.value_heads]


CacheSpec = AttentionSpec | ConvolutionSpec | DeltaSpec


@dataclass(frozen=True)
class CacheSize:
    """A cache's size.

    If it has window pages, they hold the layers that read no more than `window` tokens: see windowed.py.
    """

    pages: int
    window_pages: int = 0
    window: int = 0
    pass_pages: int = 0  # of the window pages, those left free for the rows of a pass

    def is_windowed(self, spec: CacheSpec) -> bool:
        return spec.window is not None and spec.window <= self.window


def pages_in(window: int) -> int:
    """The window pages that a lane holds between passes. It may be asked for its last token again."""
    return pages_for(window + 1) + 1


def longest_window(specs: Sequence[CacheSpec], max_context: int) -> int:
    """The longest of the windows that a lane can outgrow, or 0."""
    windows = (spec.window for spec in specs if spec.window)
    return max((window for window in windows if pages_in(window) < pages_for(max_context)), default=0)
