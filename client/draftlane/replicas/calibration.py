"""Cost tables with the services they were measured on, as `draftlane calibrate` stores them."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from draftlane.errors import DraftlaneError
from draftlane.log import log
from draftlane.pricing.costs import HoldTable, PassTable
from draftlane.protocol import ServiceInfo
from draftlane.replicas.profiler import ATTACH_SECONDS, measure_drafter, measure_target
from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.target import TargetClient
from draftlane_proto.stored import write_stored
from draftlane_proto.stored_types import read_stored_as

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ServiceKey:
    """Identifies the service that a cost table was measured on."""

    model: str
    revision: str
    numerics_id: str
    hardware: str
    quantization: str = ""

    @classmethod
    def of(cls, info: ServiceInfo) -> "ServiceKey":
        """New weights change a target's numerics id, and none of its costs."""
        numerics_id = info.first_numerics_id or info.numerics_id
        return cls(info.model, info.revision, numerics_id, info.hardware, info.quantization)


@dataclass(frozen=True)
class TargetCalibration:
    subject: ServiceKey
    table: PassTable


@dataclass(frozen=True)
class DrafterCalibration:
    subject: ServiceKey
    table: HoldTable


@dataclass(frozen=True)
class Calibration:
    target: TargetCalibration
    drafters: list[DrafterCalibration] = field(default_factory=list)
    overhead_ms: float = 0.0

    def save(self, path: Path) -> None:
        write_stored(path, "calibration", FORMAT_VERSION, asdict(self))

    @classmethod
    def load(cls, path: Path) -> "Calibration":
        loaded = read_stored_as(cls, path, "calibration", FORMAT_VERSION)
        curves = [loaded.target.table.compute_ms]
        times = [loaded.overhead_ms]
        for table in (each.table for each in loaded.drafters):
            curves += table.compute_ms.values() or [{}]
            times += table.catch_up_ms, table.queue_ms, table.network_ms
        times += loaded.target.table.queue_ms, loaded.target.table.network_ms, loaded.target.table.host_ms
        times += (ms for curve in curves for ms in curve.values())
        if not all(curves) or not all(0 <= ms < 1e9 for ms in times):
            raise DraftlaneError(f"{path}: a table is empty, or a time is negative or not finite")
        return loaded


@dataclass(frozen=True)
class CostTables:
    """Supplies a service's table: the stored one if it was made for that very service, and otherwise a fresh one."""

    max_depth: int
    stored: Calibration | None = None
    seconds: float = ATTACH_SECONDS

    async def for_target(self, client: TargetClient, info: ServiceInfo) -> PassTable:
        if self.stored and _fits("target", [self.stored.target.subject], info):
            return self.stored.target.table
        return await measure_target(client, info, self.seconds)

    async def for_drafter(self, client: DrafterClient, info: ServiceInfo) -> HoldTable:
        stored = {each.subject: each.table for each in self.stored.drafters} if self.stored else {}
        if self.stored and _fits("drafter", list(stored), info):
            return stored[ServiceKey.of(info)]
        return await measure_drafter(client, info, self.max_depth, self.seconds / 2)


def _fits(role: str, subjects: list[ServiceKey], info: ServiceInfo) -> bool:
    if ServiceKey.of(info) in subjects:
        return True
    stored = asdict(subjects[0]) if subjects else {}
    changes = {name: f"{was} -> {getattr(info, name)}" for name, was in stored.items() if was != getattr(info, name)}
    log.warning(f"the calibration file was not made for this {role}, so it is measured again", **changes)
    return False
