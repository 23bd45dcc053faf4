"""A service that keeps its connections and never answers. The limits here are far from both right and wrong times."""

import asyncio
from dataclasses import replace

import pytest

from draftlane import StructuredOutput
from tests.support.cluster import connect, content, eventually, freezable, requests_for, together, undisturbed


@pytest.mark.usefixtures("quick_polls")
async def test_every_call_to_a_replica_ends_when_it_is_known_lost(cluster, tiny, monkeypatch):
    monkeypatch.setattr("draftlane.rpc.clients._INFO_TIMEOUT", 0.5)
    sound = cluster.target(tiny)
    requests = [replace(each, structured_output=StructuredOutput(regex="[a-z]{50}")) for each in requests_for(8)]
    expected = await undisturbed(sound, requests)
    async with freezable(cluster.target(tiny)) as frozen, connect([frozen, sound]) as coordinator:
        frozen.thawed.clear()
        assert list(map(content, await asyncio.wait_for(together(coordinator, requests), 15))) == expected


async def test_streams_go_on_undrafted_past_a_frozen_drafter_under_the_fixed_policy(cluster, tiny):
    target = cluster.target(tiny)
    drafter = cluster.drafter(tiny)
    requests = requests_for(2, max_tokens=200)
    expected = await undisturbed(target, requests)
    async with freezable(drafter) as frozen, connect(target, frozen) as coordinator:
        running = asyncio.create_task(together(coordinator, requests))
        await eventually(lambda: len(drafter.requests) > 3)
        frozen.thawed.clear()
        passes = len(target.requests)
        await eventually(lambda: len(target.requests) > passes + 5, seconds=6)
        assert list(map(content, await running)) == expected
