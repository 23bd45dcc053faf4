"""Keeps new work from the targets while the engine is paused, or its weights are being replaced."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from draftlane.tasks import RETRY_SECONDS


class Gate:
    def __init__(self) -> None:
        self.is_paused = False
        self.is_updating = False
        self.num_passing = 0  # jobs whose lanes have yet to be placed, and decisions

    @property
    def is_shut(self) -> bool:
        return self.is_paused or self.is_updating

    @asynccontextmanager
    async def passage(self, wanted: Callable[[], bool]) -> AsyncIterator[None]:
        """Waits until the gate is open, or the work is no longer `wanted`. An update then waits for the block."""
        while self.is_shut and wanted():
            await asyncio.sleep(RETRY_SECONDS)
        self.num_passing += 1
        try:
            yield
        finally:
            self.num_passing -= 1

    @contextmanager
    def updating(self) -> Iterator[None]:
        self.is_updating = True
        try:
            yield
        finally:
            self.is_updating = False
