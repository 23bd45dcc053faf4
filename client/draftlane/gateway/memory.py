"""Counts the memory that requests hold, so that no number or size of them can exhaust the gateway's."""

from collections.abc import Callable

from draftlane.gateway.errors import ApiError

# The shares of a pool that new work may fill. Small requests still get in when large ones cannot, and replies that have
# begun still have room to grow when neither can.
_LARGE_SHARE, _SMALL_SHARE = 0.5, 0.75
_SMALL_BYTES = 2**17


class MemoryPool:
    def __init__(self, limit_bytes: int, contents: str) -> None:
        """`contents` is for messages."""
        self.limit_bytes, self.used_bytes, self.contents = limit_bytes, 0, contents
        self.accounts: set[Account] = set()

    def full(self) -> ApiError:
        return ApiError(429, f"the gateway's memory for {self.contents} is full", code="memory_full")


class Account:
    """One request's share of a pool, for the length of a `with` block."""

    def __init__(self, pool: MemoryPool) -> None:
        self.held_bytes = 0
        self.evict: Callable[[ApiError], None] = lambda error: None
        self._pool = pool

    def __enter__(self) -> "Account":
        self._pool.accounts.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def require_room(self, size_bytes: int) -> None:
        pool, total = self._pool, self.held_bytes + size_bytes
        if total > (most := int(_LARGE_SHARE * pool.limit_bytes)):
            raise ApiError(400, f"the request's {pool.contents} take over {most} bytes", code="request_too_large")
        share = _SMALL_SHARE if total <= _SMALL_BYTES else _LARGE_SHARE
        if pool.used_bytes + size_bytes > share * pool.limit_bytes:
            raise pool.full()

    def reserve(self, size_bytes: int) -> None:
        """For work that can still be refused."""
        self.require_room(size_bytes)
        self.add(size_bytes)

    def add(self, size_bytes: int) -> None:
        """For work that has been done. If the pool overflows, whichever request holds the most is ended."""
        if self not in (pool := self._pool).accounts:
            return
        self.held_bytes += size_bytes
        pool.used_bytes += size_bytes
        while pool.used_bytes > pool.limit_bytes:
            largest = max(pool.accounts, key=lambda account: account.held_bytes)
            alone, evict = largest.held_bytes > _SMALL_SHARE * pool.limit_bytes, largest.evict
            cause = f"the request's {pool.contents} outgrew the gateway's {pool.limit_bytes} bytes for them"
            largest._close()
            evict(ApiError(400, cause, code="request_too_large") if alone else pool.full())

    def _close(self) -> None:
        self._pool.used_bytes -= self.held_bytes
        self._pool.accounts.discard(self)
        self.held_bytes, self.evict = 0, lambda error: None
