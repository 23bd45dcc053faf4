"""Decisions that can be checked by hand. Unless stated, F(r) = 9 + r, O = 8, R = 32, depth 7 and holds are free."""

import pytest

from draftlane.pricing.allocator import allocate
from draftlane.pricing.costs import HoldTable
from draftlane.pricing.grants import Grant, bound, regrant, tick
from draftlane.pricing.holds import Prospect, cap, pay, reserve
from draftlane.pricing.outlook import break_even, padding_waste, speed_up
from draftlane.pricing.prices import Prices, interpolate, observed_overhead


def prices(f=lambda rows: 9 + rows, h=lambda lanes, depth: 0, overhead=8, row_limit=32):
    return Prices(
        [f(rows) for rows in range(row_limit + 1)], [[h(k, d) for d in range(8)] for k in range(17)], overhead
    )


def decide(lanes, at, paying=pay):
    """`lanes` are (grant, chances). Returns the reserved, capped and held depths."""
    prospects = [Prospect(chances[: bound(grant, 7, 1)]) for grant, chances in lanes]
    reserved = reserve(prospects, len(lanes), at)
    capped = cap(prospects, reserved, at.row_limit)
    return reserved, capped, paying(prospects, reserved, capped, len(lanes), at).depths


def paying_for_an_old_gain(gain):
    """The rival: prices a lane by what it gained before, not by the rows reserved now."""
    return lambda _, reserved, *rest: pay([Prospect([gain / reserved[0]] * reserved[0])], reserved, *rest)


def test_bounds():
    lanes = [(Grant(2), [0.9] * 7), (Grant(2, short=True), [0.8] * 7), (Grant(), [0.7] * 7)]
    assert decide(lanes, prices())[2] == [3, 2, 7]


def test_a_fresh_zero_gets_no_hold_though_its_probe_is_due():
    due = Grant(0, probe_wait=8, waited=8)
    assert bound(due, 7, 1) == 2
    assert decide([(due, [0.01] * 7), (Grant(3), [0.95, 0.9, 0.85, 0.8])], prices())[2] == [0, 4]


def test_a_stale_gain_buys_nothing():
    case = [(Grant(4), [0.5, 0.05])], prices(h=lambda *_: 20)
    assert decide(*case) == ([1], [1], [0])
    assert decide(*case, paying_for_an_old_gain(3.6))[2] == [1]


def test_a_fresh_gain_is_bought():
    case = [(Grant(2), [0.95, 0.9, 0.85])], prices(h=lambda *_: 20)
    assert decide(*case)[2] == [3]
    assert decide(*case, paying_for_an_old_gain(0.1))[2] == [0]


@pytest.mark.parametrize(("deferred_ms", "depths"), [(0, [1, 0, 0, 0]), (1, [0, 0, 0, 0])])
def test_a_hold_is_charged_for_the_backlog_of_the_lanes_that_it_leaves_out(deferred_ms, depths):
    # 4 tokens in 21 ms, against 4.9 in 23 and the backlog of three lanes.
    prospects = [Prospect(chances, deferred_ms=deferred_ms) for chances in ([0.9], [], [], [])]
    assert pay(prospects, [1, 0, 0, 0], [1, 0, 0, 0], 4, prices(h=lambda *_: 1)).depths == depths


def test_a_hold_of_every_lane_defers_nothing():
    assert pay([Prospect([0.9], deferred_ms=100)] * 2, [1, 1], [1, 1], 2, prices()).depths == [1, 1]


def test_the_cap_makes_the_padded_hold_fit_one_pass():
    lanes = [(Grant(), chain + [0.1] * 4) for chain in ([0.95, 0.9, 0.85], [0.8], [0.7])]
    assert decide(lanes, prices(row_limit=8))[:2] == ([3, 1, 1], [2, 1, 1])


def test_a_lane_is_priced_by_its_own_chances():
    assert decide([(Grant(6), [0.9, 0.3, 0.05])], prices())[2] == [2]
    assert decide([(Grant(6), [0.95**depth for depth in range(1, 8)])], prices())[2] == [7]


