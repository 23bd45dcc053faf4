"""Holds that are priced to pay and do not: the real coordinator, over fake services on a fake clock."""

import pytest

from benchmarks.simulated_pricing import rate
from draftlane import Policy, Request
from draftlane.policy import PLAIN
from draftlane.pricing.audit import Audit, Saving
from draftlane.pricing.holds import Prospect, pay
from draftlane.pricing.lengths import ReplyLengths
from draftlane.pricing.prices import Prices
from draftlane_testing.clock import simulate
from draftlane_testing.world import MACHINES, Machine, World
from tests.support.simulated import PROMPTS, play

WIDE = Machine(lambda rows: max(90, 8 * rows), lambda rows: 7 + 0.5 * rows)  # eleven rows are free


def held_share(rounds):
    return sum(bool(record["hold"]) for record in rounds) / len(rounds)


def test_holds_that_slow_the_next_pass_are_stopped(monkeypatch):
    """Such a pass looks like a slower machine, on which holds would pay all the more."""

    def ratio():
        return rate(World(WIDE, 0.7, after_hold_ms=130), Policy(), 4, 8192) / plain

    plain = rate(World(WIDE, 0.7), PLAIN, 4)
    assert ratio() > 0.985
    monkeypatch.setattr(Audit, "allows_holds", lambda self, lanes: True)
    assert ratio() < 0.93, "the control"


def test_holds_that_pay_deliver_what_was_predicted_and_are_never_paused():
    (rounds,), _ = play(World(WIDE, 0.7, noise=0.1), [1000] * 4)
    predicted, actual = (
        sum(r["saving"][name] for r in rounds if r["saving"]) for name in ("predicted_ms", "actual_ms")
    )
    assert actual == pytest.approx(predicted, rel=0.2)
    assert held_share(rounds[:400]) > 0.95


def test_one_lanes_run_of_misses_does_not_pause_holds():
    audit = Audit()
    for _ in range(12):
        audit.observe_saving(Saving(predicted_ms=20, actual_ms=-50, plain_ms=100), 1)
    assert audit.allows_holds(1)


def test_a_pause_lasts_until_the_loss_is_small_beside_it_or_the_load_is_lighter():
    audit = Audit()
    loss = Saving(predicted_ms=50, actual_ms=-30, plain_ms=100)
    audit.observe_saving(Saving(predicted_ms=50, actual_ms=-10_000, plain_ms=100), 8)
    assert audit.allows_holds(8), "one accident"
    while audit.allows_holds(8):
        audit.observe_saving(loss, 8)
    assert [audit.allows_holds(lanes) for lanes in (4, 7, 16)] == [True, False, False]
    rounds = 0
    while not audit.allows_holds(8):
        audit.observe_round(100, 1.0, followed_hold=False, held=False)
        rounds += 1
    assert 2 / rounds < 0.0025 < 3 / rounds


@pytest.mark.parametrize(
    ("machine", "streams"),
    [("cpu", 4), ("gpu", 16), *(pytest.param(m, n, marks=pytest.mark.slow) for m in MACHINES for n in (1, 8))],
)
def test_a_drafter_that_cannot_pay_costs_under_half_a_percent(machine, streams):
    priced, plain = (rate(World(MACHINES[machine], 0, noise=0), p, streams, 2048 * streams) for p in (Policy(), PLAIN))
    assert priced / plain > 0.995


def test_catch_up_is_spread_over_the_replies_as_they_really_end():
    lengths = ReplyLengths()
    assert lengths.tokens_to_come(0, 10**6) == pytest.approx(256)
    for _ in range(200):
        lengths.observe(10, reached_limit=False)
    assert 10 < lengths.tokens_to_come(0, 10**6) < 20
    assert lengths.tokens_to_come(500, 10**6) == pytest.approx(500)
    assert lengths.tokens_to_come(500, 4) == pytest.approx(4, rel=0.01)
    for _ in range(200):
        lengths.observe(64, reached_limit=True)
    assert lengths.tokens_to_come(0, 64) > 60


def test_replies_that_end_before_their_catch_up_is_repaid_get_no_holds(monkeypatch):
    def late_holds():
        world = World(Machine(lambda rows: 100, lambda rows: 10 + 25 * (rows > 8) * rows), 0.9, reply_tokens=4)
        phases, _ = play(world, *[[500]] * 150)
        return held_share([record for rounds in phases[100:] for record in rounds])

    assert late_holds() < 0.1
    monkeypatch.setattr(ReplyLengths, "observe", lambda *arguments, **options: None)
    assert late_holds() > 0.3, "the control"


@pytest.mark.parametrize(("others", "depth"), [([], 1), ([0.8], 0)])
def test_a_lane_that_must_take_turns_has_only_those_to_repay_its_catch_up(others, depth):
    prospects = [Prospect([0.9], catch_up_ms=10), *[Prospect(others)] * 3]
    prices = Prices([100] * 6, [[1, 1]] * 5, 0)
    assert pay(prospects, [1, 0, 0, 0], [1, 0, 0, 0], 4, prices).depths[0] == depth


def test_rounds_go_undecided_while_nothing_pays_and_not_once_the_load_falls():
    (rounds,), _ = play(World(MACHINES["cpu"], 0.7), [200] * 15 + [300])
    assert sum(bool(record["decisions"]) for record in rounds[100:200]) <= 8
    alone = [record for record in rounds if record["lanes"] == 1]
    assert alone[0]["hold"]


def test_requests_that_want_no_drafts_do_not_delay_the_next_ones():
    async def run():
        async with World(WIDE, 0.7).connect(trace=rounds.append) as coordinator:
            for number in range(2):
                await coordinator.generate(Request(PROMPTS.prompt(number), max_tokens=100, draft=bool(number)))

    rounds = []
    simulate(run())
    assert rounds[100]["hold"]
