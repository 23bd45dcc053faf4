"""A small language model as the drafter. It needs only a lane's tokens, so every default suits it."""

from draftlane.protocol import ServiceInfo
from draftlane.speculation.kinds.interface import DrafterKind


class Models(DrafterKind):
    @staticmethod
    def covers(info: ServiceInfo) -> bool:
        """A drafter that claims nothing special is treated as a model, whatever is behind it."""
        return True
