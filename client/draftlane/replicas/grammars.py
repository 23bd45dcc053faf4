"""Has one service compile lanes' grammars, outside the rounds."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.lanes.lane import Lane
from draftlane.rpc.clients import ServiceClient
from draftlane.tasks import RETRY_SECONDS, cancel

_MOST_CALLS = 16  # each holds one of the service's threads


class GrammarRelay:
    """Keys take turns, as do each key's tenants, so one that sends slow grammars mostly delays its own."""

    def __init__(self, client: ServiceClient) -> None:
        self._client, self._calls = client, asyncio.Semaphore(_MOST_CALLS)
        self._turns: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    async def put(self, lane: Lane) -> None:
        """A service that cannot be reached is no error here: it will say later that it lacks the grammar."""
        assert lane.grammar
        tenant, key = (self._turns.setdefault(lane.listener.owner[:level], asyncio.Lock()) for level in (2, 1))
        try:
            async with tenant, key, self._calls:
                if not lane.done:
                    await self._client.put_grammar(lane.grammar, lane.salt)
        except (ServiceUnavailableError, IncompatibleServiceError):
            await asyncio.sleep(RETRY_SECONDS)

    def put_later(self, lane: Lane, then: Callable[[DraftlaneError | None], None] = lambda refusal: None) -> None:
        async def work() -> None:
            refusal = None
            try:
                await self.put(lane)
            except DraftlaneError as error:
                refusal = error
            finally:
                then(refusal)

        self._tasks.add(task := asyncio.create_task(work()))
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before it starts would never call `then`
        await cancel(*self._tasks)
