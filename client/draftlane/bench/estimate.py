"""An arm's speed over plain's, and how sure that is. See the method in docs/load-test.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from draftlane.pricing.confidence import Level, Spread

_MOST_BATCHES = 20


class Work(NamedTuple):
    """What one arm did in one turn, or for one reply."""

    tokens: float = 0
    ms: float = 0
    lane_rounds: float = 0  # the tokens that were not accepted drafts
    drafted: float = 0
    untimed: float = 0  # the lane rounds whose time is not in `ms`, since their pass held something else

    def timed_at(self, token_ms: float) -> "Work":
        """The same work, with each untimed round charged what a token takes in plain decoding."""
        return self._replace(ms=self.ms + self.untimed * token_ms, untimed=0)


def total(works: Sequence[Work]) -> Work:
    return Work(*map(sum, zip(*works, strict=True)))


def all_timed(turns: Sequence[Work], plain: Sequence[Work]) -> list[Work]:
    whole = total(plain)
    return [turn.timed_at(whole.ms / (whole.tokens - whole.untimed)) for turn in turns]


@dataclass(frozen=True)
class Estimate:
    ratio: float
    spread: Spread | None  # None until there are two of every kind of sample

    def interval(self, level: Level = 95) -> list[float] | None:
        return self.spread.around(self.ratio, level) if self.spread else None


def batches(turns: Sequence[Work], least_turns: int = 1) -> list[Work]:
    """Adds turns up into long stretches. Those are the samples, since neighbouring turns share the machine's state."""
    count = max(1, min(_MOST_BATCHES, len(turns) // least_turns))
    edges = [least_turns * (index * (len(turns) // least_turns) // count) for index in range(count)]
    return [total(turns[start:end]) for start, end in pairwise([*edges, len(turns)])]


@dataclass(frozen=True)
class Evidence:
    """An arm's independent samples, from one run of a cell or from several."""

    stretches: Sequence[tuple[Work, Work]] = ()  # each has the arm's work, and plain's beside it
    replies: Sequence[Work] = ()

    @classmethod
    def of_turns(
        cls, ours: Sequence[Work], plain: Sequence[Work], replies: Sequence[Work] = (), least_turns: int = 1
    ) -> "Evidence":
        return cls(list(zip(batches(ours, least_turns), batches(plain, least_turns), strict=True)), replies)

    def __add__(self, later: "Evidence") -> "Evidence":
        return Evidence([*self.stretches, *later.stretches], [*self.replies, *later.replies])

    def timed(self) -> tuple[list[Work], list[Work]]:
        """The arm's stretches and plain's, with every round given a time."""
        ours, plain = zip(*self.stretches, strict=True)
        return all_timed(ours, plain), all_timed(plain, plain)

    @property
    def sizes(self) -> list[float]:
        return [plain.ms for _, plain in self.stretches]

    def as_stored(self) -> dict[str, Any]:
        """The evidence as a report keeps it.

        Sums of independent replies are independent too, so a few sums stand for all.
        """
        return {
            "stretches": [[*ours, *plain] for ours, plain in self.stretches],
            "replies": list(map(list, batches(self.replies))) if self.replies else [],
        }

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Evidence":
        width = len(Work._fields)
        stretches = [(Work(*row[:width]), Work(*row[width:])) for row in stored["stretches"]]
        return cls(stretches, [Work(*row) for row in stored["replies"]])


def from_blocks(evidence: Evidence) -> Estimate:
    """Estimates the speed from blocks.

    Each pair had prompts of its own, so the pairs' scatter holds every kind of error.
    """
    ours, plain = evidence.timed()
    us = total(ours)
    them = total(plain)
    pairs = zip(ours, plain, strict=True)
    errors = [a.tokens / us.tokens - a.ms / us.ms - b.tokens / them.tokens + b.ms / them.ms for a, b in pairs]
    return Estimate(_ratio(us, them), Spread.of_clusters(errors, evidence.sizes))


def from_slices(evidence: Evidence) -> Estimate:
    """Estimates the speed from slices.

    A reply lasts through many slices, so the prompts and the clock are judged apart, and their variances added. What
    links them is the cost of some work, in plain tokens: 1 for each round of a lane, and a price for each draft.
    Replies differ in their tokens for that cost, which no noise touches. Slices differ in their time for it.
    """
    ours, plain = evidence.timed()
    replies = evidence.replies
    us = total(ours)
    them = total(plain)
    replied = total(replies)
    extra = us.ms / them.ms * them.tokens - us.lane_rounds
    draft_price = min(1.0, max(0.0, extra / us.drafted)) if us.drafted else 0.0  # with few drafts, `extra` is noise

    def cost(work: Work) -> float:
        return work.lane_rounds + draft_price * work.drafted

    pairs = zip(ours, plain, strict=True)
    errors = [cost(a) / cost(us) - a.ms / us.ms - b.tokens / them.tokens + b.ms / them.ms for a, b in pairs]
    clock = Spread.of_clusters(errors, evidence.sizes)
    errors = [reply.tokens / replied.tokens - cost(reply) / cost(replied) for reply in replies]
    prompts = Spread.of_clusters(errors, list(map(cost, replies)))
    return Estimate(_ratio(us, them), Spread.of_sum([clock, prompts]) if clock and prompts else None)


def _ratio(ours: Work, plain: Work) -> float:
    return (ours.tokens / ours.ms) / (plain.tokens / plain.ms)
