"""When drafting ahead is bought, over fake services and a fake clock."""

import re

import pytest

from benchmarks.simulated_pricing import rate
from draftlane import Policy
from draftlane.pricing.overlap import GuessChances, rank_candidates
from draftlane_testing.world import MACHINES, Machine, World
from tests.support.simulated import play

pytestmark = pytest.mark.slow

OWN_DEVICES = Machine(lambda rows: 20, lambda rows: 2)


def gain(streams, machine=OWN_DEVICES, acceptance=0.8, **settings):
    worlds = (World(machine, acceptance, drafts_ahead=True, names_runners_up=True, **settings) for _ in range(2))
    overlapped, sequential = (
        rate(w, Policy(overlap=mode), streams) for w, mode in zip(worlds, ("auto", "off"), strict=True)
    )
    return overlapped / sequential


def bet_share(rounds):
    return sum(bool(record["overlap"]) for record in rounds) / len(rounds)


def test_wagers_cover_every_ending_likeliest_first():
    candidates = rank_candidates([[0.9, 0.5], []], GuessChances())
    assert [(round(chance, 3), lane, accepted) for chance, lane, accepted in candidates[:4]] == [
        (0.7, 1, 0),
        (0.35, 0, 2),
        (0.16, 0, 1),
        (0.12, 1, 0),
    ]
    assert len(candidates) == 3 * 4


@pytest.mark.parametrize("streams", [1, 16])
def test_it_gains_where_the_drafter_has_a_device_of_its_own(streams):
    assert gain(streams, drafter_delay_ms=5) > 1.2


@pytest.mark.parametrize(
    ("streams", "settings"),
    [
        (1, {"drafter_delay_ms": 50}),
        (4, {"drafter_delay_ms": 20}),
        (8, {"round_trip_ms": 50}),
        (1, {"acceptance": 0.1}),
        (4, {"runners_up": (), "drafter_delay_ms": 15}),
        (1, {"machine": MACHINES["cpu"], "contention": 1}),
        (4, {"machine": MACHINES["cpu"], "contention": 1}),
    ],
    ids=lambda value: re.sub(r"Machine\(.*?\)", "another", str(value)),
)
def test_it_never_loses_much_where_it_cannot_gain_much(streams, settings):
    assert gain(streams, **settings) >= 0.99


@pytest.mark.parametrize("streams", [1, 4, 16])
def test_none_is_bought_on_one_device(streams):
    (rounds,), _ = play(World(MACHINES["cpu"], 0.8, 2, drafts_ahead=True, device_id="one"), [200] * streams)
    assert bet_share(rounds) == 0


def test_it_stops_when_passes_turn_out_to_be_slowed_and_resumes_after():
    world = World(OWN_DEVICES, 0.8, drafts_ahead=True)
    (rounds,), _ = play(
        world, [3900], each_round=lambda rounds: setattr(world, "contention", 1.0 * (50 < len(rounds) < 150))
    )
    assert bet_share(rounds[5:50]) > 0.9
    assert bet_share(rounds[70:150]) < 0.1
    assert bet_share(rounds[-100:]) > 0.9


def test_with_many_lanes_those_that_missed_are_drafted_for_while_the_rest_verify():
    (rounds,), _ = play(World(OWN_DEVICES, 0.8, 5, drafts_ahead=True), [300] * 16)
    full = [record for record in rounds[5:] if record["lanes"] == 16]
    assert sum(bool(record["hold"]) for record in full) < 0.2 * len(full)
    assert sum(record["tokens"] for record in full) > 2.5 * 16 * len(full)
