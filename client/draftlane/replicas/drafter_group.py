"""The replicas of one drafter, as DNS gives them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.log import log
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.discovery import Resolver

Choice = tuple[list[DrafterReplica], list[DrafterReplica]]
"""The replicas that keep a target's lanes, and those of them that take new ones."""


class DrafterGroup:
    def __init__(
        self,
        names: Resolver,
        open_replica: Callable[[str, str], DrafterReplica],
        remove: Callable[[DrafterReplica], None],
    ) -> None:
        self.names = names
        self._open = open_replica
        self._remove = remove
        self._replicas: dict[str, DrafterReplica] = {}

    def __iter__(self) -> Iterator[DrafterReplica]:
        return iter(self._replicas.values())

    def is_named(self, names: Sequence[str]) -> bool:
        return set(names) == self.names.addresses.keys()

    def replicas_for(self, target: TargetReplica) -> Choice:
        suited = [drafter for drafter in self if drafter.suits(target.info)]
        sound = [drafter for drafter in suited if not (drafter.fault or drafter.record_with(target.model).too_slow)]
        taking_lanes = [drafter for drafter in sound if drafter.listed]
        return sound if taking_lanes else suited, taking_lanes  # with nowhere to go, a lane waits, and keeps its cache

    async def start(self, *, strict: bool) -> None:
        """Returns when each replica has been tried once. Those that failed are tried again in the background."""
        for address, name in (await self.names.refresh()).items():
            self._replicas[address] = drafter = self._open(address, name)
            if error := await _failure_to_attach(drafter):
                if strict and isinstance(error, IncompatibleServiceError):
                    raise error
                drafter.keep_trying()
        if empty := [name for name, addresses in self.names.addresses.items() if not addresses]:
            log.warning("drafting is off until DNS gives an address", name=empty[0])

    async def start_or_refuse(self) -> None:
        """If it has names and no replica is usable, it raises the cause and is left empty."""
        try:
            self._replicas = {at: self._open(at, name) for at, name in (await self.names.refresh()).items()}
            errors = await asyncio.gather(*map(_failure_to_attach, self))
            if (names := list(self.names.addresses)) and all(errors):
                errors.sort(key=lambda error: not isinstance(error, IncompatibleServiceError))
                raise next(filter(None, errors), ServiceUnavailableError(f"{', '.join(names)} has no address"))
        except BaseException:
            self.clear()
            raise
        for drafter in self:
            if drafter.fault:
                drafter.keep_trying()

    async def follow_dns(self) -> None:
        listed = await self.names.refresh()
        for address, drafter in list(self._replicas.items()):
            drafter.listed = address in listed
            if not drafter.listed and (drafter.fault or not drafter.assignments):
                self._remove(self._replicas.pop(address))
        for address in listed.keys() - self._replicas.keys():
            self._replicas[address] = self._open(address, listed[address])
            self._replicas[address].keep_trying(quietly=True)

    def drop_names(self, is_unwanted: Callable[[DrafterReplica], bool]) -> None:
        """Forgets each name whose replicas are all unwanted."""
        unwanted = {drafter.address for drafter in self if is_unwanted(drafter)}
        for name, addresses in list(self.names.addresses.items()):
            if addresses and unwanted.issuperset(addresses):
                del self.names.addresses[name]
        for address in unwanted.difference(*self.names.addresses.values()):
            self._remove(self._replicas.pop(address))

    def clear(self) -> None:
        while self._replicas:
            self._remove(self._replicas.popitem()[1])


async def _failure_to_attach(drafter: DrafterReplica) -> DraftlaneError | None:
    try:
        await drafter.attach()
    except DraftlaneError as error:
        return error
    return None
