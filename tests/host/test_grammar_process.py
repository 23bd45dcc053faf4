import multiprocessing
import subprocess

import pytest

from draftlane_host.grammars.messages import TryOut
from draftlane_host.grammars.process import WorkerFailedError, WorkerProcess


def test_a_worker_that_sleeps_with_no_answer_has_failed_and_is_not_waited_for():
    ours, theirs = multiprocessing.Pipe()
    with subprocess.Popen(["sleep", "60"]) as sleeper:
        theirs.send(sleeper.pid)
        with pytest.raises(WorkerFailedError):
            WorkerProcess(ours).ask(TryOut(), seconds=0.5)
        sleeper.kill()
