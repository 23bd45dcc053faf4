"""The replicas of one drafter, as DNS gives them."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from draftlane.errors import DraftlaneError, IncompatibleServiceError, ServiceUnavailableError
from draftlane.log import log
from draftlane.replicas.drafter import DrafterReplica
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.discovery import Resolver


class Choice(NamedTuple):
    """The replicas of a group that one target's lanes may be on."""

    keeping_lanes: list[DrafterReplica]
    taking_lanes: list[DrafterReplica]  # those of them that take new lanes too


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
        # A lane with nowhere to go stays on its replica, and so keeps its cache there.
        return Choice(sound if taking_lanes else suited, taking_lanes)

    async def start(self, *, strict: bool) -> None:
        """Tries each replica once. Those that fail are tried again in the background."""
        for address, name in (await self.names.refresh()).items():
            drafter = self._open(address, name)
            self._replicas[address] = drafter
            if error := await _failure_to_attach(drafter):
                if strict and isinstance(error, IncompatibleServiceError):
                    raise error
                drafter.keep_trying()
        if empty := [name for name, addresses in self.names.addresses.items() if not addresses]:
            log.warning("drafting is off until DNS gives an address", name=empty[0])

    async def start_or_refuse(self) -> None:
        """Tries all the replicas together.

        If the group has names and none of them is usable, it is emptied and this raises.
        """
        try:
            self._replicas = {at: self._open(at, name) for at, name in (await self.names.refresh()).items()}
            errors = await asyncio.gather(*map(_failure_to_attach, self))
            names = list(self.names.addresses)
            if names and all(errors):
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
