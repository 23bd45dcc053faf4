"""What a drafting policy decides, and the two that need no prices."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile

from draftlane.lanes.lane import Lane
from draftlane.pricing.audit import Saving
from draftlane.pricing.prices import Prices
from draftlane.speculation.plan import Granted, Observation, Plan
from draftlane.speculation.state import DraftState
from draftlane_proto.history import common_length

RECOMPUTED_ROWS = 16  # in a pass, if it has no more to spare


class DraftPolicy(ABC):
    """One for each target replica. No decision of its can change a token."""

    prices: Prices | None = None
    uses_prompt_lookup = True

    @abstractmethod
    def grant(
        self, states: Sequence[DraftState], *, mandatory_rows: int, max_rows: int, has_prompt_rows: bool
    ) -> dict[Lane, Granted]:
        """Which of the drafts that the lanes have get rows in this pass."""

    @abstractmethod
    def plan(self, states: Sequence[DraftState], max_depths: Sequence[int], mandatory_rows: int) -> Plan:
        """Which lanes get a hold for the next pass, and how deep."""

    def catch_up_ms(self, state: DraftState, first_chance: float) -> float:
        """One round's share of sending the drafter the tokens that it lacks."""
        return 0.0

    @property
    def idle_rounds_of_features(self) -> int:
        """With no hold, after which a head's lanes stop asking."""
        return 1

    def wants_features(self, state: DraftState, num_lanes: int, prompt_tokens: int) -> bool:
        """Whether its head's holds are likely to repay the features of the rest of its prompt."""
        return True

    def rows_to_recompute(self, state: DraftState, num_lanes: int, rows: int) -> int:
        """How many of the features that its head lacks are worth computing again, in a pass that has `rows` so far."""
        return RECOMPUTED_ROWS

    def wants_to_plan(self, num_lanes: int) -> bool:
        """Asked once a round. If not, no lane gets a draft, and none is looked up."""
        return True

    def passes_over(self, num_lanes: int) -> bool:
        """Asked after a pass of a run. If so, that pass is neither planned for nor observed."""
        return False

    def observe(self, seen: Observation) -> Saving | None:
        """After each round. Returns what its drafts' hold saved, if it had one and there are prices."""
        return None

    def observe_end(self, lane: Lane) -> None:  # noqa: B027
        """Of a lane that is done."""


class FixedPolicy(DraftPolicy):
    uses_prompt_lookup = False
    _min_chance = 0.0

    def grant(
        self, states: Sequence[DraftState], *, mandatory_rows: int, max_rows: int, has_prompt_rows: bool
    ) -> dict[Lane, Granted]:
        """The first draft of each lane goes before the second of any."""
        wanted = list(map(self._worth_verifying, states))
        ranked = sorted((depth, index) for index, drafts in enumerate(wanted) for depth in range(len(drafts)))
        rows = {index: depth + 1 for depth, index in ranked[: max_rows - mandatory_rows]}
        return {state.lane: Granted(wanted[index][: rows.get(index, 0)]) for index, state in enumerate(states)}

    def plan(self, states: Sequence[DraftState], max_depths: Sequence[int], mandatory_rows: int) -> Plan:
        return Plan(
            lanes=[state.lane for state in states],
            bounds=max_depths,
            reserved=max_depths,
            offered=max_depths,
            kept=max_depths,
            copying=[False] * len(states),
            min_chance=self._min_chance,
            prepared={state.lane for state in states if state.chain},
            has_drafts=any(map(self._worth_verifying, states)),
        )

    def _worth_verifying(self, state: DraftState) -> Sequence[int]:
        """Its copy is only ever forced text."""
        return state.chain if common_length(state.chain, state.copy) == len(state.copy) else state.copy


class FloorPolicy(FixedPolicy):
    uses_prompt_lookup = True

    def __init__(self, floor: float) -> None:
        self._min_chance = floor

    def _worth_verifying(self, state: DraftState) -> Sequence[int]:
        pairs = (state.chain, state.chain_chances), (state.copy, state.copy_chances)
        drafts, chances = max(pairs, key=lambda pair: sum(pair[1]))
        return drafts[: len(list(takewhile(lambda chance: chance >= self._min_chance, chances)))]
