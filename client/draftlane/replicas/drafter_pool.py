"""The drafter in use, a canary beside it, and the swaps between them."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence

from draftlane.errors import InvalidRequestError, ServiceUnavailableError
from draftlane.log import log
from draftlane.protocol import ServiceInfo
from draftlane.replicas.calibration import CostTables
from draftlane.replicas.canary import Canary
from draftlane.replicas.drafter import DrafterReplica, require_compatible
from draftlane.replicas.drafter_group import DrafterGroup
from draftlane.replicas.features import FeatureStore
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.transport import Transport
from draftlane.tasks import POLL_SECONDS, cancel

# A round waits for its slowest hold. So a replica loses its lanes at 3 times the best one's price, and gets new ones
# again under 2 times. The allowance keeps noise from deciding among very quick ones.
_SLOW_FACTOR, _FAIR_FACTOR, _ALLOWANCE_MS = 3, 2, 10
_UPLOAD_WAIT_SECONDS = 10.0


class DrafterPool:
    def __init__(
        self, targets: Callable[[], list[TargetReplica]], tables: CostTables | None, transport: Transport
    ) -> None:
        self._targets, self._tables, self._transport = targets, tables, transport
        self.features = FeatureStore()
        self.current, self.swaps = self._group(()), 0
        self.canary: Canary | None = None
        self._changing = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self._watcher = asyncio.create_task(self._watch())

    def __iter__(self) -> Iterator[DrafterReplica]:
        return (drafter for group in self.groups for drafter in group)

    @property
    def groups(self) -> list[DrafterGroup]:
        return [self.current, self.canary.group] if self.canary else [self.current]

    async def start(self, names: Sequence[str], *, strict: bool) -> None:
        async with self._changing:
            self.current = self._group(names)
            await self.current.start(strict=strict)
            await self._send_fusions(self.current)

    async def swap(self, names: Sequence[str]) -> None:
        """The new replicas are checked and timed while the old ones work. If none is usable, nothing changes.

        It ends any canary. If that is the one named, it takes over with all that has been learnt of it.
        """
        async with self._changing:
            if self.canary and self.canary.group.is_named(names) and not any(d.fault for d in self.canary.group):
                group, self.canary = self.canary.group, None
            else:
                await (group := self._group(names)).start_or_refuse()
                await self._send_fusions(group)
            self._end_canary()
            self.current.clear()
            self.current, self.swaps = group, self.swaps + 1
            log.info("drafter swapped", to=list(names))

    async def try_out(self, names: Sequence[str], share: float, seconds: float = math.inf) -> None:
        """Gives a canary this share of the lanes, for this long, in place of any other. A share of 0 ends it."""
        async with self._changing:
            is_known = self.canary and self.canary.group.is_named(names)
            if not share:
                if self.canary and not is_known:
                    raise InvalidRequestError(f"the canary is {', '.join(self.canary.group.names.addresses) or 'none'}")
                self._end_canary()
                return
            if not (self.canary and is_known):
                group = self._group(names)
                if (await group.names.refresh()).keys() & {drafter.address for drafter in self.current}:
                    raise InvalidRequestError("a canary must be at another address than the drafter in use")
                await group.start_or_refuse()
                await self._send_fusions(group)
                self._end_canary()
                self.canary = Canary(group, share)
            self.canary.share, self.canary.ends_at = share, asyncio.get_running_loop().time() + seconds
            log.info("canary started", drafters=list(names), share=share)

    async def close(self) -> None:
        await cancel(self._watcher)
        for group in self.groups:
            group.clear()
        await asyncio.gather(*self._closing)

    async def _send_fusions(self, group: DrafterGroup) -> None:
        """Before a head gets lanes, so that their prompts have features. A target that misses it is sent it later."""
        pairs = [(d, target) for d in group for target in self._targets() if d.info and d.info.suits(target.info)]
        if uploads := [upload for drafter, target in pairs if (upload := drafter.send_fusion(target.fusions))]:
            try:
                await asyncio.wait(uploads, timeout=_UPLOAD_WAIT_SECONDS)
            except asyncio.CancelledError:
                group.clear()
                raise

    def _end_canary(self) -> None:
        if self.canary:
            self.canary.group.clear()
            self.canary = None
            log.info("canary ended")

    def _group(self, names: Sequence[str]) -> DrafterGroup:
        return DrafterGroup(self._transport.resolver(names), self._open, self._remove)

    def _open(self, address: str, name: str) -> DrafterReplica:
        return DrafterReplica(self._transport.drafter(address, name), self._vet, self._tables, self.features)

    def _remove(self, drafter: DrafterReplica) -> None:
        self._closing.add(task := asyncio.create_task(drafter.close()))
        task.add_done_callback(self._closing.discard)

    def _vet(self, info: ServiceInfo) -> None:
        if not (targets := self._targets()):
            raise ServiceUnavailableError("there is no target yet to check the drafter against")
        require_compatible(info, max((target.info for target in targets), key=info.suits))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            async with self._changing:
                if self.canary and asyncio.get_running_loop().time() > self.canary.ends_at:
                    self._end_canary()
                for group in self.groups:
                    await group.follow_dns()
            self._compare_prices()

    def _compare_prices(self) -> None:
        """A slow canary loses its lanes like any replica, but a quick one takes none from the drafter in use."""
        best = math.inf
        for group in self.groups:
            prices = {drafter: drafter.costs.estimate(1, 1) for drafter in group if drafter.costs and not drafter.fault}
            best = min([best, *(ms for drafter, ms in prices.items() if drafter.listed)])
            for drafter, ms in prices.items():
                drafter.too_slow = ms > best * (_FAIR_FACTOR if drafter.too_slow else _SLOW_FACTOR) + _ALLOWANCE_MS
