"""The installed command, as a user runs it."""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import psutil

DRAFTLANE = str(Path(sys.executable).with_name("draftlane"))


class Command:
    """Marks its environment, so that any process it leaves behind can be found."""

    def __init__(self, *arguments, env=None, cwd=None, program=DRAFTLANE):
        self.mark = secrets.token_hex(8)
        self.process = subprocess.Popen(
            [program, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=cwd,
            env={**os.environ, **(env or {}), "TEST_MARK": self.mark},
        )

    def processes(self):
        everything = psutil.process_iter(["environ", "cmdline"])
        return [each for each in everything if (each.info["environ"] or {}).get("TEST_MARK") == self.mark]

    def services(self):
        """The processes that it has started, apart from those that hold grammars."""
        started = [process for process in self.processes() if process.pid != self.process.pid]
        return [
            process for process in started if "draftlane_host.grammars.launcher" not in (process.info["cmdline"] or ())
        ]

    def finish(self, timeout=200):
        try:
            self.stdout, self.stderr = self.process.communicate(timeout=timeout)
        finally:
            self.process.kill()
        self.code = self.process.returncode
        return self

    def assert_clean_failure(self, *words):
        assert self.code > 0
        assert len(self.stderr.splitlines()) == 1, self.stderr
        assert all(word in self.stderr for word in words), self.stderr
        assert not self.processes()


def run(*arguments, **options):
    return Command(*arguments, **options).finish()


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
