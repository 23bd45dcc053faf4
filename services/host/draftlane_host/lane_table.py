"""The lanes a service holds: which tokens are in which pages. Only a cache; the coordinator holds the truth."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from opentelemetry.trace import NoOpTracer, Tracer

from draftlane_host.grammars.compiled import GrammarMissingError
from draftlane_host.grammars.matcher import Matcher
from draftlane_host.lane_log import LaneLog
from draftlane_proto.adapter import DIGEST_LENGTH, cache_identity
from draftlane_proto.errors import InvalidRequestError
from draftlane_proto.history import History, common_length
from draftlane_proto.messages import Entry, Outcome, Status
from draftlane_runtime.cache.pages import PAGE_TOKENS, Keep, PagePool, PageTable
from draftlane_runtime.cache.prefix_cache import PrefixCache

MAX_KEY_LENGTH = 128
MAX_SALT_BYTES = 64
_MAX_RELEASED_KEYS = 4096  # a call that is late by more lanes than this revives one only until it expires
_REWRITTEN_TOKENS = 8  # a template may end a prompt with tokens that the next turn leaves out, such as <think>


class HistoryMissingError(Exception):
    def __init__(self, held_length: int) -> None:
        self.held_length = held_length


class NoRoomError(Exception):
    pass


class DrainingError(Exception):
    pass


class AdapterMissingError(Exception):
    pass


_MISSING = HistoryMissingError, GrammarMissingError, AdapterMissingError
REFUSALS = *_MISSING, NoRoomError, DrainingError, InvalidRequestError


def identity_of(salt: bytes, adapter_digest: str) -> bytes:
    """Checks a caller's salt and adapter, and returns the identity of its cached pages."""
    if len(salt) > MAX_SALT_BYTES:
        raise InvalidRequestError(f"a cache salt must have at most {MAX_SALT_BYTES} bytes")
    if len(adapter_digest) not in (0, DIGEST_LENGTH):
        raise InvalidRequestError(f"an adapter's digest must have {DIGEST_LENGTH} characters")
    return cache_identity(salt, adapter_digest)


def status_of(refusal: Exception) -> Status:
    match refusal:
        case HistoryMissingError():
            return Status(Outcome.HISTORY_MISSING, held_length=refusal.held_length)
        case NoRoomError():
            return Status(Outcome.NO_ROOM)
        case DrainingError():
            return Status(Outcome.DRAINING)
        case GrammarMissingError():
            return Status(Outcome.GRAMMAR_MISSING)
        case AdapterMissingError():
            return Status(Outcome.ADAPTER_MISSING)
        case _:
            return Status(Outcome.INVALID, detail=str(refusal))


@dataclass(slots=True)
class CachedLane:
    log: LaneLog
    history: History = field(default_factory=History)  # exactly what the pages hold
    pages: PageTable = field(default_factory=PageTable)
    committed: int = 0  # how much of the history is known to be the lane's own; the rest is drafts
    sequence: int = 0
    used_at: float = 0.0
    salt: bytes = b""  # its caller's, with the digest of any adapter: see cache_identity
    adapter_digest: str = ""
    published: int = 0  # how many of its first pages are in the prefix cache
    cached_tokens: int = 0
    prompt_length: int = 0
    longest_match: int = 0  # its longest match in the prefix cache, even if it could not start there
    has_parted: bool = False  # another text goes on from that match in another way
    version: int = 0  # rises when it is opened or dropped, which takes it from any pass that is still running
    features: bytearray = field(default_factory=bytearray)  # a head's: see draftlane_drafter.head_context
    matcher: Matcher | None = None


