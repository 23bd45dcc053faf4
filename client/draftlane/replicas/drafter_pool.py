"""The drafter replicas: which there are, and which may take a lane."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.log import log
from draftlane.protocol import ServiceInfo
from draftlane.replicas.calibration import CostTables
from draftlane.replicas.drafter import DrafterReplica, require_compatible
from draftlane.rpc.transport import Transport
from draftlane.tasks import POLL_SECONDS, cancel

# A round waits for its slowest hold. So a replica loses its lanes at 3 times the best one's price, and gets new ones
# again under 2 times. The allowance keeps noise from deciding among very quick ones.
_SLOW_FACTOR, _FAIR_FACTOR, _ALLOWANCE_MS = 3, 2, 10


class DrafterPool:
    def __init__(
        self, targets: Callable[[], list[ServiceInfo]], tables: CostTables | None, transport: Transport
    ) -> None:
        self.names = transport.resolver(())
        self.swaps = 0
        self._targets, self._tables, self._transport = targets, tables, transport
        self._drafters: dict[str, DrafterReplica] = {}
        self._changing = asyncio.Lock()
        self._closing: set[asyncio.Task[None]] = set()
        self._watcher = asyncio.create_task(self._watch())

    def __iter__(self) -> Iterator[DrafterReplica]:
        return iter(self._drafters.values())

    def replicas_for(self, target: ServiceInfo) -> tuple[list[DrafterReplica], list[DrafterReplica]]:
        """The replicas that keep this target's lanes, and those of them that take new ones."""
        suited = [d for d in self if d.info and d.info.suits(target)]
        sound = [drafter for drafter in suited if not (drafter.fault or drafter.too_slow)]
        taking_lanes = [drafter for drafter in sound if drafter.listed]
        return sound if taking_lanes else suited, taking_lanes  # with nowhere to go, a lane waits, and keeps its cache

    async def start(self, names: Sequence[str], *, strict: bool) -> None:
        """Returns when each replica has been tried once. Those that failed are tried again in the background."""
        async with self._changing:
            self.names = self._transport.resolver(names)
            for address, name in (await self.names.refresh()).items():
                self._drafters[address] = drafter = self._open(address, name)
                if error := await _failure_to_attach(drafter):
                    if strict and isinstance(error, IncompatibleServiceError):
                        raise error
                    drafter.keep_trying()
            if empty := [name for name, addresses in self.names.addresses.items() if not addresses]:
                log.warning("drafting is off until DNS gives an address", name=empty[0])

    async def swap(self, names: Sequence[str]) -> None:
        """The new replicas are checked and timed while the old ones work. If none is usable, nothing changes."""
        async with self._changing:
            new_names, fresh = self._transport.resolver(names), {}
            try:
                fresh = {address: self._open(address, name) for address, name in (await new_names.refresh()).items()}
                errors = await asyncio.gather(*map(_failure_to_attach, fresh.values()))
                if names and all(errors):
                    errors.sort(key=lambda error: not isinstance(error, IncompatibleServiceError))
                    raise next(filter(None, errors), ServiceUnavailableError(f"{', '.join(names)} has no address"))
                self.names, self._drafters, fresh = new_names, fresh, self._drafters
            finally:
                for drafter in fresh.values():
                    self._remove(drafter)
            for drafter in self:
                if drafter.fault:
                    drafter.keep_trying()
            self.swaps += 1
            log.info("drafter swapped", to=list(names))

    async def close(self) -> None:
        await cancel(self._watcher)
        while self._drafters:
            self._remove(self._drafters.popitem()[1])
        await asyncio.gather(*self._closing)

    def _open(self, address: str, name: str) -> DrafterReplica:
        return DrafterReplica(self._transport.drafter(address, name), self._vet, self._tables)

    def _remove(self, drafter: DrafterReplica) -> None:
        self._closing.add(task := asyncio.create_task(drafter.close()))
        task.add_done_callback(self._closing.discard)

    def _vet(self, info: ServiceInfo) -> None:
        if not (targets := self._targets()):
            raise ServiceUnavailableError("there is no target yet to check the drafter against")
        require_compatible(info, max(targets, key=info.suits))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            async with self._changing:
                self._follow(await self.names.refresh())
            self._compare_prices()

    def _follow(self, listed: dict[str, str]) -> None:
        for address, drafter in list(self._drafters.items()):
            drafter.listed = address in listed
            if not drafter.listed and (drafter.fault or not drafter.assignments):
                self._remove(self._drafters.pop(address))
        for address in listed.keys() - self._drafters.keys():
            self._drafters[address] = self._open(address, listed[address])
            self._drafters[address].keep_trying(quietly=True)

    def _compare_prices(self) -> None:
        prices = {drafter: drafter.costs.estimate(1, 1) for drafter in self if drafter.costs and not drafter.fault}
        best = min((ms for drafter, ms in prices.items() if drafter.listed), default=float("inf"))
        for drafter, ms in prices.items():
            drafter.too_slow = ms > best * (_FAIR_FACTOR if drafter.too_slow else _SLOW_FACTOR) + _ALLOWANCE_MS


async def _failure_to_attach(drafter: DrafterReplica) -> DraftlaneError | None:
    try:
        await drafter.attach()
    except DraftlaneError as error:
        return error
    return None
