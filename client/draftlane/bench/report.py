"""`report.json`, which is written after every cell, so that an interrupted run can be resumed."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from draftlane.bench.run import Load
from draftlane.bench.verdict import DEFAULT_MARGIN, Cell, Gate, judged
from draftlane.errors import DraftlaneError
from draftlane.policy import Policy
from draftlane_proto.stored import move_aside, read_stored, write_stored

FORMAT_VERSION = 1


def gate_of(content: dict[str, Any]) -> Gate:
    return Gate(content["gate"], content.get("gate_margin", DEFAULT_MARGIN))


class Report:
    def __init__(self, path: Path, settings: dict[str, Any], gate: Gate, *, resume: bool) -> None:
        """Cells that are kept from an earlier run are judged again, by this `gate`."""
        self.path = path
        self.gate = gate
        self._is_new = not (resume and path.exists())
        self.content: dict[str, Any] = {
            "complete": False,
            "settings": settings,
            "gate_margin": gate.margin,
            "cells": [],
        }
        if not self._is_new:
            self.content = read_stored(path, "report", FORMAT_VERSION)
            if missing := {"complete", "settings", "cells", "metadata", "calibration"} - set(self.content):
                raise DraftlaneError(f"cannot resume {path}: it has no {min(missing)}")
            stored = self.content["settings"]
            fixed = {name: value for name, value in settings.items() if name not in ("max_seconds", "rounds")}
            self._require_same(stored | {"policy": asdict(Policy()) | stored.get("policy", {})}, fixed)
        if gate.margin != gate_of(self.content | {"gate": gate.ratio}).margin:
            self.content["gate_margin"] = gate.margin
        self.content |= {"gate": gate.ratio, "cells": [judged(cell, gate) for cell in self.cells]}

    @property
    def cells(self) -> list[Cell]:
        return list(self.content["cells"])

    def make_way(self) -> None:
        """Moves an earlier run's files aside, unless this run resumes it. Call it before anything is written."""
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
        return any(map(load.is_of, self.cells))

    def can_add_to(self, load: Load) -> bool:
        """Whether the policy under test is undecided at this load, and the report has kept its samples."""
        policy = self.content["settings"]["policy"]["kind"]
        tested = (cell for cell in self.cells if load.is_of(cell) and cell["policy"] == policy)
        return any(cell["verdict"] == "inconclusive" and "evidence" in cell for cell in tested)

    def add(self, load: Load, cells: list[Cell], calibration: object, *, complete: bool) -> None:
        """Adds a load's cells, in place of any that they have resumed, and saves the report."""
        before = self.cells
        place = next((index for index, cell in enumerate(before) if load.is_of(cell)), len(before))
        after = [cell for cell in before[place:] if not load.is_of(cell)]
        self.content["cells"] = [*before[:place], *(judged(cell, self.gate) for cell in cells), *after]
        self.content |= {"calibration": calibration, "complete": complete}
        self.save()

    def save(self) -> None:
        write_stored(self.path, "report", FORMAT_VERSION, self.content)
