"""Running ahead against drafting, on a fake clock."""

import asyncio

import pytest

from benchmarks.simulated_pricing import rate
from draftlane import Policy, Request
from draftlane.policy import PLAIN
from draftlane.pricing.holds import Prospect, pay
from draftlane.pricing.prices import Prices
from draftlane.pricing.run_ahead import RunAhead
from draftlane.speculation.state import DraftState
from draftlane_testing.clock import simulate
from draftlane_testing.world import MACHINES, Machine, World
from tests.support.simulated import PROMPTS, play

pytestmark = pytest.mark.slow

SIX_MS = Machine(lambda rows: 6 + 0.01 * rows, lambda rows: 1.0)


def world(acceptance, round_trip_ms, machine=SIX_MS, **options):
    return World(machine, acceptance, round_trip_ms, runs_ahead=True, **options)


@pytest.mark.parametrize(("call_ms", "depths", "copy_rows"), [(None, [1], 1), (1.0, [1], 1), (4.0, [0], 0)])
def test_holds_and_copies_must_beat_the_faster_plain_decoding(call_ms, depths, copy_rows):
    """A round takes 10 ms, and a hold 2 more. 1.6 tokens in 12 ms beat one in 9, and not one in 6."""
    prices = Prices([10.0] * 3, [[0, 0], [0, 2.0]], 0.0, call_ms=call_ms)
    assert pay([Prospect([0.6])], [1], [1], 1, prices).depths == depths
    assert pay([Prospect([0.6], is_copy=True)], [1], [0], 1, prices).copy_rows == copy_rows


@pytest.mark.parametrize("streams", [1, 16])
@pytest.mark.parametrize("round_trip_ms", [2, 100])
def test_plain_decoding_goes_at_the_pace_of_the_passes(streams, round_trip_ms):
    found = rate(world(0, round_trip_ms), PLAIN, streams, 1024)
    assert found / (1000 * streams / SIX_MS.pass_ms(streams)) == pytest.approx(1, abs=0.01 + round_trip_ms / 1000)


@pytest.mark.parametrize(("acceptance", "round_trip_ms", "least"), [(0.0, 2, 0.98), (0.8, 20, 0.98), (0.9, 2, 1.5)])
def test_priced_drafting_is_never_slower_than_running_ahead(acceptance, round_trip_ms, least):
    priced, plain = (rate(world(acceptance, round_trip_ms), policy, 1) for policy in (Policy(), PLAIN))
    assert priced / plain > least


def test_a_cold_start_over_a_slow_link_loses_no_round_to_drafts_that_cannot_pay():
    (rounds,), _ = play(world(0.8, 50), [40] * 4)
    assert [each["in_run"] for each in rounds] == [True] * 40


def test_one_miss_at_the_start_does_not_leave_a_good_drafter_for_a_long_run():
    """The first draft of this workload is wrong."""
    priced, fixed = (rate(world(0.95, 5, MACHINES["gpu"]), each, 1, 1024) for each in (Policy(), Policy("fixed", 8)))
    assert priced > 0.95 * fixed


def test_without_running_ahead_a_far_drafter_would_have_been_bought():
    for runs_ahead in (False, True):
        (rounds,), _ = play(World(SIX_MS, 0.8, 20, runs_ahead=runs_ahead), [600])
        assert any(each["hold"] for each in rounds[20:]) != runs_ahead


def test_a_pass_that_dwarfs_its_round_trip_is_not_run_ahead():
    (rounds,), _ = play(world(0, 2, MACHINES["cpu"]), [60], policy=PLAIN)
    assert not any(each["in_run"] for each in rounds)


def test_a_run_gives_way_when_drafting_comes_to_pay_and_no_token_changes():
    changing = world(0.9, 2, drafter_delay_ms=200)

    def recover(rounds):
        changing.drafter_delay_ms = 200 * (len(rounds) < 200)

    (rounds,), tokens = play(changing, [3000], each_round=recover)
    assert all(each["ran_ahead"] for each in rounds[20:200])
    assert sum(each["accepted"] > 0 for each in rounds[-100:]) > 70
    assert tokens == play(World(SIX_MS, 0.9), [3000], policy=PLAIN)[1]


def test_a_new_request_waits_for_at_most_one_more_pass_however_soon_it_follows_another():
    async def first_token_ms(coordinator, index, delay):
        await asyncio.sleep(delay)
        started = asyncio.get_running_loop().time()
        await coordinator.generate(Request(PROMPTS.prompt(index), max_tokens=1))
        return (asyncio.get_running_loop().time() - started) * 1000

    async def run():
        async with world(0, 2, Machine(lambda rows: 6, SIX_MS.drafter_pass_ms), noise=0).connect(policy=PLAIN) as c:
            background = asyncio.ensure_future(c.generate(Request(PROMPTS.prompt(0), max_tokens=200)))
            await first_token_ms(c, 1, 0.05)  # which teaches it what prompt rows cost
            delays = [0.1 * burst + 0.0013 * (burst + place) for burst in range(1, 6) for place in range(3)]
            waits = await asyncio.gather(*(first_token_ms(c, *each) for each in enumerate(delays, 2)))
            await background
            return waits

    waits = simulate(run())
    assert 2 + 6 + 6 <= min(waits) <= max(waits) <= 2 + 6 + 6 + 6  # the link, a part of a pass, one more, and its own


def test_a_target_that_has_run_ahead_goes_on_until_the_saving_is_half_of_what_began_it():
    def is_used_after(run_ahead, saved_ms):
        for _ in range(3):
            run_ahead.observe_overhead(saved_ms)
        if run_ahead.is_used:
            run_ahead.observe_run(100)
        return run_ahead.is_used

    (run_ahead := RunAhead("auto")).observe_pass(100)
    assert [is_used_after(run_ahead, ms) for ms in (4, 6, 3, 2, 4)] == [False, True, True, False, False]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_copies_that_promise_a_little_and_lose_a_little_are_left_alone(monkeypatch, runs_ahead):
    """A row costs a third of a plain token. Each copy claims 0.36, and none is right."""

    def look_up(state, *depths_and_records, **options):
        state.copy, state.copy_chances = ([0], [0.36]) if state.lane.tokens_left > 1 else ((), ())

    monkeypatch.setattr(DraftState, "look_up", look_up)
    machine = Machine(lambda rows: 16 + rows, lambda rows: 1000)
    priced, plain = (rate(World(machine, 0, 2, runs_ahead=runs_ahead), each, 8, 1024) for each in (Policy(), PLAIN))
    assert priced / plain > 0.995


@pytest.mark.parametrize(("host_ms", "expected"), [(2, 14), (15, 15)])
def test_a_run_is_no_quicker_than_the_device_or_the_targets_host(host_ms, expected):
    assert Prices([17, 17], [], 0, call_ms=1 + host_ms, host_ms=host_ms).plain_ms(1) == expected