class LaneTable:
    def __init__(
        self,
        pages: PagePool,
        max_context: int,
        vocabulary_size: int,
        clock: Callable[[], float] = time.monotonic,
        *,
        share_prefixes: bool = False,
        on_end: Callable[[CachedLane], None] = lambda lane: None,
    ) -> None:
        self.pages = pages
        self.max_context = max_context
        self.vocabulary_size = vocabulary_size
        self._clock = clock
        self.prefixes = PrefixCache(pages) if share_prefixes else None
        self._on_end = on_end
        self.draining = False  # for good, since the service is about to exit
        self.is_updating = False
        self.id_limit = vocabulary_size  # every token must be below this
        self.tracer: Tracer = NoOpTracer()
        self._lanes: dict[str, CachedLane] = {}
        self._released: OrderedDict[str, None] = OrderedDict()  # so that a late duplicate cannot revive a lane

    def __len__(self) -> int:
        return len(self._lanes)

    def __contains__(self, key: str) -> bool:
        return key in self._lanes

    @property
    def is_closed(self) -> bool:
        """Whether it takes no new lane."""
        return self.draining or self.is_updating

    @property
    def adapter_digests(self) -> set[str]:
        return {lane.adapter_digest for lane in self._lanes.values()}

    def open(self, entry: Entry, *, logit_rows: int = 1) -> tuple[CachedLane, list[int]]:
        """Rolls the lane back and makes room for the entry, or raises a refusal.

        Returns the lane and the tokens still to be computed: the last `logit_rows`, and any that are not cached
        already, as a drafter's accepted drafts are, or another lane's pages.
        """
        self._check(entry)
        salt = identity_of(entry.salt, entry.adapter_digest)
        if self.is_closed and entry.key not in self._lanes:
            raise DrainingError
        if not (lane := self._lanes.get(entry.key)):
            lane = self._lanes[entry.key] = CachedLane(LaneLog(self.tracer, entry.request_id, entry.traceparent))
        lane.log.calls += 1
        if entry.sequence < lane.sequence:
            raise InvalidRequestError("a later call for this lane has already arrived")
        lane.version += 1
        lane.used_at = self._clock()
        lane.sequence = entry.sequence
        lane.prompt_length = entry.prompt_length
        if salt != lane.salt:
            self._roll_back(lane, 0)
            lane.salt = salt
            lane.adapter_digest = entry.adapter_digest
            lane.matcher = None
        reusable = entry.tokens[: len(entry.tokens) - logit_rows]
        if entry.earlier:
            self._resume(lane, 0, [*entry.earlier, *reusable])
        kept = len(lane.history.tokens)
        if entry.position > kept or lane.history.hash_before(entry.position) != entry.history_hash:
            raise HistoryMissingError(lane.committed if lane.committed < entry.position else 0)

        if reusable or entry.position < kept:
            self._resume(lane, entry.position, reusable)
            if (kept := len(lane.history.tokens)) < entry.position:
                raise HistoryMissingError(kept)
        lane.committed = kept
        index, offset = divmod(kept, PAGE_TOKENS)
        if offset and not self.pages.make_writable(lane.pages, index):
            raise NoRoomError
        if not self.pages.extend(lane.pages, kept, entry.end, self._checkpoints(lane)):
            raise NoRoomError
        return lane, list(entry.tokens[kept - entry.position :])

    def reopen(self, lane: CachedLane, position: int) -> None:
        """Lets a lane that has just been opened write to the position before those that it was opened for."""
        if (index := position // PAGE_TOKENS) < lane.published:
            if not self.pages.make_writable(lane.pages, index):
                raise NoRoomError
            lane.published = index

    def commit(
        self,
        lane: CachedLane,
        tokens: Sequence[int],
        drafts: Sequence[int] = (),
        *,
        spare: int = 0,
        shareable: int | None = None,
    ) -> None:
        """Records what a pass has written, and offers the full pages to other lanes, up to `shareable` tokens.

        Beyond what it has written, the lane keeps room for only `spare` tokens.
        """
        before = len(lane.history.tokens)
        lane.history.extend(tokens)
        lane.committed = len(lane.history.tokens)
        lane.used_at = self._clock()
        if drafts:
            lane.history.extend(drafts)
        self.pages.resize(lane.pages, len(lane.history.tokens) + spare)
        shareable = lane.committed if shareable is None else shareable
        while self.prefixes and (start := lane.published * PAGE_TOKENS) + PAGE_TOKENS <= shareable:
            tokens_in_page = lane.history.tokens[start : start + PAGE_TOKENS]
            self.prefixes.publish(lane.salt, lane.pages, lane.published, tokens_in_page)
            lane.published += 1
        if self.pages.window_pages:
            self._slide(lane, before)
        if self.prefixes:
            self.prefixes.listener.flush()

    def _slide(self, lane: CachedLane, before: int) -> None:
        """Lets go of the pages behind the window, but keeps the checkpoints that the last pass has reached."""
        for position, keep in self._checkpoints(lane):
            # A lane that started at its match has found a checkpoint there, and has not parted from any prompt.
            is_new = before < position or (before == position and keep is not Keep.SHARED)
            if is_new and position <= lane.published * PAGE_TOKENS:
                self._checkpoint(lane, position, keep)
        self.pages.slide(lane.pages, lane.committed - 1)

    def _checkpoint(self, lane: CachedLane, position: int, keep: Keep) -> None:
        self.pages.checkpoint(lane.pages, position, keep)
        if self.prefixes:
            self.prefixes.listener.note_checkpoint(lane.pages, position)

    def _checkpoints(self, lane: CachedLane) -> list[tuple[int, Keep]]:
        """Where other lanes are likely to start: in its prompt's last page, and where it parted from the others."""
        if not (self.prefixes and self.pages.window_pages):
            return []
        last = lane.prompt_length - 1
        return [
            (last // PAGE_TOKENS * PAGE_TOKENS, Keep.PROMPT),
            (lane.longest_match, Keep.SHARED if lane.has_parted else Keep.SPARE),
            ((last - _REWRITTEN_TOKENS) // PAGE_TOKENS * PAGE_TOKENS, Keep.SPARE),
        ]

    def _resume(self, lane: CachedLane, position: int, tokens: Sequence[int]) -> None:
        """Leaves the lane with as many of `tokens`, which start at `position`, as it or the prefix cache has.

        With window pages, it may be left with fewer than `position`.
        """
        own = position + common_length(lane.history.tokens[position:], tokens)
        self._roll_back(lane, own)
        index = own // PAGE_TOKENS
        more = tokens[own - position :]
        found = list[int]()
        length = 0
        if self.prefixes and more and index == lane.published:
            found = self.prefixes.find(
                lane.salt, lane.pages, index, [*lane.history.tokens[index * PAGE_TOKENS :], *more]
            )
        if self.prefixes and found:
            end = (index + len(found)) * PAGE_TOKENS
            if end >= lane.longest_match:
                lane.longest_match = end
                lane.has_parted |= end + PAGE_TOKENS <= own + len(more) and self.prefixes.is_followed(found[-1])
            length = self.pages.resumable([*lane.pages[:index], *found], end)
        if length > own:
            self.pages.adopt(lane.pages, index, found[: length // PAGE_TOKENS - index])
            lane.history.extend(more[: length - own])
            lane.committed = length
            lane.published = length // PAGE_TOKENS
            lane.cached_tokens += length - own
        elif (length := self.pages.resumable(lane.pages, own)) < own:
            self._roll_back(lane, length)
        self.pages.resume(lane.pages, length)

    def _roll_back(self, lane: CachedLane, length: int) -> None:
        lane.history.truncate(length)
        self.pages.resize(lane.pages, length)
        lane.published = min(lane.published, length // PAGE_TOKENS)
        lane.committed = length
        lane.cached_tokens = min(lane.cached_tokens, length)

    def _check(self, entry: Entry) -> None:
        if not 0 < len(entry.key) <= MAX_KEY_LENGTH:
            raise InvalidRequestError(f"a lane key must have 1 to {MAX_KEY_LENGTH} characters")
        if entry.key in self._released:
            raise InvalidRequestError("this lane has been released")
        if not entry.tokens:
            raise InvalidRequestError("an entry needs at least one token")
        if len(entry.earlier) not in (0, entry.position):
            raise InvalidRequestError("earlier_tokens must be empty, or all the tokens before the position")
        if entry.end > self.max_context:
            raise InvalidRequestError(f"{entry.end} tokens do not fit the context of {self.max_context}")
        if (token := max(entry.tokens)) >= self.id_limit:
            raise InvalidRequestError(f"token {token} is outside the vocabulary of {self.vocabulary_size}")

    def make_room(self, lane: CachedLane, length: int) -> bool:
        """Sizes the lane's pages for `length` tokens, if the context and the cache allow."""
        return length <= self.max_context and self.pages.resize(lane.pages, length)

    def release(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._drop(key, expired=False)
            self._released[key[: MAX_KEY_LENGTH + 1]] = None
        while len(self._released) > _MAX_RELEASED_KEYS:
            self._released.popitem(last=False)

    def expire(self, idle_seconds: float) -> int:
        """Frees idle lanes, and returns how many. They may come back, by sending their history again."""
        cutoff = self._clock() - idle_seconds
        idle = [key for key, lane in self._lanes.items() if lane.used_at < cutoff]
        for key in idle:
            self._drop(key, expired=True)
        return len(idle)

    def _drop(self, key: str, *, expired: bool) -> None:
        if lane := self._lanes.pop(key, None):
            self._checkpoint(lane, lane.published * PAGE_TOKENS, Keep.SPARE)
            if self.prefixes:
                self.prefixes.listener.note_released(lane.pages[: lane.published])
                self.prefixes.listener.flush()
            self.pages.resize(lane.pages, 0)
            lane.version += 1
            lane.matcher = None
            self._on_end(lane)
            lane.log.close(expired=expired, tokens=lane.committed, cached_tokens=lane.cached_tokens)
