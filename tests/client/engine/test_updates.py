"""New weights through real services: no reply mixes two versions, and no replica serves an old one."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from draftlane import DraftlaneError, InvalidRequestError, Request
from draftlane.errors import FingerprintUnavailableError
from tests.support.adapters import POOL, save_adapter, save_next_version
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.models import load, some_tokens

pytestmark = pytest.mark.usefixtures("quick_polls")

REQUESTS = requests_for(4, 30)
LONG = Request(some_tokens(70), max_tokens=4, logits_digests=True, cache_salt="team")


@pytest.fixture
def start(cluster, tiny, tmp_path):
    return lambda **options: cluster.target(tiny, weights_folders=[str(tmp_path)], **options)


@pytest.fixture
def later(tmp_path, tiny):
    return save_next_version(tmp_path / "later", tiny)


def restart_on_first_weights(node):
    node.kill()
    node.model = load(node.folder, **node.options)
    node.start()


async def test_running_streams_finish_first_and_then_all_is_as_on_a_fresh_target(cluster, start, tiny, later):
    target = start(host_cache_bytes=2**22, cache_bytes=2**17)
    fresh = cluster.target(later)
    async with connect(target, cluster.drafter(tiny)) as coordinator:
        await coordinator.generate(LONG)
        old = (await coordinator.generate(LONG)).system_fingerprint
        resume = target.stall()
        calls = len(target.requests)
        running = asyncio.create_task(coordinator.generate(REQUESTS[0]))
        await eventually(lambda: len(target.requests) > calls)
        updating = asyncio.create_task(coordinator.update_weights(later))
        await asyncio.sleep(0.05)
        held = asyncio.create_task(together(coordinator, [LONG, *REQUESTS]))
        assert not updating.done()
        resume.set()
        assert [content(await running)] == await undisturbed(cluster.target(tiny), REQUESTS[:1])
        assert await updating == fresh.model.numerics_id != old
        replies = await held
        assert list(map(content, replies)) == await undisturbed(fresh, [LONG, *REQUESTS])
        assert replies[0].cached_tokens == 0
        assert all(each.drafted for each in replies[1:])
        with pytest.raises(FingerprintUnavailableError, match=fresh.model.numerics_id):
            await coordinator.generate(replace(LONG, system_fingerprint=old))
        await coordinator.generate(replace(LONG, system_fingerprint=fresh.model.numerics_id))


async def test_a_head_and_an_adapter_outlive_an_update(cluster, start, tiny, later, heads, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny)
    requests = [*REQUESTS[:2], replace(REQUESTS[2], model="a")]
    async with connect(cluster.target(later, **POOL), depth=0) as coordinator:
        await coordinator.load_adapter("a", adapter)
        expected = await together(coordinator, requests)
    head = cluster.head(heads["dflash"], tiny)
    async with connect(start(**POOL), head) as coordinator:
        await coordinator.load_adapter("a", adapter)
        await together(coordinator, requests)
        await coordinator.update_weights(later)
        replies = await together(coordinator, requests)
    assert list(map(content, replies)) == list(map(content, expected))
    assert [each.system_fingerprint for each in replies] == [each.system_fingerprint for each in expected]
    assert all(each.drafted for each in replies)
    identities = {hold.lane.adapter_digest for call in head.requests for hold in call.holds}
    assert len(identities - {""}) == 4  # so the head shares no page between versions either


async def test_a_refused_update_changes_nothing_and_keeps_the_cache(start, tiny, later, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    for file in tiny.iterdir():
        (linked / file.name).symlink_to(file)
    (later / "model.safetensors").write_bytes((later / "model.safetensors").read_bytes()[:-100])
    async with connect([start(), start()]) as coordinator:
        before = await coordinator.generate(LONG)
        for folder, cause in {later: "model.safetensors", tiny: "outside", linked: "outside"}.items():
            with pytest.raises(InvalidRequestError, match=cause):
                await coordinator.update_weights(folder)
        after = await coordinator.generate(LONG)
    assert (content(after), after.system_fingerprint) == (content(before), before.system_fingerprint)
    assert after.cached_tokens == 64


def fail_half_way(node, monkeypatch):
    """Until the returned list is emptied."""
    failing = [True]
    overwrite = node.model.backend.overwrite

    def overwrite_and_fail(*arguments, **options):
        overwrite(*arguments, **options)
        if failing:
            raise OSError("the volume has gone")

    monkeypatch.setattr(node.model.backend, "overwrite", overwrite_and_fail)
    return failing


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["half-way", "restart"])
async def test_a_replica_that_is_behind_gets_no_lanes_until_it_is_up_to_date(
    cluster, start, later, tmp_path, monkeypatch, fault
):
    good, bad = start(), start()
    expected = await undisturbed(cluster.target(later), REQUESTS)
    failing = fail_half_way(bad, monkeypatch) if fault == "half-way" else []
    async with connect([good, bad]) as coordinator:
        fingerprint = await coordinator.update_weights(later)
        shutil.move(later, tmp_path / "away")
        if fault == "restart":
            restart_on_first_weights(bad)
        failing.clear()
        for _ in range(3):
            assert list(map(content, await together(coordinator, REQUESTS))) == expected
        assert bad.service.model.numerics_id != fingerprint
        good.kill()
        shutil.move(tmp_path / "away", later)
        assert list(map(content, await together(coordinator, REQUESTS))) == expected


async def test_a_lone_target_that_fails_half_way_serves_nothing_until_an_update_succeeds(
    cluster, start, later, monkeypatch
):
    target = start()
    failing = fail_half_way(target, monkeypatch)
    async with connect(target, patience=0.5) as coordinator:
        with pytest.raises(DraftlaneError, match="half-way"):
            await coordinator.update_weights(later)
        with pytest.raises(DraftlaneError, match="half-way"):
            await coordinator.generate(LONG)
        failing.clear()
        await coordinator.update_weights(later)
        await eventually(lambda: coordinator._engine.load(None).is_ready)
        assert [content(await coordinator.generate(LONG))] == await undisturbed(cluster.target(later), [LONG])


async def test_a_new_coordinator_learns_of_an_update_from_the_replicas(cluster, start, later):
    first, second = start(), start()
    async with connect(first) as coordinator:
        fingerprint = await coordinator.update_weights(later)
    async with connect([second, first]) as coordinator:
        assert {each.system_fingerprint for each in await together(coordinator, REQUESTS)} == {fingerprint}
        await eventually(lambda: second.service.model.numerics_id == fingerprint)
