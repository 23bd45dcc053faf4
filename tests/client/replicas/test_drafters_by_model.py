"""With two models behind one gateway, each has its own drafters."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from draftlane import Policy
from tests.support.cluster import eventually
from tests.support.gateway import COMPLETIONS, run_beside, serving
from tests.support.models import byte_characters, save_model, save_tokenizer

pytestmark = pytest.mark.usefixtures("quick_polls")


@pytest.fixture(scope="module")
def permuted(tmp_path_factory):
    """Its tokenizer is not `tiny`'s, so no drafter fits both."""
    folder = save_model(tmp_path_factory.mktemp("permuted"))
    save_tokenizer(folder, byte_characters()[::-1])
    return folder


@asynccontextmanager
async def two_models(cluster, folders, drafters, **options):
    targets = [cluster.target(folder) for folder in folders]
    for target, name in zip(targets, "AB", strict=True):
        target.service.identity["served_model_name"] = name
    async with serving(targets, drafters, name=None, **options) as gateway:

        async def swap(drafter, **fields):
            body = {"drafters": [drafter.address] if drafter else [], **fields}
            return await gateway.call("PUT", "/admin/drafters", json=body)

        async def drafters_of(model):
            """Those that draft a few replies of this model's."""
            nodes = [node for node in cluster.nodes if node not in targets]
            for node in nodes:
                node.requests.clear()
            body = {"model": model, "prompt": "Hi", "max_tokens": 12, "ignore_eos": True, "n": 8}
            await gateway.post(COMPLETIONS, **body)
            return {
                node for node in nodes if any(hold.lane.request_id for call in node.requests for hold in call.holds)
            }

        yield SimpleNamespace(gateway=gateway, swap=swap, drafters_of=drafters_of)


async def test_a_quick_drafter_of_one_model_does_not_make_the_others_too_slow(cluster, tiny, permuted):
    slow = cluster.drafter(tiny)
    quick = cluster.drafter(permuted)
    slow.slow_down(0.03)
    async with two_models(cluster, [tiny, permuted], [slow, quick], policy=Policy()) as served:
        await served.gateway.status_until(lambda found: all(row.get("hold_ms") for row in found["drafters"]))
        await asyncio.sleep(0.3)
        rows = (await served.gateway.status())["drafters"]
    assert [row["reason"] for row in rows] == ["no request is running"] * 2
    assert [row["serves"] for row in rows] == [["A"], ["B"]]


async def test_only_its_own_models_lanes_take_part_in_a_canary(cluster, tiny, permuted):
    first = cluster.drafter(tiny)
    second = cluster.drafter(permuted)
    canary = cluster.drafter(tiny)
    async with two_models(cluster, [tiny, permuted], [first, second]) as served:
        assert (await served.swap(canary, share=0.99))[0] == 200
        assert await served.drafters_of("B") == {second}
        found = (await served.gateway.status())["canary"]
        assert (found["model"], found["current"]["lanes"], found["canary"]["lanes"]) == ("A", 0, 0)
        assert canary in await served.drafters_of("A")


async def test_a_swap_that_names_no_model_changes_those_that_the_new_drafter_fits(cluster, tiny, permuted):
    first = cluster.drafter(tiny)
    second = cluster.drafter(permuted)
    new = cluster.drafter(tiny)
    async with two_models(cluster, [tiny, permuted], [first, second]) as served:
        assert (await served.swap(new))[0] == 200
        assert [await served.drafters_of(model) for model in "AB"] == [{new}, {second}]
        await eventually(lambda: first.is_empty)
        status, refusal = await served.swap(None)
        assert (status, "must name one of them: A, B" in refusal["error"]["message"]) == (400, True)
        assert [(await served.swap(new, model=model))[0] for model in "BC"] == [409, 404]
        assert (await served.swap(None, model="B"))[0] == 200
        assert [await served.drafters_of(model) for model in "AB"] == [{new}, set()]


async def test_one_drafter_serves_two_models_with_a_record_for_each_until_one_is_swapped(cluster, tiny, unrelated):
    shared = cluster.drafter(tiny)
    new = cluster.drafter(unrelated)
    async with two_models(cluster, [tiny, unrelated], [shared]) as served:
        assert [await served.drafters_of(model) for model in "AB"] == [{shared}, {shared}]
        rows = [served.gateway.admission.engine.status(model)["drafters"][0] for model in "AB"]
        assert [round(row["drafts_accepted"] / row["drafts_made"]) for row in rows] == [1, 0]
        done = await run_beside("swap-drafter", new.address, "--model=B", f"--gateway={served.gateway.url}")
        assert (done.code, "drafts for B" in done.stdout) == (0, True)
        assert [await served.drafters_of(model) for model in "AB"] == [{shared}, {new}]
