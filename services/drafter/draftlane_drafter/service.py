"""The drafter that runs a model."""

from collections.abc import Sequence

from draftlane_drafter.edge import Chain, DrafterEdge, Hold
from draftlane_drafter.guesser import Guesser
from draftlane_drafter.proposer import Proposer
from draftlane_host.model_service import ModelService
from draftlane_runtime.model import Model

_MOST_UNKNOWN_TOKENS = 512  # added tokens that a target may have beyond the drafter's vocabulary


class DrafterService(DrafterEdge, ModelService):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.lanes.id_limit += _MOST_UNKNOWN_TOKENS
        self.proposer, self._guesser = Proposer(model, self.lanes), Guesser(model, self.lanes)
        self.identity |= {"quantization": model.options.quantize or "", "drafts_ahead": True}

    def propose(self, holds: Sequence[Hold]) -> list[Chain]:
        now, ahead = [hold for hold in holds if not hold.ahead], [hold for hold in holds if hold.ahead]
        chains = iter(self.proposer.propose(now) if now else ()), iter(self._guesser.propose(ahead) if ahead else ())
        return [next(chains[bool(hold.ahead)]) for hold in holds]
