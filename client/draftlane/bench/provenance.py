"""What produced a result, for the files that outlive a run."""

import json
import platform
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from draftlane.protocol import ServiceInfo
from draftlane.version import VERSION


def source_revision() -> str | None:
    """The commit this code came from, when it runs from a checkout or was installed from git."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    installed = next(iter(metadata.distributions(name="draftlane")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def describe_run(target: ServiceInfo, drafters: Sequence[ServiceInfo]) -> dict[str, Any]:
    def describe(info: ServiceInfo) -> dict[str, Any]:
        quantized = {"quantization": info.quantization} if info.quantization else {}
        return {"model": info.model, "revision": info.revision or None, "hardware": info.hardware, **quantized}

    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": VERSION,
        "source_revision": source_revision(),
        "numerics_id": target.numerics_id,
        "inexact": target.inexact,
        "hardware": target.hardware,
        "target": describe(target),
        "drafters": [describe(drafter) for drafter in drafters],
        "coordinator": f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
    }
