"""What each layer keeps in the cache. The scheduler sees only the pages that these add up to."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """A key and a value for each token."""

    kv_heads: int
    head_dim: int
    window: int | None = None  # how far back a token attends; None is all the way
