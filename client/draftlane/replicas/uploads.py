"""Uploads what lanes name by digest, such as a grammar or a head's fusion, to a service that lacks it.

An upload runs outside the rounds, and is never retried here. If it does not arrive, the service says again that it
lacks the content, and that starts the next one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.tasks import RETRY_SECONDS, Backoff, Interrupter, TaskSet

Put = Callable[[], Awaitable[None]]
"""Makes the call that carries the content."""


@dataclass(frozen=True)
class Delivery:
    has_arrived: bool = False
    error: DraftlaneError | None = None

    @property
    def refusal(self) -> DraftlaneError | None:
        """The error, if the content itself caused it. Then another upload would fail too."""
        return None if isinstance(self.error, ServiceUnavailableError | IncompatibleServiceError) else self.error


@dataclass
class Tries:
    """Spaces out the uploads of one thing, so that things which do not all fit a service cannot keep the link busy."""

    _pause: Backoff = field(default_factory=lambda: Backoff(0.25))
    _next_at: float = 0.0

    def take(self, now: float) -> bool:
        """Counts a try, if one is allowed now."""
        if now < self._next_at:
            return False
        self._pause.grow()
        self._next_at = now + self._pause.seconds
        return True


class Uploader:
    """Makes all the uploads to one service."""

    def __init__(self, loss: Interrupter) -> None:
        """`loss` breaks into an upload once the service is known to be lost."""
        self._loss = loss
        self._tasks = TaskSet()

    async def send(self, put: Put) -> Delivery:
        try:
            async with self._loss.scope():
                await put()
        except DraftlaneError as error:
            delivery = Delivery(error=error)
            if not delivery.refusal:
                await asyncio.sleep(RETRY_SECONDS)  # so that a service which is down is not called in a tight loop
            return delivery
        return Delivery(has_arrived=True)

    def send_later(self, put: Put, then: Callable[[Delivery], None]) -> asyncio.Task[Delivery]:
        """Uploads in the background. `then` is called however that ends, even if it is cancelled."""

        def report(task: asyncio.Task[Delivery]) -> None:
            delivery = Delivery()
            try:
                if not task.cancelled():
                    delivery = task.result()
            finally:
                then(delivery)

        upload = self._tasks.start(self.send(put))
        upload.add_done_callback(report)
        return upload

    async def close(self) -> None:
        await self._tasks.cancel()
