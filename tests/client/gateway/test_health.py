"""Health, status and metrics, as services come, go and stall."""

import asyncio
import re

import pytest

from draftlane import Policy
from tests.support.cluster import eventually
from tests.support.command import unused_address
from tests.support.gateway import COMPLETIONS, bearing, serving
from tests.support.models import byte_characters, save_model, save_tokenizer
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("quick_polls")

BODY = {"prompt": "Hi", "max_tokens": 300, "ignore_eos": True, "seed": 1}


async def test_it_starts_with_no_target_and_is_ready_only_while_it_has_one(cluster, tiny):
    address = unused_address()
    async with serving([address], [unused_address()], name=None, patience=0.1) as gateway:
        assert "unreachable" in (await gateway.health_until(503))["reason"]
        assert (await gateway.call("GET", "/live"))[0] == 200
        assert (await gateway.call("GET", "/v1/models"))[1]["data"] == []
        status, reply = await gateway.call("POST", COMPLETIONS, json=BODY | {"stream": True})
        assert (status, reply["error"]["code"]) == (503, "target_unavailable")
        target = cluster.target(tiny, listen=address)
        await gateway.health_until(200)
        assert (await gateway.post(COMPLETIONS, **BODY, model=str(tiny)))["model"] == str(tiny)
        target.kill()
        await gateway.health_until(503)


async def test_a_stalled_target_makes_it_unready_and_a_stalled_drafter_does_not(cluster, tiny, monkeypatch):
    monkeypatch.setattr("draftlane.replicas.drafter.HOLD_TIMEOUT", 0.1)
    target, drafter = (start(tiny, server={"stall_seconds": 0.2}) for start in (cluster.target, cluster.drafter))
    async with serving([target], [drafter]) as gateway:
        expected = (await gateway.post(COMPLETIONS, **BODY))["choices"]
        resume_drafter = drafter.stall()
        assert (await gateway.post(COMPLETIONS, **BODY))["choices"] == expected
        assert (await gateway.status_until(lambda status: "stalled" in status["drafters"][0]["reason"]))["ready"]

        resume_target = target.stall()
        waiting = asyncio.create_task(gateway.post(COMPLETIONS, **BODY))
        assert "stalled" in (await gateway.health_until(503))["reason"]
        resume_target.set(), resume_drafter.set()
        assert (await waiting)["choices"] == expected


async def test_when_the_numerics_change_a_whole_reply_starts_again_and_a_stream_says_so(cluster, tiny):
    target = cluster.target(tiny)
    target.slow_down(0.02)
    async with serving([target]) as gateway:
        calls = asyncio.gather(gateway.post(COMPLETIONS, **BODY, n=2), gateway.events(COMPLETIONS, **BODY))
        await eventually(lambda: len(target.requests) > 5)
        target.kill()
        successor = cluster.target(tiny, listen=target.address, cache_dtype="fp32")
        whole, events = await calls
        assert whole["system_fingerprint"] == successor.model.numerics_id
        assert whole["choices"] == (await gateway.post(COMPLETIONS, **BODY, n=2))["choices"]
    assert events[0]["system_fingerprint"] == target.model.numerics_id
    assert events[-1]["error"]["code"] == "target_replaced"


async def test_a_drafter_that_is_not_used_says_why(cluster, tiny, tmp_path):
    save_tokenizer(save_model(tmp_path), byte_characters()[::-1])
    target = cluster.target(tiny)
    good = cluster.drafter(tiny)
    wrong = cluster.drafter(tmp_path)
    good.slow_down(0.05)  # a hold of depth 1 saves one round, which is shorter than this even on busy cores
    policy = Policy("priced", 1)
    async with serving([target], [good, wrong, unused_address()], policy=policy, keys={"k": "a"}) as gateway:
        gateway.http.headers.update(bearing("k"))
        idle = [row["reason"] for row in (await gateway.status())["drafters"]]
        assert [a in b for a, b in zip(("no request", "tokenizer", "unreachable"), idle, strict=True)] == [True] * 3
        async with gateway.kept_busy(**BODY, n=8):
            await gateway.status_until(lambda status: "more time than" in (status["drafters"][0]["reason"] or ""))
        assert await gateway.metric("draftlane_drafter_hold_price_seconds") > 0.02
        assert await gateway.metric("draftlane_drafter_attached") == 1
        names = {
            re.sub("_(bucket|sum|count)$", "", s.name) for s in await gateway.samples() if "model_name" in s.labels
        }
    manual = (ROOT / "docs/operations.md").read_text()
    assert names == set(re.findall(r"`((?:vllm:(?!lora_)|draftlane_(?!service_|canary_|candidate_))\w+)`", manual))


async def test_a_new_drafter_at_the_same_address_is_taken_up_while_idle(cluster, tiny, similar):
    drafter = cluster.drafter(tiny)
    async with serving([cluster.target(tiny)], [drafter]) as gateway:
        drafter.kill()
        cluster.drafter(similar, listen=drafter.address)
        await gateway.status_until(lambda status: status["drafters"][0].get("model") == str(similar))
        assert (await gateway.post(COMPLETIONS, **BODY))["usage"]["drafts"]["accepted"]


async def test_metrics_add_up_to_the_replies(cluster, tiny, similar):
    target = cluster.target(tiny, cache_bytes=30 * 8192)
    async with serving([target], [cluster.drafter(similar)], name='a "b"') as gateway:
        target.slow_down(0.002)
        running = asyncio.create_task(gateway.post(COMPLETIONS, **BODY, n=3))
        await gateway.status_until(lambda status: status["running"] == 3)
        assert 0 < await gateway.metric("vllm:kv_cache_usage_perc") <= 1
        drafts = (await running)["usage"]["drafts"]
        await gateway.status_until(lambda status: status["targets"][0]["free_pages"] == 30)
        expected = {
            **{"vllm:num_requests_running": 0, "vllm:num_requests_waiting": 0, "vllm:kv_cache_usage_perc": 0},
            **{"vllm:generation_tokens_total": 900, "vllm:prompt_tokens_total": 6, "vllm:request_success_total": 3},
            "vllm:spec_decode_num_draft_tokens_total": drafts["drafted"],
            "vllm:spec_decode_num_accepted_tokens_total": drafts["accepted"],
            "vllm:inter_token_latency_seconds_count": drafts["rounds"] - 3,
            **{"vllm:time_to_first_token_seconds_count": 3, "vllm:e2e_request_latency_seconds_count": 3},
        }
        assert {name: await gateway.metric(name) for name in expected} == expected
        for name in ("vllm:num_preemptions_total", "draftlane_holds_kept_total", "draftlane_network_seconds_total"):
            assert await gateway.metric(name) > 0
        labels = {s.labels.get("model_name") for s in await gateway.samples() if not s.name.startswith("process_")}
        assert labels == {'a "b"'}
