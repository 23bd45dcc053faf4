import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT


def test_an_upward_import_fails_the_lint(tmp_path):
    shutil.copytree(ROOT / "client/draftlane", tmp_path / "draftlane", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "draftlane/lanes/planted.py").write_text("from draftlane.engine import scheduler\n")
    command = Path(sys.executable).with_name("lint-imports"), "--no-cache", f"--config={ROOT / 'pyproject.toml'}"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "draftlane.lanes.planted -> draftlane.engine.scheduler" in done.stdout


def test_few_modules_are_outside_the_coordinators_subpackages():
    assert len([path for path in ROOT.glob("client/draftlane/*.py") if path.stem != "__init__"]) <= 12
