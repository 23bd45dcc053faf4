"""The small process that workers are forked from, since a service has threads and perhaps a GPU.

It builds llguidance's tokenizer once, and all its workers share that memory.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection

from draftlane_host.grammars import worker
from draftlane_host.grammars.messages import Setup
from draftlane_host.grammars.tokenizer import grammar_tokenizer


class Launcher:
    """The service's end of the launcher. One thread may use it at a time."""

    def __init__(self, setup: Setup) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                (sys.executable, "-P", "-m", __name__),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"RUST_BACKTRACE": "0"},  # printing one when memory has run out can deadlock
                start_new_session=True,  # which keeps Ctrl+C from it
            )
        weakref.finalize(self, _stop, self._socket, self._process).atexit = False
        with Connection(self._socket.dup().detach()) as connection:
            connection.send(setup)
            self.refusal: str = connection.recv()  # why the tokenizer cannot be used, if it cannot

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> Connection:
        """A connection to a new worker, whose first message is its process id."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"f"], [theirs.fileno()])
        return Connection(ours.detach())


def _stop(connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    connection.close()
    process.wait()


def _serve(service: socket.socket) -> None:
    with Connection(service.dup().detach()) as connection:
        setup: Setup = connection.recv()
        try:
            tokenizer = grammar_tokenizer(setup.tokenizer_json.decode(), setup.eos_token_ids)
        except ValueError as error:
            connection.send(worker.cause_in(str(error)))
            return
        connection.send("")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers leave no zombies
    gc.freeze()  # or a worker's first collection would copy every page that has an object
    while descriptors := socket.recv_fds(service, 1, 1)[1]:
        if not os.fork():
            try:
                service.close()
                worker.serve(Connection(descriptors[0]), tokenizer)
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    try:
        with suppress(EOFError, OSError):
            _serve(socket.socket(fileno=sys.stdin.fileno()))
    finally:
        os.killpg(0, signal.SIGKILL)  # the service has gone, and a worker that is busy or paused would not notice
