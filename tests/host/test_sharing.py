"""Page bookkeeping, on a cache that holds each token's whole prefix in place of its keys."""

import contextlib
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane_host.lane_table import HistoryMissingError, LaneTable, NoRoomError
from draftlane_runtime.cache.pages import PagePool, pages_for
from tests.support.cluster import plain_entry


class Cache:
    def __init__(self, pages):
        self.slots = [[None] * 16 for _ in range(pages)]
        self.pool = PagePool(pages, lambda source, to: self.slots.__setitem__(to, list(self.slots[source])))
        self.table, self.lanes = LaneTable(self.pool, 200, 100, share_prefixes=True), {}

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
            self.slots[lane.pages[at // 16]][at % 16] = salt, (tokens + drafts)[: at + 1]
        self.table.commit(lane, fresh, drafts)
        return len(fresh)

    def check(self):
        users = Counter(page for lane in self.lanes.values() for page in lane.pages)
        assert self.pool.free == self.pool.total - len(users)
        assert [users[page] for page in range(self.pool.total)] == self.pool._users
        for lane in self.lanes.values():
            assert len(lane.pages) == pages_for(len(lane.history))
            for at in range(len(lane.history)):
                assert self.slots[lane.pages[at // 16]][at % 16] == (lane.salt, lane.history.tokens[: at + 1])


CALLS = st.tuples(
    st.sampled_from(["send", "send", "guess", "release"]),
    st.integers(0, 3),
    st.sampled_from([1, 16, 17, 20, 32, 33, 40, 49, 70]),  # the length
    st.sampled_from([0, 8, 16, 19, 32, 99]),  # where it leaves the common text
    st.integers(0, 70),  # how far back it starts
    st.sampled_from([b"", b"", b"", b"other"]),
    st.lists(st.integers(0, 1), max_size=3),
)


@settings(max_examples=300)
@given(st.sampled_from([5, 9, 30]), st.lists(CALLS, min_size=10, max_size=40))
def test_counts_and_contents_stay_true_through_sharing_rollback_cancellation_and_eviction(pages, calls):
    cache, generations = Cache(pages), Counter()
    for action, lane, length, fork, back, salt, drafts in calls:
        key, tokens = f"{lane} {generations[lane]}", [0 if at < fork else lane % 2 + 1 for at in range(length)]
        if action == "release":
            cache.table.release([key])
            generations[lane] += 1
        else:
            with contextlib.suppress(HistoryMissingError, NoRoomError):
                cache.send(key, tokens, max(0, length - 1 - back), salt, action == "guess", drafts)
        cache.check()
    cache.table.release(list(cache.lanes))
    cache.send("evicts all that it can", [9] * 16 * min(pages, 12))
    cache.check()


def test_a_match_is_in_whole_pages_and_leaves_a_token_to_compute():
    cache, text = Cache(20), list(range(48))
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
