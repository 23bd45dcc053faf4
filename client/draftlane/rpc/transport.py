"""How the engine reaches services. A simulation gives it another."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.discovery import Resolver, look_up
from draftlane.rpc.target import TargetClient
from draftlane_proto.tls import Tls


@dataclass
class Transport:
    tls: Tls | None = None

    def resolver(self, names: Sequence[str]) -> Resolver:
        return Resolver(names, self.look_up)

    async def look_up(self, name: str) -> list[str]:
        return await look_up(name)

    def target(self, address: str, name: str) -> TargetClient:
        return TargetClient(address, self.tls, name)

    def drafter(self, address: str, name: str) -> DrafterClient:
        return DrafterClient(address, self.tls, name)
