"""Counts the memory that requests hold, so that no number or size of them can exhaust the gateway's."""

from collections.abc import Callable

from draftlane.gateway.errors import ApiError
from draftlane.gateway.shares import Shares
from draftlane.turns import Owner

# The shares of a pool that new work may fill. Small requests still get in when large ones cannot, and replies that have
# begun still have room to grow when neither can.
_LARGE_SHARE = 0.5
_SMALL_SHARE = 0.75
_SMALL_BYTES = 2**17


class MemoryPool:
    def __init__(self, limit_bytes: int, contents: str) -> None:
        """`contents` says what the pool holds, for error messages."""
        self.limit_bytes = limit_bytes
        self.used_bytes = 0
        self.contents = contents
        self.accounts: set[Account] = set()

    def full(self) -> ApiError:
        return ApiError(429, f"the gateway's memory for {self.contents} is full", code="memory_full")

    def shares(self) -> Shares:
        return Shares((account.owner, account.held_bytes) for account in self.accounts)


class Account:
    """One request's part of a pool, for the length of a `with` block."""

    def __init__(self, pool: MemoryPool, owner: Owner, evict: Callable[[ApiError], None]) -> None:
        """`evict` must end the request, with the error that it is given."""
        self.owner = owner
        self.held_bytes = 0
        self._evict = evict
        self._pool = pool

    def __enter__(self) -> "Account":
        self._pool.accounts.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def require_room(self, size_bytes: int) -> None:
        """Raises if the pool is full and this owner is over its fair share. For any other owner, `add` makes room."""
        pool = self._pool
        total = self.held_bytes + size_bytes
        if total > (most := int(_LARGE_SHARE * pool.limit_bytes)):
            raise ApiError(400, f"the request's {pool.contents} take over {most} bytes", code="request_too_large")
        capacity = (_SMALL_SHARE if total <= _SMALL_BYTES else _LARGE_SHARE) * pool.limit_bytes
        if pool.used_bytes + size_bytes > capacity and not pool.shares().is_fair(self.owner, size_bytes, capacity):
            raise pool.full()

    def reserve(self, size_bytes: int) -> None:
        """Counts memory for work that can still be refused, and raises if there is no room."""
        self.require_room(size_bytes)
        self.add(size_bytes)

    def add(self, size_bytes: int) -> None:
        """Counts memory that is in use already.

        If the pool overflows, whoever holds the most loses their largest request.
        """
        if self not in (pool := self._pool).accounts:
            return
        self.held_bytes += size_bytes
        pool.used_bytes += size_bytes
        while pool.used_bytes > pool.limit_bytes:
            owner = pool.shares().heaviest()
            largest = max((each for each in pool.accounts if each.owner == owner), key=lambda each: each.held_bytes)
            is_too_large = largest.held_bytes > _SMALL_SHARE * pool.limit_bytes
            cause = f"the request's {pool.contents} outgrew the gateway's {pool.limit_bytes} bytes for them"
            largest._close()
            largest._evict(ApiError(400, cause, code="request_too_large") if is_too_large else pool.full())

    def _close(self) -> None:
        self._pool.used_bytes -= self.held_bytes
        self._pool.accounts.discard(self)
        self.held_bytes = 0
