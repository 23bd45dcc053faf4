"""How much drafting to buy."""

from dataclasses import dataclass
from typing import Literal, get_args

from draftlane.errors import InvalidRequestError
from draftlane_proto.sampling import FIXED_DEPTH, MAX_DEPTH, check_integer, check_range

PolicyKind = Literal["priced", "fixed", "floor"]
Switch = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class Policy:
    """No policy changes a token.

    - priced: buys holds and rows round by round, where measured costs say that they pay.
    - fixed: always drafts and verifies `depth` tokens, and copies nothing from the context.
    - floor: always drafts, and verifies the drafts whose chance reaches `floor`.
    """

    kind: PolicyKind = "priced"
    depth: int | None = None
    """The most drafts a lane gets in a round. If None, 4 for fixed and 8 otherwise, or under priced 32 from a
    long copy.
    """
    slack: int = 1
    """Priced: how far a chain may exceed the rows that the lane's last one was granted."""
    floor: float = 0.4
    copy_first: bool = True
    """Priced: a lane whose copy is worth more than a hold gets no hold."""
    overlap: Switch = "auto"
    """Whether the drafter works during a pass. auto is where that is priced to pay, so never for fixed or floor."""
    trees: Switch = "auto"
    """Whether the drafter's second choices are verified beside its first. auto is as for overlap."""
    run_ahead: Switch = "auto"
    """Whether the target goes on decoding between Steps while there are no drafts. auto is where that saves time."""

    def __post_init__(self) -> None:
        if self.kind not in get_args(PolicyKind):
            raise InvalidRequestError(f"the policy must be one of {', '.join(get_args(PolicyKind))}, not {self.kind!r}")
        for name, value in (("overlap", self.overlap), ("trees", self.trees), ("run_ahead", self.run_ahead)):
            if value not in get_args(Switch):
                raise InvalidRequestError(f"{name} must be one of {', '.join(get_args(Switch))}, not {value!r}")
        check_integer("depth", self.max_depth, 0, MAX_DEPTH)
        check_integer("slack", self.slack, 0, MAX_DEPTH)
        check_range("floor", self.floor, 0, 1)

    @property
    def needs_prices(self) -> bool:
        return self.kind == "priced" and self.max_depth > 0

    @property
    def max_depth(self) -> int:
        if self.depth is not None:
            return self.depth
        return FIXED_DEPTH if self.kind == "fixed" else 8


PLAIN = Policy("fixed", depth=0)
