import json

import pytest

from tests.support.command import Command
from tests.support.models import SMOL


@pytest.mark.slow
def test_real_weights_pass_a_small_oracle(tmp_path):
    """The drafter is the target itself in int8, so it is right often, and not always."""
    flags = f"--target-model={SMOL}", f"--drafter-model={SMOL}", "--workload=chat", "--tokens=16", "--streams=1,4"
    assert Command("oracle", *flags, cwd=tmp_path).finish(timeout=280).code == 0
    summary = json.loads((tmp_path / "oracle.json").read_text())["summary"]
    assert (summary["cells"], summary["exactness_failures"], summary["any_draft_rejected"]) == (4, 0, True)


@pytest.mark.release
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    "flags",
    [["--workload=chat,tools"], ["--workload=code,json", "--quantize=int8", "--overlap=on"]],
    ids=["defaults", "int8 and overlap"],
)
def test_the_default_pair_passes_a_short_oracle(tmp_path, flags):
    assert Command("oracle", "--tokens=16", "--streams=1,4", *flags, cwd=tmp_path).finish(timeout=1400).code == 0
    summary = json.loads((tmp_path / "oracle.json").read_text())["summary"]
    assert (summary["cells"], summary["exactness_failures"], summary["any_draft_rejected"]) == (8, 0, True)
