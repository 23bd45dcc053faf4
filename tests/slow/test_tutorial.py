import json
import os
import re
import signal
from contextlib import suppress

import pytest

from tests.support.command import Command, unused_address
from tests.support.paths import ROOT


@pytest.mark.slow
def test_the_tutorials_commands_run_on_tiny_models(tmp_path, tiny, similar):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    ports = {port: unused_address().partition(":")[2] for port in ("50051", "50052", "50053", "8000")}
    script = re.sub("|".join(ports), lambda port: ports[port[0]], script)
    script = script.replace("make run", "make --assume-old=.venv/.installed run")  # which has been installed already
    script = script.replace("draftlane drafter --listen", f"draftlane drafter --model {similar} --listen")
    for name in ("Makefile", ".venv", "k8s"):
        (tmp_path / name).symlink_to(ROOT / name)
    variables = {
        "DRAFTLANE_GENERATE_TARGET_MODEL": str(tiny),
        "DRAFTLANE_GENERATE_DRAFTER_MODEL": str(similar),
        "DRAFTLANE_TARGET_MODEL": str(tiny),
        "no_proxy": "127.0.0.1",
    }
    shell = Command("-ec", script, program="bash", env=variables, cwd=tmp_path)
    try:
        shell.finish()
    finally:
        for process in shell.processes():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    assert shell.code == 0, shell.stderr
    assert "Same as plain decoding" in shell.stdout
    assert (tmp_path / "bench-report/report.html").exists()
    assert f"drafter 127.0.0.1:{ports['50053']}" in shell.stdout
    replies = [json.loads(reply) for reply in re.findall(r'\{"id": ?"chatcmpl.*', shell.stdout)]
    assert len(replies) == 3
    assert replies[0]["choices"] == replies[1]["choices"] == replies[2]["choices"]
