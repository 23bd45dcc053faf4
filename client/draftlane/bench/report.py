"""`report.json`, which is written after every cell, so that an interrupted run can be resumed."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from draftlane.bench.run import Load
from draftlane.bench.verdict import Cell, judged
from draftlane.errors import DraftlaneError
from draftlane.policy import Policy
from draftlane.stored import move_aside, read_stored, write_stored

FORMAT_VERSION = 1


class Report:
    def __init__(self, path: Path, settings: dict[str, Any], gate: float, *, resume: bool) -> None:
        """Cells that are kept from an earlier run are judged again, by this `gate`."""
        self.path, self._is_new = path, not (resume and path.exists())
        self.content: dict[str, Any] = {"complete": False, "settings": settings, "cells": []}
        if not self._is_new:
            self.content = read_stored(path, "report", FORMAT_VERSION)
            if missing := {"complete", "settings", "cells", "metadata", "calibration"} - set(self.content):
                raise DraftlaneError(f"cannot resume {path}: it has no {min(missing)}")
            stored = self.content["settings"]
            fixed = {name: value for name, value in settings.items() if name not in ("max_seconds", "rounds")}
            self._require_same(stored | {"policy": asdict(Policy()) | stored.get("policy", {})}, fixed)
        self.content |= {"gate": gate, "cells": [judged(cell, gate) for cell in self.cells]}

    @property
    def cells(self) -> list[Cell]:
        return list(self.content["cells"])

    def make_way(self) -> None:
        """Before anything is written: unless this resumes the run in the folder, that one's files are kept aside."""
        if self._is_new:
            move_aside(self.path, self.path.with_suffix(".html"), self.path.with_name("calibration.json"))

    def describe(self, metadata: dict[str, Any]) -> None:
        first = self.content.setdefault("metadata", metadata)
        self._require_same(first, {name: metadata[name] for name in ("numerics_id", "target", "drafters")})

    def _require_same(self, stored: dict[str, Any], now: dict[str, Any]) -> None:
        for name, value in now.items():
            if stored.get(name) != value:
                raise DraftlaneError(
                    f"cannot resume {self.path}: it was run with {name} = {stored.get(name)}, not {value}"
                )

    def has(self, load: Load) -> bool:
        return any(all(cell.get(name) == value for name, value in load.key.items()) for cell in self.cells)

    def add(self, cells: list[Cell], calibration: object, *, complete: bool) -> None:
        cells = self.cells + [judged(cell, self.content["gate"]) for cell in cells]
        self.content |= {"cells": cells, "calibration": calibration, "complete": complete}
        self.save()

    def save(self) -> None:
        write_stored(self.path, "report", FORMAT_VERSION, self.content)
