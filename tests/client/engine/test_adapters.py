"""Adapters through real services: the same bits however a reply is made, and nothing shared between two."""

import asyncio
import shutil
import threading
from dataclasses import replace

import pytest

from draftlane import InvalidRequestError, Question, Request
from draftlane.errors import ModelNotFoundError
from draftlane.replicas.drafter_record import DrafterRecord
from draftlane_target import adapters as target_adapters
from tests.support.adapters import POOL, layers_of, save_adapter
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.models import load, some_tokens

LONG = Request(some_tokens(70), max_tokens=8, ignore_eos=True, logits_digests=True, cache_salt="team")


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny):
    layers = layers_of(load(tiny, **POOL))
    return [save_adapter(tmp_path_factory.mktemp("adapter"), layers, seed, size=0.04) for seed in range(16)]


async def load_all(coordinator, folders):
    return [await coordinator.load_adapter(f"a{index}", folder) for index, folder in enumerate(folders)]


def spread_over(count, requests):
    return [replace(each, model=f"a{index % count}") for index, each in enumerate(requests)]


async def one_by_one(cluster, tiny, folders, requests):
    async with connect(cluster.target(tiny, **POOL), depth=0) as coordinator:
        await load_all(coordinator, folders)
        return [content(await coordinator.generate(each)) for each in requests]


@pytest.mark.parametrize("way", ["plain", "ahead", "model", "head"])
async def test_sixteen_adapters_and_the_base_share_passes_and_keep_their_bits(
    cluster, tiny, similar, heads, folders, way
):
    base = requests_for(2, 12, logprobs=1)
    adapted = spread_over(16, requests_for(16, 12, logprobs=1))
    target = cluster.target(tiny, runs_ahead=way == "ahead", **POOL)
    drafter = {"model": lambda: cluster.drafter(similar), "head": lambda: cluster.head(heads["eagle3"], tiny)}
    widths = []
    stage = target.model.runner.stage
    target.model.runner.stage = lambda spans: widths.append(len({span.adapter for span in spans})) or stage(spans)
    async with connect(target, drafter[way]() if way in drafter else None) as coordinator:
        fingerprints = await load_all(coordinator, folders)
        await together(coordinator, [replace(each, max_tokens=1) for each in adapted])
        replies = await together(coordinator, [*adapted, *base])
    plain = await undisturbed(cluster.target(tiny), base)
    assert list(map(content, replies)) == [*await one_by_one(cluster, tiny, folders, adapted), *plain]
    assert [each.system_fingerprint for each in replies] == [*fingerprints, *[target.model.numerics_id] * 2]
    assert len({*fingerprints, target.model.numerics_id}) == 17
    assert replies[0].logits_digests[0] != replies[-2].logits_digests[0]
    assert max(widths) > 8
    assert all(each.drafted for each in replies) or way not in drafter
    assert any(each.accepted for each in replies[:16]) or way != "model"


async def test_a_prefix_is_shared_only_within_one_version_of_one_adapter(cluster, tiny, folders, tmp_path):
    async with connect(cluster.target(tiny, host_cache_bytes=2**22, **POOL)) as coordinator:

        async def twice(model):
            first, again = [await coordinator.generate(replace(LONG, model=model)) for _ in range(2)]
            assert (content(again), again.cached_tokens) == (content(first), 64)
            return first

        await load_all(coordinator, folders[:2])
        replies = [await twice(model) for model in (None, "a0", "a1")]
        await coordinator.load_adapter("a0", folders[2])
        replies.append(await twice("a0"))
        assert [each.cached_tokens for each in replies] == [0] * 4
        assert len({each.logits_digests[0] for each in replies}) == 4
        await coordinator.load_adapter("copy", shutil.copytree(folders[1], tmp_path / "copy"))
        copied = await twice("copy")
        assert (copied.system_fingerprint, copied.cached_tokens) == (replies[2].system_fingerprint, 64)


@pytest.mark.usefixtures("patient_reads")
async def test_a_disk_cache_keeps_adapters_apart_too(cluster, tiny, folders, tmp_path):
    first, second = (cluster.target(tiny, disk_cache=str(tmp_path), **POOL) for _ in range(2))
    async with connect(first) as coordinator:
        await load_all(coordinator, folders[:1])
        computed = await coordinator.generate(replace(LONG, model="a0"))
        await eventually(lambda: first.service.keeper.disk.num_written >= 4)
    async with connect(second) as coordinator:
        await load_all(coordinator, folders[:2])
        replies = [await coordinator.generate(replace(LONG, model=model)) for model in (None, "a1", "a0")]
    assert ([each.cached_tokens for each in replies], content(replies[2])) == ([0, 0, 64], content(computed))


