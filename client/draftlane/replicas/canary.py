"""A second drafter on trial with a share of the lanes, and how the lanes of each have done."""

import math
import random
from collections import deque
from dataclasses import dataclass, field

from draftlane.pricing.comparison import Comparison, LaneScore, Standing
from draftlane.replicas.drafter_group import DrafterGroup

_KEPT_LANES = 2000  # the latest, on each side


@dataclass(eq=False)
class Entrant:
    """A lane's part in a trial."""

    canary: "Canary"
    is_on_canary: bool
    began_before: bool  # then its catching up is a cost of switching, and is held against neither side
    score: LaneScore | None = None  # until it has decoded


@dataclass(eq=False)
class Canary:
    group: DrafterGroup
    share: float
    ends_at: float = math.inf  # on the event loop's clock
    _draws: random.Random = field(default_factory=lambda: random.Random(0))
    _scores: tuple[deque[LaneScore], ...] = field(
        default_factory=lambda: (deque(maxlen=_KEPT_LANES), deque(maxlen=_KEPT_LANES))
    )

    def enter(self, *, began_before: bool) -> Entrant:
        """Puts a lane on one side of the trial.

        It draws at random, since clients that take turns could each land on one side.
        """
        return Entrant(self, self._draws.random() < self.share, began_before)

    def score_of(self, entrant: Entrant) -> LaneScore:
        if not entrant.score:
            entrant.score = LaneScore()
            self._scores[entrant.is_on_canary].append(entrant.score)
        return entrant.score

    def compare(self) -> Comparison:
        return Comparison(*map(Standing.of, self._scores))
