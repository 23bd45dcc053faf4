"""The whole load test: every arm in every cell, in alternating order, with a report that survives interruption."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from draftlane.bench.run import Load, Run, run_arm
from draftlane.bench.summary import Cell, summarise
from draftlane.bench.workloads import Workload
from draftlane.coordinator import Coordinator
from draftlane.engine.trace import Trace
from draftlane.errors import DraftlaneError
from draftlane.policy import PLAIN, Policy
from draftlane.stored import move_aside, read_stored, write_stored
from draftlane_proto.tls import Tls

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Arm:
    name: str
    policy: Policy
    drafter: str | None = None  # its address


@dataclass(frozen=True, kw_only=True)
class Matrix:
    workloads: Sequence[Workload]
    temperatures: Sequence[float]
    streams: Sequence[int]
    tokens: int
    rounds: int
    policy: Policy  # the one under test
    fixed_depth: int  # of the baseline arm; 0 for none
    link_delay_ms: float

    @property
    def loads(self) -> list[Load]:
        return [
            Load(*each, self.tokens, self.tokens) for each in product(self.workloads, self.temperatures, self.streams)
        ]

    def suited_to(self, *, templated: bool) -> "Matrix":
        return replace(self, workloads=[replace(each, templated=templated) for each in self.workloads])

    def arms(self, drafters: Sequence[tuple[str, str]]) -> list[Arm]:
        """`drafters` are (model, address). Plain comes first."""
        baseline = [Policy("fixed", self.fixed_depth)] if self.fixed_depth and self.policy.kind != "fixed" else []
        arms = [Arm("plain", PLAIN), *([] if drafters else [Arm(self.policy.kind, self.policy)])]
        for number, (model, address) in enumerate(drafters, 1):
            suffix = f" {number}: {Path(model).name}" if len(drafters) > 1 else ""
            arms += [Arm(policy.kind + suffix, policy, address) for policy in (*baseline, self.policy)]
        return arms

    def settings(self) -> dict[str, Any]:
        digests = {each.name: hashlib.sha256(ascii(each.conversations).encode()).hexdigest() for each in self.workloads}
        lists = {"temperatures": list(self.temperatures), "streams": list(self.streams)}
        numbers = {name: getattr(self, name) for name in ("tokens", "rounds", "fixed_depth", "link_delay_ms")}
        return {"prompts": digests, **lists, **numbers, "policy": asdict(self.policy)}


class Report:
    def __init__(self, path: Path, settings: dict[str, Any], *, resume: bool) -> None:
        self.path, self._is_new = path, not (resume and path.exists())
        self.content: dict[str, Any] = {"complete": False, "settings": settings, "cells": []}
        if not self._is_new:
            self.content = read_stored(path, "report", FORMAT_VERSION)
            if missing := {"complete", "settings", "cells", "metadata", "calibration"} - set(self.content):
                raise DraftlaneError(f"cannot resume {path}: it has no {min(missing)}")
            stored = self.content["settings"]
            self._require_same(stored | {"policy": asdict(Policy()) | stored.get("policy", {})}, settings)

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
        key = load.workload.name, load.temperature, load.streams
        return any((cell["workload"], cell["temperature"], cell["streams"]) == key for cell in self.cells)

    def update(self, **parts: Any) -> None:
        self.content |= parts
        write_stored(self.path, "report", FORMAT_VERSION, self.content)


Runner = Callable[[Arm, Load, int, Callable[[int], None]], Awaitable[Run]]
"""Runs an arm once, from the prompt with this index, and reports tokens as they come."""


def direct_runner(target: str, tls: Tls | None, calibration: Path, trace: Trace | None) -> Runner:
    def run(arm: Arm, load: Load, first_prompt: int, on_tokens: Callable[[int], None]) -> Awaitable[Run]:
        cell = {
            "arm": arm.name,
            "workload": load.workload.name,
            "temperature": load.temperature,
            "streams": load.streams,
        }

        def connect(on_round: Trace) -> Any:
            def both(record: dict[str, Any]) -> None:
                on_round(record)
                if trace:
                    trace(cell | record)

            return Coordinator.connect(
                target, arm.drafter, policy=arm.policy, calibration=calibration, trace=both, tls=tls
            )

        return run_arm(connect, load, first_prompt, on_tokens)

    return run


async def run_cell(
    runner: Runner, arms: Sequence[Arm], load: Load, rounds: int, on_tokens: Callable[[int], None]
) -> list[Cell]:
    """Each round takes new prompts, and reverses the order of the arms, so that drift favours none."""
    runs: dict[str, list[Run]] = {arm.name: [] for arm in arms}
    first_prompt = 0
    for number in range(rounds):
        for arm in arms[:: -1 if number % 2 else 1]:
            runs[arm.name].append(await runner(arm, load, first_prompt, on_tokens))
        first_prompt += sum(bool(reply) for reply in runs["plain"][-1].replies.values())
    policies = {arm.name: "plain" if arm.policy is PLAIN else arm.policy.kind for arm in arms}
    return [{"arm": name, "policy": policies[name], **summarise(each, runs["plain"])} for name, each in runs.items()]
