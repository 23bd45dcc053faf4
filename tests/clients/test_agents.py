"""SmolLM3-3B, which really thinks and calls tools, with its own template."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.conftest import serve
from tests.support.command import Command

pytestmark = [pytest.mark.clients, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM3-3B"


def test_its_logits_are_those_of_transformers():
    done = Command("check-model", MODEL, "--weights").finish(timeout=1500)
    assert done.code == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def thinker_url():
    yield from serve(f"--target-model={MODEL}", "--no-drafter", "--max-context=4096")


@pytest.mark.parametrize("api", ["responses", "chat"])
@pytest.mark.parametrize("thinking", ["on", "off"])
def test_the_agents_sdk_completes_a_tool_loop_with_an_output_type(thinker_url, tmp_path, api, thinking):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("weather_agent.py"), thinker_url, MODEL, api, thinking],
        env={"HOME": str(tmp_path), "OPENAI_AGENTS_DISABLE_TRACING": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["calls"], found["output"]) == (["Oslo"], {"city": "Oslo", "degrees": 17, "sky": "rain"})
    assert ("reasoning_item" in found["items"]) == (thinking == "on")
