"""Opens clients and looks up names for the engine. A simulation replaces it with one that opens fakes."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.protocol import ReportListener
from draftlane.rpc.clients import DrafterClient
from draftlane.rpc.discovery import Resolver, look_up
from draftlane.rpc.learner import LearnerClient
from draftlane.rpc.target import TargetClient
from draftlane_proto.tls import Tls


@dataclass
class Transport:
    tls: Tls | None = None

    def resolver(self, names: Sequence[str]) -> Resolver:
        return Resolver(names, self.look_up)

    async def look_up(self, name: str) -> list[str]:
        return await look_up(name)

    def target(self, address: str, name: str, on_report: ReportListener) -> TargetClient:
        return TargetClient(address, self.tls, name, on_report)

    def drafter(self, address: str, name: str) -> DrafterClient:
        return DrafterClient(address, self.tls, name)

    def learner(self, address: str) -> LearnerClient:
        return LearnerClient(address, self.tls)
