"""Page bookkeeping, on a cache that holds each token's whole prefix in place of its keys."""

import contextlib
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane_host.lane_table import HistoryMissingError, LaneTable, NoRoomError
from draftlane_runtime.cache.pages import PagePool, pages_for
from draftlane_runtime.cache.spec import CacheSize
from draftlane_runtime.cache.windowed import WindowedPool
from tests.support.cluster import plain_entry


class Cache:
    def __init__(self, pages, window_pages=0, window=0):
        self.slots, self.window_slots = ([[None] * 16 for _ in range(count)] for count in (pages, window_pages))
        self.window = window
        size = CacheSize(pages, window_pages, window)
        self.pool = WindowedPool(size, self.copy) if window else PagePool(pages, self.copy)
        self.table = LaneTable(self.pool, 999, 100, share_prefixes=True)
        self.lanes = {}

    def rows_of(self, page):
        if self.window:
            assert self.pool.places[page] >= 0
        return [self.slots[page], *([self.window_slots[self.pool.places[page]]] if self.window else [])]

    def copy(self, source, destination):
        for theirs, own in zip(self.rows_of(source), self.rows_of(destination), strict=True):
            own[:] = theirs

    def send(self, key, tokens, position=0, salt=b"", guess=False, drafts=()):
        """Returns how many tokens were computed."""
        try:
            lane, fresh = self.table.open(
                plain_entry(key, tokens, position, salt=salt, earlier=tokens[:position] * guess)
            )
        finally:
            self.lanes = self.table._lanes
        drafts = list(drafts) if self.table.make_room(lane, len(tokens) + len(drafts)) else []
        for at in range(len(lane.history), len(tokens) + len(drafts)):
            for rows in self.rows_of(lane.pages[at // 16]):
                rows[at % 16] = salt, (tokens + drafts)[: at + 1]
        self.table.commit(lane, fresh, drafts)
        return len(fresh)

    def check(self):
        users = Counter(page for lane in self.lanes.values() for page in lane.pages)
        held = {page for lane in self.lanes.values() for page in lane.pages[lane.pages.first_held :]}
        places = self.pool.window_pages - len(held) if self.window else self.pool.total
        assert self.pool.free == min(places, self.pool.total - len(users))
        assert [users[page] for page in range(self.pool.total)] == self.pool._users
        for lane in self.lanes.values():
            assert len(lane.pages) == pages_for(len(lane.history))
            for at in range(len(lane.history)):
                assert self.slots[lane.pages[at // 16]][at % 16] == (lane.salt, lane.history.tokens[: at + 1])
                if at > lane.committed - self.window:  # which its next row reads
                    assert self.rows_of(lane.pages[at // 16])[-1][at % 16] == (lane.salt, lane.history.tokens[: at + 1])


CALLS = st.tuples(
    st.sampled_from(["send", "send", "guess", "release"]),
    st.integers(0, 3),
    st.sampled_from([1, 16, 17, 20, 32, 33, 40, 49, 70]),  # the length
    st.sampled_from([0, 8, 16, 19, 32, 99]),  # where it leaves the common text
    st.integers(0, 70),  # how far back it starts
    st.sampled_from([b"", b"", b"", b"other"]),
    st.lists(st.integers(0, 1), max_size=3),
)


@settings(max_examples=400)
@given(
    st.sampled_from([(5,), (9,), (30,), (30, 6, 3), (30, 9, 17), (12, 8, 30)]),
    st.lists(CALLS, min_size=10, max_size=40),
)
def test_counts_and_contents_stay_true_through_sharing_rollback_cancellation_and_eviction(size, calls):
    cache = Cache(*size)
    generations = Counter()
    for action, lane, length, fork, back, salt, drafts in calls:
        key = f"{lane} {generations[lane]}"
        tokens = [0 if at < fork else lane % 2 + 1 for at in range(length)]
        if action == "release":
            cache.table.release([key])
            generations[lane] += 1
        else:
            with contextlib.suppress(HistoryMissingError, NoRoomError):
                cache.send(key, tokens, max(0, length - 1 - back), salt, action == "guess", drafts)
        cache.check()
    cache.table.release(list(cache.lanes))
    cache.send("evicts all that it can", [9] * 16 * min(cache.pool.free, 12))
    cache.check()


def test_a_match_is_in_whole_pages_and_leaves_a_token_to_compute():
    cache = Cache(20)
    text = list(range(48))
    assert cache.send("a", text) == 48
    assert [
        cache.send("b", [*text[:31], 99, 99]),
        cache.send("c", text),
        cache.send("d", [*text, 9], 48, guess=True),
    ] == [17, 16, 1]
    assert cache.send("e", text, salt=b"other") == 48
    cache.check()


@pytest.mark.parametrize(("token", "computed"), [(1, 1), (2, 17)])
def test_the_least_recently_used_prefix_goes_first_and_from_its_end(token, computed):
    cache = Cache(6)
    for key, text in enumerate([[1] * 32, [2] * 32, [1] * 33, [3] * 48]):
        cache.send(str(key), text)
        cache.table.release([str(key)])
    assert cache.send("again", [token] * 33) == computed


def test_a_lane_as_large_as_the_cache_still_runs_when_it_matches_part_of_a_page():
    cache = Cache(2)
    cache.send("a", [1] * 32)
    cache.table.release(["a"])
    assert cache.send("b", [1] * 31 + [2]) == 16


def in_chunks(cache, key, tokens):
    for start in range(0, len(tokens), 16):
        cache.send(key, tokens[: start + 16], start)


def test_where_a_lane_ended_stays_resumable_while_a_long_one_passes_through():
    cache = Cache(99, 6, 17)
    in_chunks(cache, "a", [1] * 100)
    cache.table.release(["a"])
    in_chunks(cache, "long", [2] * 640)
    assert cache.send("next turn", [1] * 110, 96, guess=True) == 14


def test_a_shared_prefix_whose_state_was_lost_is_computed_once_more_and_then_kept():
    cache = Cache(200, 6, 17)
    in_chunks(cache, "a", [1] * 64 + [2] * 320)
    with pytest.raises(HistoryMissingError):
        cache.send("b", second := [1] * 64 + [3] * 320, 64, guess=True)
    in_chunks(cache, "b", second)
    assert cache.send("c", [1] * 64 + [4], 64, guess=True) == 1
    cache.check()
