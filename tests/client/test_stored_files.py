"""Files of every released format version keep opening. Add a sample for each new version, and never edit one."""

import json
import shutil

from draftlane.replicas.calibration import Calibration
from draftlane_proto.stored import read_stored
from tests.support.command import run


def test_calibration_1(stored):
    calibration = Calibration.load(stored / "calibration-1.json")
    assert calibration.target.table.compute_ms[1] > calibration.drafters[0].table.compute(1, 1) > 0


def test_oracle_1(stored):
    assert read_stored(stored / "oracle-1.json", "oracle", 1)["summary"]["passed"]


def test_report_1_can_be_shown_and_gated_again(stored, tmp_path):
    shutil.copy(stored / "report-1.json", tmp_path / "report.json")
    (prompts := tmp_path / "sample.txt").write_text("Hello.\n")
    flags = "--streams=1", "--tokens=8", "--rounds=2", "--temperature=0", "--prompts", prompts
    command = run("bench", *flags, "--out", tmp_path, "--resume", "--gate=0.01")
    assert (command.code, command.stderr) == (0, "")
    before, after = (json.loads(path.read_text()) for path in (stored / "report-1.json", tmp_path / "report.json"))
    assert [cell.pop("verdict") for cell in after["cells"]] == [None, "pass", "pass"]
    assert after == before | {"gate": 0.01}
    assert "priced" in (tmp_path / "report.html").read_text()
