"""Looks over a deployment before a long run: who the services are, and what they cost."""

import statistics
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from draftlane.coordinator import Coordinator
from draftlane.policy import Policy
from draftlane.pricing.prices import observed_overhead
from draftlane.protocol import ServiceInfo
from draftlane.replicas.calibration import Calibration, CostTables, DrafterCalibration, ServiceKey, TargetCalibration
from draftlane.replicas.drafter import require_compatible
from draftlane.request import Request
from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.target import TargetClient
from draftlane_proto.tls import Tls

_OVERHEAD_ROUNDS = 8


async def check_services(
    target: str, drafters: Sequence[str], tls: Tls | None
) -> tuple[ServiceInfo, list[ServiceInfo]]:
    """Returns each service's description. It raises unless all answer, and every drafter suits the target."""
    async with AsyncExitStack() as stack:
        clients = [TargetClient(target, tls), *(DrafterClient(address, tls) for address in drafters)]
        for client in clients:
            stack.push_async_callback(client.close)
        first, *others = [await client.info() for client in clients]
    for info in others:
        require_compatible(info, first)
    return first, others


async def measure_costs(target: str, drafters: Sequence[str], tables: CostTables, tls: Tls | None) -> Calibration:
    async with AsyncExitStack() as stack:
        client = TargetClient(target, tls)
        stack.push_async_callback(client.close)
        info = await client.info()
        passes = TargetCalibration(ServiceKey.of(info), await tables.for_target(client, info))
        holds = []
        for drafter in (DrafterClient(address, tls) for address in drafters):
            stack.push_async_callback(drafter.close)
            theirs = await drafter.info()
            holds.append(DrafterCalibration(ServiceKey.of(theirs), await tables.for_drafter(drafter, theirs)))
    return Calibration(passes, holds, await _measure_overhead(target, info, tls))


async def _measure_overhead(target: str, info: ServiceInfo, tls: Tls | None) -> float:
    """Measures a round's time outside its calls, from real rounds of one stream with no drafter."""
    rounds: list[dict[str, Any]] = []
    async with Coordinator.connect(
        target, policy=Policy("floor", floor=1, run_ahead="off"), trace=rounds.append, tls=tls
    ) as coordinator:
        await coordinator.generate(
            Request([0], max_tokens=min(_OVERHEAD_ROUNDS, info.cache_tokens - 1), ignore_eos=True)
        )
    return statistics.median(observed_overhead(each["wall_ms"], each["step"]["actual_ms"], 0.0) for each in rounds)
