import json
import re
import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from draftlane import Coordinator, Policy
from draftlane.bench.oracle import run_oracle
from draftlane.bench.workloads import built_in_workloads
from draftlane_drafter.suffix_service import SuffixService
from draftlane_host.server import Server
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.command import run, unused_address
from tests.support.models import save_model
from tests.support.paths import ROOT


@pytest.fixture
def suffix():
    yield (server := Server(SuffixService(2**22), "127.0.0.1:0"))
    server.stop(0)


@pytest.mark.parametrize("kind", ["model", "int8", "suffix"])
async def test_the_oracle_passes_under_eviction_with_each_kind(cluster, tiny, suffix, kind):
    target = cluster.target(tiny, cache_bytes=2**18)
    drafter = (
        suffix if kind == "suffix" else cluster.drafter(tiny, cache_bytes=2**18, quantize={"int8": kind}.get(kind))
    )
    async with connect(target, drafter) as coordinator:
        workloads = built_in_workloads()[1:]
        findings = await run_oracle(coordinator, workloads, [1, 4], 12, lambda: None, drafter_learns=kind == "suffix")
    assert not findings.mismatches + findings.empty_cells
    repeats = [request for cell in findings.cells for request in cell["requests"] if "cached" in request]
    assert [each["cached"]["cached_tokens"] > each["plain"]["cached_tokens"] == 0 for each in repeats] == [True] * 2


async def test_the_suffix_drafter_learns_replies_that_bought_no_hold_and_keeps_salts_apart(cluster, tiny, suffix):
    target = cluster.target(tiny)
    (request,) = requests_for(1, max_tokens=61, temperature=1)
    async with connect(target, suffix) as coordinator:
        coordinator._engine._router.loops[target.address].speculator._hold = lambda plan: together(coordinator, [])
        new = await coordinator.generate(request)
    assert len(suffix.service.lanes) == new.drafted == 0
    async with connect(target, suffix) as coordinator:
        seen, salted = await together(coordinator, [request, replace(request, cache_salt="other")])
    assert content(new) == content(seen) == content(salted)
    assert (seen.accepted, salted.drafted) == (48, 0)


async def test_the_drafter_in_the_manual_works(cluster, tiny):
    page = (ROOT / "docs/drafters.md").read_text()
    address = unused_address()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("127.0.0.1:50052", address)
    target = cluster.target(tiny)
    requests = requests_for(4, max_tokens=120)
    expected = await undisturbed(target, requests)
    process = subprocess.Popen([sys.executable, "-c", example])

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", int(address.partition(":")[2])))

    try:
        await eventually(listening)
        for policy in (Policy("priced", 2), Policy("fixed")):
            async with Coordinator.connect(target.address, address, policy=policy) as coordinator:
                replies = await together(coordinator, requests)
            assert list(map(content, replies)) == expected
        assert sum(reply.accepted for reply in replies) > 0
    finally:
        process.kill()


@pytest.mark.slow
def test_one_bench_run_compares_the_kinds_on_a_model_with_no_chat_template(cluster, tmp_path):
    model = save_model(tmp_path / "base", "gpt2")
    (model / "chat_template.jinja").unlink()
    kinds = [f"--drafter-kind={kind}" for kind in ("model", "int8", "suffix")]
    flags = "--streams=2", "--tokens=12", "--rounds=1", "--temperature=1", "--policy=fixed", "--out", tmp_path
    (prompts := tmp_path / "prompts.txt").write_text("One\nTwo\n")
    done = run(
        "bench",
        "--target",
        cluster.target(model).address,
        "--drafter-model",
        model,
        *kinds,
        *flags,
        "--prompts",
        prompts,
    )
    assert done.code == 0, done.stderr
    cells = json.loads((tmp_path / "report.json").read_text())["cells"]
    assert [cell["arm"] for cell in cells] == ["plain", "fixed 1: base", "fixed 2: base int8", "fixed 3: suffix"]
    assert all(cell["tokens_equal"] for cell in cells)
    assert all(cell["acceptance"] > 0.5 for cell in cells[1:3])
    assert "base int8 on " in (tmp_path / "report.html").read_text()


def test_a_suffix_drafter_takes_no_model():
    run("drafter", "--kind=suffix", "--quantize=int8").assert_clean_failure("no model")