@pytest.mark.usefixtures("quick_polls")
@pytest.mark.parametrize("fault", ["restart", "failover"])
async def test_a_stream_keeps_its_version_through_a_fault_though_its_name_and_files_are_gone(
    cluster, tiny, folders, tmp_path, fault
):
    (request,) = spread_over(1, requests_for(1, 60))
    targets = [cluster.target(tiny, **POOL) for _ in range(1 + (fault == "failover"))]
    for target in targets:
        target.slow_down(0.005)
    async with connect(targets) as coordinator:
        await coordinator.load_adapter("a0", shutil.copytree(folders[0], tmp_path / "own"))
        running = asyncio.create_task(coordinator.generate(request))
        await eventually(lambda: sum(len(each.requests) for each in targets) > 5)
        serving = max(targets, key=lambda each: len(each.requests))
        resume = serving.stall()
        shutil.rmtree(tmp_path / "own")
        coordinator.unload_adapter("a0")
        with pytest.raises(ModelNotFoundError):
            await coordinator.generate(request)
        resume.set()
        assert not running.done()
        serving.restart() if fault == "restart" else serving.kill()
        assert [content(await running)] == await one_by_one(cluster, tiny, folders[:1], [request])


async def test_more_adapters_than_fit_take_turns_within_the_memory(cluster, tiny, folders):
    requests = spread_over(8, requests_for(16, 10))
    target = cluster.target(tiny, adapter_bytes=2**17)
    async with connect(target) as coordinator:
        await load_all(coordinator, folders[:8])
        assert list(map(content, await together(coordinator, requests))) == await one_by_one(
            cluster, tiny, folders[:8], requests
        )
    held = target.service.adapters
    one = (folders[0] / "adapter_model.safetensors").stat().st_size
    assert 0 < held.used_bytes <= held.total_bytes < 2**17 < 5 * one


async def test_an_adapter_that_is_loading_stalls_no_other_stream(cluster, tiny, folders, monkeypatch):
    is_reading = threading.Event()
    may_go_on = threading.Event()
    read = target_adapters.read_adapter

    def read_slowly(*arguments):
        is_reading.set()
        assert may_go_on.wait(60)
        return read(*arguments)

    first, second = spread_over(2, requests_for(2, 10))
    async with connect(cluster.target(tiny, **POOL)) as coordinator:
        await load_all(coordinator, folders[:2])
        await coordinator.generate(first)
        monkeypatch.setattr(target_adapters, "read_adapter", read_slowly)
        waiting = asyncio.create_task(coordinator.generate(second))
        await eventually(is_reading.is_set)
        await together(coordinator, [first, *requests_for(1)])
        assert not waiting.done()
        may_go_on.set()
        assert len((await waiting).token_ids) == 10


async def test_a_refused_adapter_leaves_the_one_of_its_name(cluster, tiny, folders, tmp_path):
    async with connect(cluster.target(tiny, adapter_bytes=2**17)) as coordinator:
        (fingerprint,) = await load_all(coordinator, folders[:1])
        refused = {
            "use_dora": save_adapter(tmp_path / "dora", tiny, use_dora=True),
            "--lora-memory has room for": save_adapter(tmp_path / "large", tiny, rank=64),
            "there is no adapter_config.json": tmp_path,
        }
        for cause, folder in refused.items():
            with pytest.raises(InvalidRequestError, match=cause):
                await coordinator.load_adapter("a0", folder)
        with pytest.raises(InvalidRequestError, match="is the name of a model"):
            await coordinator.load_adapter(str(tiny), folders[0])
        assert (await coordinator.generate(replace(LONG, model="a0"))).system_fingerprint == fingerprint
    async with connect(cluster.target(tiny)) as coordinator:
        with pytest.raises(InvalidRequestError, match="--enable-lora"):
            await load_all(coordinator, folders[:1])


async def test_a_decision_is_the_adapters_own(cluster, tiny, folders):
    question = Question("Which?", ["a", "b"])
    async with connect(cluster.target(tiny, **POOL)) as coordinator:
        await load_all(coordinator, folders[:2])
        found = [await coordinator.decide("x" * 50, [question], model=each) for each in (None, "a0", "a1", "a0")]
    assert found[1] == found[3]
    assert len(set(map(repr, found))) == 3


async def test_an_adapter_that_drafts_badly_leaves_the_others_acceptance_alone(
    cluster, tiny, folders, tmp_path, monkeypatch
):
    records = {}
    chances_for = DrafterRecord.chances_for

    def noting(record, lane, **traits):
        chances = chances_for(record, lane, **traits)
        records.setdefault(lane.request.model, set()).add(id(chances))
        return chances

    monkeypatch.setattr(DrafterRecord, "chances_for", noting)
    (request,) = requests_for(1)
    async with connect(cluster.target(tiny, **POOL), cluster.drafter(tiny)) as coordinator:
        await coordinator.load_adapter("far", save_adapter(tmp_path, tiny, size=1))
        await load_all(coordinator, folders[:1])
        base, near, far = await together(coordinator, [replace(request, model=each) for each in (None, "a0", "far")])
    assert base.accepted >= near.accepted > far.accepted
    assert len(set.union(*records.values())) == len(records) == 3
