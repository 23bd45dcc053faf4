"""What the background tasks have in common."""

import asyncio
from typing import Any

POLL_SECONDS, RETRY_SECONDS = 1.0, 0.1


async def cancel(*tasks: asyncio.Task[Any] | None) -> None:
    if live := [task for task in tasks if task and task.cancel()]:
        await asyncio.wait(live)
