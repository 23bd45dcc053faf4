"""The service's end of one worker. It never waits for longer than its caller allows."""

import select
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from draftlane_host.grammars.messages import Answer, Request, State
from draftlane_host.grammars.worker import MAX_MIB

_POLL_MS = 5
_CLOCK_FACTOR = 40  # a worker that gets no processor is waited for this many times as long as one that computes
_MOST_POLLS_ASLEEP = 10
_TOO_LARGE = f"it is too complex: it takes over {MAX_MIB} MiB, or nests too deeply"


class WorkerFailedError(Exception):
    """The worker has died, or llguidance has given up. The message is the cause."""


class WorkerLateError(Exception):
    """The worker is paused in the middle of its request."""


class WorkerProcess:
    def __init__(self, connection: Connection) -> None:
        self.size_bytes = 0
        self.processor_seconds = 0.0  # as of its last answer
        self._connection = connection
        self._process = psutil.Process(connection.recv())
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)

    def ask(self, request: Request, seconds: float) -> State:
        """Gives the worker this much processor time to answer."""
        with suppress(OSError):  # if it has died, reading will say so
            self._connection.send(request)
        return self._wait(seconds)

    def resume(self, seconds: float) -> State:
        """Lets a late worker go on, until its request has had this much processor time in all."""
        with suppress(psutil.NoSuchProcess):
            self._process.resume()
        return self._wait(seconds)

    def kill(self) -> None:
        """Ends the worker. Any thread may call this."""
        with suppress(psutil.NoSuchProcess):
            self._process.kill()

    def _wait(self, seconds: float) -> State:
        give_up_at = time.monotonic() + _CLOCK_FACTOR * seconds
        polls_asleep = 0
        try:
            while not self._poller.poll(_POLL_MS):
                # A worker has nothing to wait for. But a panic that runs out of memory waits for a lock that it holds.
                polls_asleep = polls_asleep + 1 if self._process.status() == psutil.STATUS_SLEEPING else 0
                if polls_asleep > _MOST_POLLS_ASLEEP:
                    raise WorkerFailedError(_TOO_LARGE)
                times = self._process.cpu_times()
                if times.user + times.system > self.processor_seconds + seconds or time.monotonic() > give_up_at:
                    self._process.suspend()
                    self.size_bytes = self._process.memory_full_info().uss
                    raise WorkerLateError
            answer: Answer = self._connection.recv()
        except (EOFError, OSError, psutil.Error):
            raise WorkerFailedError(_TOO_LARGE) from None
        self.processor_seconds = answer.processor_seconds
        self.size_bytes = answer.size_bytes
        if answer.error:
            raise WorkerFailedError(answer.error)
        return answer.state