def after_observing(wall_ms, charged_hold_ms):
    overhead = observed_overhead(wall_ms, 10, charged_hold_ms)
    at = prices(lambda _: 10, lambda lanes, depth: 3 + depth, overhead)
    return overhead, decide([(Grant(), [0.75]), (Grant(), [0.25] * 3), (Grant(), [])], at)[2], at


def test_the_observer_takes_off_the_padded_hold():
    assert after_observing(16, charged_hold_ms=6)[:2] == (0, [0, 0, 0])
    assert after_observing(16, charged_hold_ms=3)[:2] == (3, [1, 3, 0]), "the rival, a linear estimate, keeps both"


def test_the_observers_control_keeps_both_though_one_alone_loses():
    overhead, depths, at = after_observing(18.5, charged_hold_ms=6)
    assert (overhead, depths) == (2.5, [1, 3, 0])
    assert decide([(Grant(), [0.75]), (Grant(), []), (Grant(), [])], at)[2] == [0, 0, 0]


def test_the_best_depth_is_not_the_deepest():
    at = prices(lambda _: 10, lambda lanes, depth: 3 * depth, overhead=1)
    assert decide([(Grant(), [0.8**depth for depth in range(1, 8)])], at) == ([7], [7], [3])


def test_a_cost_comes_from_the_adjacent_depths():
    points = {1: 10, 2: 17, 4: 18}
    assert HoldTable(compute_ms={1: points}, catch_up_ms=0, queue_ms=0, network_ms=0).compute(1, 3) == 17.5
    assert interpolate({depth: points[depth] for depth in (1, 2)}, 3) == 24, "the rival, from the two smallest depths"


def test_the_allocator_scans_past_a_step():
    pass_ms = [10, 10, *[20] * 7]
    assert allocate([[0.9] * 7], 1, pass_ms, 0) == [7]
    assert allocate([[0.9]], 1, pass_ms, 0) == [0]


def test_a_copy_takes_rows_but_no_hold():
    prospects = [Prospect([0.9, 0.9], is_copy=True), Prospect([0.8, 0.6])]
    at = prices(row_limit=5)
    reserved = reserve(prospects, 2, at)
    purchase = pay(prospects, reserved, cap(prospects, reserved, 5), 2, at)
    assert (reserved, purchase.depths, purchase.rows) == ([2, 1], [0, 1], 5)


def test_a_lane_with_a_costly_backlog_does_not_block_the_others():
    prospects = [Prospect([0.9], catch_up_ms=50), Prospect([0.6])]
    assert pay(prospects, [1, 1], [1, 1], 2, prices()).depths == [0, 1]


def test_probes_wait_8_rounds_and_double_up_to_128():
    grant = Grant()
    waits = []
    for _ in range(6):
        grant = regrant(grant, 2, 0)
        rounds = 0
        while not bound(grant, 7, 1):
            grant = tick(grant)
            rounds += 1
        waits.append(rounds)
    assert waits == [8, 16, 32, 64, 128, 128]
    assert regrant(regrant(grant, 2, 1), 2, 0).probe_wait == 8


def test_slack_adds_up_until_a_chain_is_cut():
    once = regrant(Grant(), 2, 2)
    twice = regrant(once, 2, 2)
    assert [bound(grant, 7, 1) for grant in (once, twice, regrant(twice, 4, 2))] == [3, 4, 2]


def test_the_outlook():
    at = prices(lambda rows: max(10, 5 * rows), lambda lanes, depth: 2.55 * depth, overhead=0)
    assert [break_even(at, lanes, 7) for lanes in (1, 4)] == [0.26, None]
    assert speed_up(at, 1, 0.5, 7) == pytest.approx(1.5 * 10 / 12.55)
    assert [padding_waste(at, lanes, 7) for lanes in (1, 7)] == pytest.approx([0, 3 / 7])
