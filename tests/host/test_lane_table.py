import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftlane_host.lane_table import REFUSALS, HistoryMissingError, LaneTable
from draftlane_runtime.cache.pages import PagePool
from tests.support.cluster import plain_entry


def send(table, key, tokens, position=0, drafts=()):
    entry = plain_entry(key, tokens, position)
    lane, fresh = table.open(entry)
    lane.history.extend([*fresh, *drafts])
    lane.committed = entry.end
    return lane, fresh


def test_drafts_that_came_true_are_not_computed_again():
    table = LaneTable(PagePool(4), 64, 100)
    send(table, "a", [1, 2], drafts=[3, 4, 5])
    assert send(table, "a", [1, 2, 3, 4, 9], position=2)[1] == [9]


def test_rejected_drafts_of_the_right_length_are_not_taken_for_history():
    table = LaneTable(PagePool(4), 64, 100)
    send(table, "a", [1, 2], drafts=[3, 4])
    with pytest.raises(HistoryMissingError) as missing:
        send(table, "a", [1, 2, 7, 8, 9], position=4)
    assert missing.value.held_length == 2


def test_only_idle_lanes_expire_and_they_may_return():
    now = [0]
    table = LaneTable(PagePool(4), 64, 100, clock=lambda: now[0])
    send(table, "old", [1])
    now[0] = 10
    send(table, "new", [1])
    assert table.expire(5) == len(table) == 1
    assert send(table, "old", [1, 2])[1] == [1, 2]


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.integers(0, 70), st.integers(0, 40)), max_size=40))
def test_every_page_is_free_or_in_exactly_one_lane(calls):
    pool = PagePool(6)
    lanes = {}
    table = LaneTable(pool, 64, 100)
    for key, length, back in calls:
        if length == 0:
            table.release([key])
        else:
            with contextlib.suppress(*REFUSALS):
                lanes[key] = send(table, key, list(range(length)), max(0, length - 1 - back))[0]
        used = [page for lane in lanes.values() for page in lane.pages]
        assert len(set(used)) == len(used) == pool.total - pool.free
