"""A canary is judged on live traffic, and no reply shows it."""

import asyncio
import itertools
import json
import re
from dataclasses import replace

import pytest

from draftlane import DraftlaneError, Request
from draftlane.cli.canary import promote_if_better
from draftlane.coordinator import running
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.policy import PLAIN
from draftlane_testing.clock import simulate
from draftlane_testing.model import workload
from draftlane_testing.world import MACHINES, Machine, World
from tests.support.gateway import COMPLETIONS, run_beside, serving
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

PROMPTS = workload()
GPU = MACHINES["gpu"]
SLOW_GPU = Machine(GPU.pass_ms, lambda rows: 5 * GPU.drafter_pass_ms(rows))


class EngineAsGateway:
    def __init__(self, engine):
        self.engine = engine

    async def status(self):
        return self.engine.status()

    async def swap(self, names, share=1, seconds=None, model=None):
        await (
            self.engine.try_drafters(names, share, seconds or 1e9) if share < 1 else self.engine.swap_drafters(names)
        )
        return self.engine.status()


def under_traffic(old, new, act, streams=16):
    """Returns what `act(gateway)` returned or raised, and the last status. Every reply must equal plain decoding's."""
    world = replace(old, other_drafters={"new": new})
    replies = {}
    numbers = itertools.count()

    def request(number):
        return Request(PROMPTS.prompt(number % 64), max_tokens=96)

    async def stream(coordinator):
        for number in numbers:
            replies[number] = (await coordinator.generate(request(number))).token_ids

    async def run():
        async with running(
            engine := Engine(world.transport(), EngineOptions()), ["target"], ["drafter"]
        ) as coordinator:
            tasks = [asyncio.create_task(stream(coordinator)) for _ in range(streams)]
            await asyncio.sleep(1)
            (outcome,) = await asyncio.gather(act(EngineAsGateway(engine)), return_exceptions=True)
            await asyncio.sleep(1)
            assert all(task.cancel() for task in tasks)
            status = engine.status()
        async with world.connect(policy=PLAIN) as coordinator:
            plain = await asyncio.gather(*(coordinator.generate(request(number)) for number in range(64)))
        assert len(replies) > streams
        assert all(tokens == plain[number % 64].token_ids for number, tokens in replies.items())
        return outcome, status

    return simulate(run())


def gpu(acceptance, machine=GPU):
    return World(machine, acceptance, acceptance_spread=0.1)


def if_better(seconds=60, share=0.1):
    return lambda gateway: promote_if_better(gateway, ["new"], share, seconds)


def in_use(status):
    return [row["address"] for row in status["drafters"]], status["canary"]


@pytest.mark.parametrize(
    ("old", "new", "share"), [(gpu(0.6), gpu(0.8), 0.1), (gpu(0.1), gpu(0.7), 0.5), (gpu(0.7, SLOW_GPU), gpu(0.7), 0.5)]
)
def test_a_better_drafter_is_kept(old, new, share):
    outcome, status = under_traffic(replace(old), replace(new), if_better(share=share))
    assert in_use(status) == (["new"], None)
    found = outcome["promoted"]
    assert found["canary"]["time_saved"] > found["current"]["time_saved"]
    assert found["canary"]["acceptance"] == pytest.approx(new.acceptance, abs=0.1)


@pytest.mark.parametrize("new", [gpu(0.5), gpu(0.1), gpu(0.75, SLOW_GPU)], ids=["wrong", "useless", "slow"])
def test_a_worse_drafter_is_rejected(new):
    outcome, status = under_traffic(gpu(0.7), replace(new), if_better())
    assert isinstance(outcome, DraftlaneError)
    assert "is worse" in str(outcome)
    assert in_use(status) == (["drafter"], None)


def test_an_equal_drafter_is_undecided_at_the_deadline():
    outcome, status = under_traffic(gpu(0.7), gpu(0.7), if_better(8))
    assert "undecided after 8 s" in str(outcome)
    assert in_use(status) == (["drafter"], None)


def test_a_canary_gets_its_share_and_ends_by_itself():
    async def act(gateway):
        await gateway.swap(["new"], 0.25, 6)
        await asyncio.sleep(5.5)
        during = await gateway.status()
        await asyncio.sleep(1)
        return during["canary"]

    found, status = under_traffic(gpu(0.7), gpu(0.7), act)
    assert found["canary"]["lanes"] / (found["canary"]["lanes"] + found["current"]["lanes"]) == pytest.approx(
        0.25, abs=0.08
    )
    assert in_use(status) == (["drafter"], None)


async def test_the_command_over_real_sockets(cluster, tiny, unrelated):
    target = cluster.target(tiny)
    poor = cluster.drafter(unrelated)
    good = cluster.drafter(tiny)
    target.slow_down(0.01)
    body = {"max_tokens": 16, "temperature": 1, "seed": 1, "ignore_eos": True}

    async def stream():
        for number in itertools.count():
            reply = await gateway.post(COMPLETIONS, prompt=[65 + number % 8], **body)
            assert reply["choices"] == expected[number % 8]

    async with serving([target], [poor]) as gateway:
        expected = [
            (await gateway.post(COMPLETIONS, prompt=[65 + n], draft=False, **body))["choices"] for n in range(8)
        ]
        streams = [asyncio.create_task(stream()) for _ in range(2)]
        at = f"--gateway={gateway.url}"
        kept = await run_beside("swap-drafter", good.address, "--if-better", "--json", at)
        assert (kept.code, json.loads(kept.stdout)["promoted"]["verdict"]) == (0, "better")
        (await run_beside("swap-drafter", poor.address, "--if-better", at)).assert_clean_failure("worse", "stays")
        assert in_use(await gateway.status()) == ([good.address], None)

        shown = await run_beside("swap-drafter", poor.address, "--share=0.4", at)
        assert f"canary {poor.address}, with 40% of the lanes" in shown.stdout
        await gateway.status_until(lambda status: status["canary"]["verdict"] == "worse")
        for name in ("draftlane_canary_acceptance_ratio", "draftlane_canary_time_saved_ratio"):
            found = {each.labels["drafter"]: each.value for each in await gateway.samples() if each.name == name}
            assert found["current"] > found["canary"]
        names = {each.name for each in await gateway.samples() if "canary" in each.name}
        assert names == set(re.findall(r"draftlane_canary_\w+", (ROOT / "docs/operations.md").read_text()))
        poor.kill()
        await gateway.status_until(lambda status: not status["drafters"][1]["attached"])
        assert (await gateway.call("PUT", "/admin/drafters", json={"drafters": [poor.address]}))[0] == 409
        for drafter, share, code in ((good, 0.5, 400), (good, 0, 400), (poor, 1.5, 400), (poor, 0, 200)):
            asked = {"drafters": [drafter.address], "share": share}
            assert (await gateway.call("PUT", "/admin/drafters", json=asked))[0] == code
        assert in_use(await gateway.status()) == ([good.address], None)
        assert all(task.cancel() for task in streams)
