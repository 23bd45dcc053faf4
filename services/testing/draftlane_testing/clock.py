"""An event loop whose clock jumps to the next timer, so that simulated waits take no real time."""

import asyncio
import selectors
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def simulate(work: Coroutine[Any, Any, Result]) -> Result:
    """Runs the coroutine on the fake clock, and returns its result."""
    with asyncio.Runner(loop_factory=_FakeClockLoop) as runner:
        return runner.run(work)


def now() -> float:
    return asyncio.get_running_loop().time()


class _FakeClockLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer when there is nothing to do."""

    def __init__(self) -> None:
        self.now = 0.0
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
                if timeout is None:
                    raise RuntimeError("the simulation is waiting for something that can never happen")
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self) -> float:
        return self.now

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()
        future.set_result(func(*args))
        return future
