"""The lanes on one drafter replica: what it holds of each, and what the next Propose must bring it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import PrefixIndex
from draftlane.protocol import ServiceInfo, hits_before_a_miss
from draftlane.replicas.features import FeatureStore
from draftlane_proto.fusion import MAX_FEATURE_BYTES, Features
from draftlane_proto.messages import Ahead, Chain, Guess, Hold, Outcome
from draftlane_proto.sampling import MAX_DEPTH
from draftlane_proto.scopes import FIRST_HEAD

_LEAST_GAP = 8  # a head that lacks fewer features than this drafts as well as ever


@dataclass(eq=False, slots=True)
class Assignment:
    """A lane's place on one drafter replica."""

    lane: Lane
    cursor: CacheCursor | None = None  # None until its first hold
    cached_drafts: Sequence[int] = ()  # the drafts that the drafter has kept beyond the cursor
    is_refused: bool = False
    grammar_state: Literal["unsent", "sending", "sent", "refused"] = "unsent"
    # The features that a head lacked at the last hold, and that were not on their way: see Chain in drafter.proto.
    missing: range = range(0)
    num_missing: int = 0

    @property
    def has_gaps(self) -> bool:
        return self.num_missing >= _LEAST_GAP


class Assignments:
    # `reset` sets these two.
    _info: ServiceInfo
    _prefixes: PrefixIndex

    def __init__(self, release: Callable[[Sequence[str]], None], features: FeatureStore) -> None:
        self._release_keys = release
        self._features = features
        self._all: set[Assignment] = set()

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Assignment]:
        return iter(self._all)

    def reset(self, info: ServiceInfo) -> None:
        """Forgets all that the old instance of the drafter held."""
        self.release(self._all)
        self._info = info
        self._prefixes = PrefixIndex(info)

    def add(self, lane: Lane) -> Assignment:
        assignment = Assignment(lane)
        self._all.add(assignment)
        return assignment

    def remove(self, assignments: Sequence[Assignment]) -> None:
        self._all.difference_update(assignments)
        self.release(assignments)

    def release(self, assignments: Iterable[Assignment]) -> None:
        keys = []
        for each in assignments:
            if each.cursor:
                self._prefixes.note_release(each.lane, each.cursor)
                keys.append(each.cursor.key)
            each.cursor = None
            each.cached_drafts = ()
            each.is_refused = False
            each.missing = range(0)
            each.num_missing = 0
            each.grammar_state = "unsent"
            self._features.drop(each)
        if keys:
            self._release_keys(keys)

    def max_depth(self, assignment: Assignment) -> int:
        """The deepest chain that the lane can use and this drafter can make.

        A block head needs room for its whole block.
        """
        if assignment.is_refused:
            return 0
        length = len(assignment.lane.history.tokens)
        info = self._info
        room = info.max_model_len - length + 1
        if room <= info.max_depth:
            return 0
        return max(0, min(assignment.lane.max_length - length - 1, room, info.max_depth or MAX_DEPTH))

    def catch_up_tokens(self, assignment: Assignment) -> int:
        """The rows that a hold would spend before its first draft, beyond those of a lane that is held every round."""
        lacking, come_true = self._count_lacking(assignment)
        return max(lacking, self.num_features(assignment) - 1 - come_true)

    def num_features(self, assignment: Assignment) -> int:
        return self._features.bytes_of(assignment) // fusion.vector_bytes if (fusion := self._info.fusion) else 0

    def can_draft(self, assignment: Assignment) -> bool:
        """Whether the drafter has all that it needs for a chain. A head needs the feature of the lane's last token."""
        fusion = self._info.fusion
        last = len(assignment.lane.history.tokens) - 1
        return not fusion or self._features.reaches(assignment, last, fusion.vector_bytes)

    def add_features(self, assignment: Assignment, digest: str, features: Sequence[Features]) -> None:
        """Keeps features for the next hold, unless the drafter has become another head since they were asked for."""
        if assignment in self._all and self._info.fusion and self._info.fusion.digest == digest:
            self._features.add(assignment, features)

    def let_go_of_replies(self) -> None:
        self._features.let_go_of_replies()

    def claim_missing(self, assignment: Assignment, count: int) -> range:
        """Returns the positions of the last `count` missing features, which the target is about to compute again."""
        claimed = assignment.missing[-count:]
        assignment.missing = assignment.missing[:-count]
        return claimed

    def fill_call(
        self,
        depths: Mapping[Assignment, int],
        min_chance: Callable[[Assignment], float],
        guessing: Mapping[Assignment, Ahead],
    ) -> tuple[dict[Assignment, Hold], dict[Lane, int]]:
        """Makes the holds of one Propose, and counts each lane's tokens of catch-up.

        The lanes that lack least go first. If a lane's new tokens do not fit, it sends those that do and gets no chain.
        """
        holds = {}
        catch_up = {}
        room = self._info.max_rows
        rows = {each: 1 + self._count_lacking(each)[0] for each in depths}
        for each in sorted(rows, key=rows.__getitem__):
            if room <= 0:
                break
            lane = each.lane
            if not each.cursor:
                each.cursor = CacheCursor()
                each.cursor.assume_cached(self._prefixes.held_for(lane))
            each.cursor.rewind(len(lane.history) - 1)  # straight after a hold, the lane's last token goes again
            left_out = max(0, rows[each] - room)
            entry = lane.entry(each.cursor, lane.num_uncached(each.cursor) - left_out)
            if self._info.fusion:  # a head's pages are made from features, which new weights change too
                entry.adapter_digest = lane.weights_digest
            depth = 0 if left_out else depths[each]
            guesses = None if left_out else guessing.get(each)
            holds[each] = Hold(entry, depth, min_chance=min_chance(each), ahead=guesses, version=lane.head_version)
            catch_up[lane] = min(room, rows[each] + (len(guesses.drafts) if guesses else 0)) - 1
            room -= catch_up[lane] + 1
        if fusion := self._info.fusion:
            self._fill_features(holds, catch_up, fusion.vector_bytes)
        return holds, catch_up

    def accept(self, assignment: Assignment, hold: Hold, chain: Chain, vocabulary_size: int) -> bool:
        """Takes in the drafter's answer for one lane. Returns whether its chain can be used."""
        if not assignment.cursor:  # it was released meanwhile
            return False
        if chain.status.outcome is Outcome.VERSION_MISSING:  # the lane starts again, on the head's own weights
            assignment.lane.head_version = FIRST_HEAD
            self.release([assignment])
            return False
        assignment.cursor.acknowledge(hold.entry, chain.status)
        if hold.entry.end > len(assignment.lane.history.tokens):  # it was sent before a stop string was noticed
            assignment.cursor.rewind(len(assignment.lane.history.tokens) - 1)
            return False
        assignment.cached_drafts = hold.ahead.drafts if hold.ahead else chain.tokens[: _last_paid_draft(chain)]
        assignment.is_refused |= chain.status.outcome is Outcome.INVALID
        if chain.status.outcome is Outcome.HISTORY_MISSING:
            self._features.add(assignment, hold.features)
        if chain.status.outcome is not Outcome.OK:
            return False
        if hold.depth and hold.features:
            on_their_way = self.num_features(assignment)
            assignment.num_missing = max(0, chain.num_missing - on_their_way)
            assignment.missing = range(0) if on_their_way else chain.missing
        if not self._info.fusion or (hold.depth and not chain.num_missing):  # a head shares no page after a gap
            self._prefixes.note(assignment.lane, assignment.cursor)
        return all(_is_usable(each, hold.depth, vocabulary_size) for each in (chain.guesses if hold.ahead else [chain]))

    def _count_lacking(self, assignment: Assignment) -> tuple[int, int]:
        """Counts the tokens that the drafter lacks, but for the lane's last, and its cached drafts that came true."""
        lane = assignment.lane
        drafts = assignment.cached_drafts
        tokens = assignment.lane.history.tokens
        held = assignment.cursor.num_cached if assignment.cursor else self._prefixes.held_for(lane)
        come_true = 0
        if drafts:
            come_true, _ = hits_before_a_miss(drafts, tokens[held : min(held + len(drafts), len(tokens) - 1)])
        return max(0, len(tokens) - 1 - held - come_true), come_true

    def _fill_features(self, holds: Mapping[Assignment, Hold], catch_up: dict[Lane, int], vector_bytes: int) -> None:
        """Adds waiting features to the holds.

        The latest go first, so that a lane drafts at once, and the rest follow later.
        """
        room = max(len(holds), min(self._info.max_rows, MAX_FEATURE_BYTES // vector_bytes))
        for index, each in enumerate(sorted(holds, key=self.num_features)):
            hold = holds[each]
            backlog = self.catch_up_tokens(each)
            had = self.num_features(each)
            count = room - (len(holds) - 1 - index)
            hold.features = self._features.take(each, end=hold.entry.end - 1, count=count, vector_bytes=vector_bytes)
            taken = had - self.num_features(each)
            room -= taken
            catch_up[each.lane] = max(catch_up[each.lane], min(backlog, taken))


def _last_paid_draft(chain: Chain) -> int:
    """The index of the chain's last draft that no grammar forced. The drafter has cached only those before it."""
    return max({0, *range(len(chain.tokens))}.difference(chain.free), default=0) if chain.free else -1


def _is_usable(chain: Chain | Guess, depth: int, vocabulary_size: int) -> bool:
    return (
        0 < len(chain.tokens) == len(chain.chances) <= min(MAX_DEPTH, depth + len(chain.free))
        and (not chain.free or len(set(chain.free) & set(range(len(chain.tokens)))) == len(chain.free))
        and len(chain.runners_up) in (0, len(chain.tokens))
        and max(*chain.tokens, *chain.runners_up, 0) < vocabulary_size
        and all(0 <= chance <= 1 for chance in chain.chances)
    )
