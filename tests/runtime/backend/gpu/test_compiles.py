import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import draftlane_runtime.backend.gpu
from tests.support.paths import ROOT

pytestmark = pytest.mark.triton

# Heads of 256 and more get tiles too small for Hopper's own instruction, and may leave no memory for loading ahead.
WIDE_ATTENTION = {("qwen3_5_text", "attend_kernel"), ("gemma4_text", "attend_kernel")}


# The least shared memory of any GPU that runs each binary: 8.6 and 8.9 have less than 8.0.
@pytest.mark.parametrize(
    ("architecture", "shared_kib", "product"),
    [(80, 99, "mma.sync"), (90, 227, "wgmma.mma_async"), (100, 227, "mma.sync")],
)
@pytest.mark.timeout(1500)
def test_every_kernel_compiles_with_no_spill_and_no_atomic_on_floats(architecture, shared_kib, product):
    command = [sys.executable, Path(__file__).with_name("compile_all.py"), str(architecture), str(shared_kib * 1024)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    lines = subprocess.check_output(
        command, env=os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
    ).splitlines()
    compiled = list(map(json.loads, lines))

    sources = "".join(file.read_text() for file in Path(draftlane_runtime.backend.gpu.__file__).parent.glob("*.py"))
    assert {each["kernel"] for each in compiled} == set(re.findall(r"@jit\ndef (\w+_kernel)\(", sources))
    spilling = {(each["model"], each["kernel"]) for each in compiled if each["spilled"]}
    assert spilling <= (WIDE_ATTENTION if architecture == 100 else set())
    assert max(each["spilled"] for each in compiled) <= 256
    for each in compiled:
        name = (each["model"], each["kernel"])
        ptx = each["ptx"]
        assert f".target sm_{architecture}" in ptx, name
        assert each["binaries"] == 1, name  # for all the buckets that it serves
        assert each["shared"] <= shared_kib * 1024, name
        assert not re.search(r"\b(atom|red)\.\S*\.b?f\d+|tcgen05", ptx), name
        if each["kernel"] in ("matmul_kernel", "attend_kernel") and each["model"] not in ("ragged", "gpt2, int8"):
            assert ("mma.sync" if name in WIDE_ATTENTION else product) in ptx, name
            if name in WIDE_ATTENTION:
                continue
            assert re.search(r"cp\.async\.cg.*0x10", ptx), name  # 16 bytes at a time
            assert min(each["buffers"]) >= 2, name  # one is loaded while another is used
