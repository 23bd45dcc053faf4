"""Pricing a head's features, with the real coordinator on a fake clock."""

import asyncio

import pytest

from benchmarks.simulated_heads import machine
from draftlane import Policy, Request
from draftlane.pricing.features import FeatureCosts, rows_to_recompute
from draftlane.protocol import Timing
from draftlane_testing.clock import simulate
from draftlane_testing.head import HeadWorld
from draftlane_testing.world import MACHINES, Machine

pytestmark = pytest.mark.slow

CPU = Machine(MACHINES["cpu"].pass_ms, lambda rows: 8 + 0.3 * rows)


def test_features_are_taken_out_of_a_pass_and_learnt_as_a_share_of_it():
    costs = FeatureCosts()
    step = Timing(total_ms=14, queue_ms=0, compute_ms=10, device_ms=8, features_ms=1)
    assert costs.take_out(step, 1, rows=100, has_prompt_rows=True) == Timing(10, 0, 9, 8)
    assert (costs.share, costs.row_ms, costs.idle_rounds) == (0, 0.04, 16)
    for _ in range(3):
        costs.take_out(step, 1, rows=1, has_prompt_rows=False)
    assert (costs.share, costs.row_ms, costs.idle_rounds) == (0.4, 0.04, 1)


@pytest.mark.parametrize(
    ("pass_ms", "missing", "gain_ms", "expected"),
    [
        ([10] * 201 + [30] * 56, 1000, 101, 128),  # rows are spare up to the step, so only catching up costs
        ([10] * 201 + [30] * 56, 1000, 99, 0),
        (range(10, 267), 100, 111, 16),  # none is spare, and each costs 1 ms
        (range(10, 267), 100, 109, 0),
        (range(10, 267), 5, 100, 5),
        ([10] * 5, 100, 1e9, 0),
    ],
)
def test_recomputing_must_repay_all_that_is_missing(pass_ms, missing, gain_ms, expected):
    assert rows_to_recompute(pass_ms, 4, least=16, missing=missing, catch_up_ms=0.1, gain_ms=gain_ms) == expected


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize(
    ("world", "prompt_tokens"),
    [
        (lambda: HeadWorld(CPU, 0.02, fusion_share=0.03), 64),
        (lambda: HeadWorld(machine(6), 0.02, round_trip_ms=1, runs_ahead=True, ms_a_mib=(3, 3)), 4096),
        (lambda: HeadWorld(machine(6), 0.8, round_trip_ms=1, runs_ahead=True, fusion_share=5), 64),
        (
            lambda: HeadWorld(machine(6), 0.8, round_trip_ms=1, runs_ahead=True, ms_a_mib=(84, 84), gap_acceptance=0),
            4096,
        ),
    ],
    ids=["useless on a CPU", "useless on a GPU", "costly to fuse", "100 Mbit/s"],
)
def test_after_its_first_try_a_head_that_does_not_pay_is_hardly_fed(world, prompt_tokens, streams):
    async def later_seconds(world, policy):
        async with world.connect(policy=policy) as coordinator:
            ends = []
            for lap in range(4):
                prompts = [[lap * streams + number] * prompt_tokens for number in range(streams)]
                await asyncio.gather(
                    *(coordinator.generate(Request(p, max_tokens=400, ignore_eos=True)) for p in prompts)
                )
                ends.append(asyncio.get_running_loop().time())
            return ends[-1] - ends[0]

    plain = simulate(later_seconds(world(), Policy("fixed", 0)))
    assert plain / simulate(later_seconds(drafted := world(), Policy())) > 0.99
    assert 0 < sum(bool(window.fusion_digest) for window in drafted.windows) < 0.1 * 4 * 400 * streams


@pytest.mark.parametrize(
    ("costs", "gap_acceptance", "prompt_tokens", "recomputes"),
    [(machine(25), 0.3, 2000, True), (machine(25), 0.8, 2000, False), (CPU, 0.6, 3000, False), (CPU, 0.2, 100, True)],
)
def test_after_a_swap_missing_features_are_recomputed_only_where_that_pays(
    costs, gap_acceptance, prompt_tokens, recomputes
):
    world = HeadWorld(costs, 0.8, round_trip_ms=1, gap_acceptance=gap_acceptance)

    async def swap_in_the_middle():
        async with world.connect() as coordinator:
            await coordinator.swap_drafter(None)
            reply = asyncio.create_task(
                coordinator.generate(Request([1] * prompt_tokens, max_tokens=700, ignore_eos=True))
            )
            while not any(window.sample for window in world.windows if window.entry.end >= prompt_tokens):
                await asyncio.sleep(0.1)
            await coordinator.swap_drafter("drafter")
            return await reply

    assert simulate(swap_in_the_middle()).accepted > 200
    recomputed = sum(len(window.recompute) for window in world.windows)
    assert recomputed >= 0.9 * prompt_tokens if recomputes else recomputed < 0.1 * prompt_tokens


def test_a_head_that_did_not_pay_under_load_is_fed_again_from_the_first_row_of_a_prompt_once_the_load_falls():
    world = HeadWorld(CPU, 0.6, gap_acceptance=0.0)

    async def crowd_then_one():
        async with world.connect() as coordinator:
            requests = [Request([first] * 40, max_tokens=200, ignore_eos=True) for first in range(42)]
            await coordinator.generate(requests[0])
            crowd = await asyncio.gather(*map(coordinator.generate, requests[1:-1]))
            world.windows.clear()
            return sum(reply.drafted for reply in crowd), await coordinator.generate(requests[-1])

    drafted_in_crowd, last = simulate(crowd_then_one())
    assert drafted_in_crowd < 0.05 * 40 * 200
    assert (bool(world.windows[0].fusion_digest), last.accepted > 80) == (True, True)
