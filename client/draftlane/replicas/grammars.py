"""Has one service compile lanes' grammars, outside the rounds."""

import asyncio
from collections.abc import Callable
from weakref import WeakValueDictionary

from draftlane.errors import DraftlaneError, IncompatibleServiceError, InvalidRequestError, ServiceUnavailableError
from draftlane.lanes.lane import Lane
from draftlane.rpc.clients import ServiceClient
from draftlane.tasks import RETRY_SECONDS, Interrupter, cancel
from draftlane.turns import Owner, Turns

_MOST_CALLS = 16  # each holds one of the service's threads
_FREE_SECONDS = 0.1  # of a service's time, that one call may take with no rest after it


class GrammarRelay:
    """Keys take turns, as do each key's tenants, so one that sends slow grammars mostly delays its own."""

    def __init__(self, client: ServiceClient, loss: Interrupter) -> None:
        """`loss` interrupts when the service is known to be lost."""
        self._client = client
        self._loss = loss
        self._calls = Turns(_MOST_CALLS)
        self._turns_by_key: WeakValueDictionary[str, Turns] = WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()

    async def put(self, lane: Lane) -> None:
        """A service that cannot be reached is no error here: it will say later that it lacks the grammar."""
        key, tenant, _ = lane.listener.owner
        try:
            async with self._loss.scope():
                await self._put_in_turn(lane, Owner(key, tenant))
        except (ServiceUnavailableError, IncompatibleServiceError):
            await asyncio.sleep(RETRY_SECONDS)

    async def _put_in_turn(self, lane: Lane, owner: Owner) -> None:
        """After a slow call its key rests as long, so that no key can keep one of the service's processors busy."""
        assert lane.grammar
        loop = asyncio.get_running_loop()
        own_turns = self._turns_by_key.setdefault(owner.key, Turns())
        await own_turns.acquire(owner)
        started = loop.time()
        seconds = 0.0
        try:
            async with self._calls.take(owner):
                if not lane.done:
                    seconds = await self._client.put_grammar(lane.grammar, lane.salt)
        except (InvalidRequestError, asyncio.CancelledError):
            seconds = loop.time() - started  # the service has not said how long it worked
            raise
        finally:
            loop.call_later(max(0.0, seconds - _FREE_SECONDS), own_turns.release, owner)

    def put_later(self, lane: Lane, then: Callable[[DraftlaneError | None], None]) -> None:
        """`then` is called with any refusal."""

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
