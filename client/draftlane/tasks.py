"""What the background tasks have in common."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

POLL_SECONDS = 1.0
RETRY_SECONDS = 0.1


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    if live := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(live)


class Interrupter:
    """Breaks into blocks of other tasks with an error, wherever they are waiting."""

    def __init__(self) -> None:
        self._cause: Exception | None = None
        self._scopes: dict[asyncio.Timeout, Exception | None] = {}  # each with the error that is on its way to it

    @asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        if self._cause:
            raise self._cause.with_traceback(None)
        scope = asyncio.timeout(None)
        self._scopes[scope] = None
        try:
            async with scope:
                yield
        except TimeoutError as error:
            raise (self._scopes[scope] or error).with_traceback(None) from None
        finally:
            del self._scopes[scope]

    def interrupt(self, cause: Exception) -> None:
        """Ends the blocks that are running, and until `reset`, any that start."""
        self._cause = self._cause or cause
        for scope, earlier in self._scopes.items():
            if not earlier:
                self._scopes[scope] = cause
                scope.reschedule(0)

    def reset(self) -> None:
        self._cause = None
