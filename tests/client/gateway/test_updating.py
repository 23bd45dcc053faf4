"""The routes for adapters, new weights and token ids."""

import asyncio
import math

import pytest

from draftlane.gateway.key_policy import KeyPolicy
from draftlane.gateway.options import ApiOptions
from tests.support.adapters import POOL, save_adapter, save_next_version
from tests.support.cluster import eventually
from tests.support.command import run
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, Client, bearing, run_beside, serving

GENERATE = "/inference/v1/generate"
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
ADMIN_ROUTES = LOAD, UNLOAD, "/load_lora_adapter", "/pause", "/resume", "/update_weights", "/reset_prefix_cache"
SHORT = {"prompt": "x" * 40, "max_tokens": 4, "temperature": 0, "user": "one"}


@pytest.fixture
def api(tmp_path):
    return ApiOptions(adapter_folders=[str(tmp_path)], weights_folders=[str(tmp_path)])


@pytest.fixture
def target(cluster, tiny, tmp_path):
    return cluster.target(tiny, weights_folders=[str(tmp_path)], **POOL)


async def refusal(gateway, path, key="", **body):
    status, reply = await gateway.call("POST", path, json=body, headers=bearing(key) if key else {})
    return status, reply["error"]["code"] if "error" in reply else None


async def test_an_adapter_is_loaded_listed_chosen_replaced_and_unloaded(target, tiny, api, tmp_path):
    first, second = (str(save_adapter(tmp_path / str(seed), tiny, seed)) for seed in range(2))
    async with serving([target], api=api) as gateway, gateway.openai() as client:
        loaded = await gateway.post(LOAD, lora_name="sql", lora_path=first)
        assert [(each.id, each.parent) async for each in client.models.list()] == [("tiny", None), ("sql", "tiny")]
        reply = await client.chat.completions.create(model="sql", messages=HELLO, max_tokens=2)
        assert (reply.model, reply.system_fingerprint) == ("sql", loaded["system_fingerprint"])
        assert (await gateway.post(MESSAGES, model="sql", messages=HELLO, max_tokens=2))["model"] == "sql"
        assert (await gateway.post(RESPONSES, model="sql", input="Hi", max_output_tokens=16))["model"] == "sql"
        assert (await gateway.post("/tokenize", model="sql", prompt="ab"))["tokens"] == [97, 98]
        (row,) = (await gateway.status())["adapters"]
        assert (row["name"], row["parent"], row["digest"][:20]) == ("sql", "tiny", loaded["system_fingerprint"][-20:])
        base = await gateway.post(COMPLETIONS, **SHORT)
        assert (base["model"], base["system_fingerprint"]) == ("tiny", target.model.numerics_id)

        assert await refusal(gateway, LOAD, lora_name="sql", lora_path=second) == (400, None)
        replaced = await gateway.post("/load_lora_adapter", lora_name="sql", lora_path=second)
        pinned = SHORT | {"model": "sql", "system_fingerprint": loaded["system_fingerprint"]}
        assert replaced != loaded
        assert await refusal(gateway, COMPLETIONS, **pinned) == (412, "fingerprint_unavailable")
        assert await gateway.post(LOAD, lora_name="sql", lora_path=first, load_inplace=True) == loaded
        await gateway.post(COMPLETIONS, **pinned)

        await gateway.post(UNLOAD, lora_name="sql")
        assert await refusal(gateway, COMPLETIONS, **pinned) == (404, "model_not_found")
        assert await refusal(gateway, UNLOAD, lora_name="sql") == (404, "model_not_found")


async def test_the_metric_names_the_adapters_that_have_requests(target, tiny, api, tmp_path):
    async def labels():
        return next(each.labels for each in await gateway.samples() if each.name == "vllm:lora_requests_info")

    async with serving([target], api=api) as gateway:
        await gateway.post(LOAD, lora_name='a"b', lora_path=str(save_adapter(tmp_path, tiny)))
        await gateway.post(COMPLETIONS, **SHORT, model='a"b')
        assert ((await labels())["running_lora_adapters"], int((await labels())["max_lora"]) > 100) == ("", True)
        resume = target.stall()
        calls = len(target.requests)
        running = asyncio.create_task(gateway.post(COMPLETIONS, **SHORT, model='a"b'))
        await eventually(lambda: len(target.requests) > calls)
        assert (await labels())["running_lora_adapters"] == 'a"b'
        resume.set()
        await running


async def test_the_routes_are_off_by_default_and_need_the_admin_key(target, api):
    keys = {"keys": {"user": "team"}, "admin_key": "admin"}
    async with serving([target], **keys) as gateway:
        assert {await refusal(gateway, path, "admin") for path in ADMIN_ROUTES} == {(403, "route_off")}
    async with serving([target], api=api, **keys) as gateway:
        assert {await refusal(gateway, path, "user") for path in ADMIN_ROUTES} == {(401, "invalid_api_key")}
        assert await refusal(gateway, GENERATE, token_ids=[1]) == (401, "invalid_api_key")


async def test_no_path_leaves_the_operators_folders(target, tiny, tmp_path):
    allowed = tmp_path / "allowed"
    outside = save_adapter(tmp_path / "allowed-not", tiny)
    (allowed / "files").mkdir(parents=True)
    (allowed / "link").symlink_to(outside)
    for file in outside.iterdir():
        (allowed / "files" / file.name).symlink_to(file)
    paths = [str(outside), f"{allowed}/../allowed-not", f"{allowed}/link", "team/on-the-hub", "/no/such/folder"]
    async with serving([target], api=ApiOptions(adapter_folders=[str(allowed)], weights_folders=[str(allowed)])) as at:
        calls = [(LOAD, {"lora_name": "a", "lora_path": path}) for path in (*paths, f"{allowed}/files")]
        for route, body in [*calls, *(("/update_weights", {"weight_dir": path}) for path in paths)]:
            status, reply = await at.call("POST", route, json=body)
            assert (status, "is outside the folders of" in reply["error"]["message"]) == (400, True), body
        assert await refusal(at, LOAD, lora_name="a", lora_path=f"{allowed}/\0") == (400, None)
        assert await refusal(at, LOAD, lora_name="a", lora_path=f"{allowed}/later") == (404, "file_not_found")


async def test_a_key_uses_and_sees_only_the_adapters_that_its_policy_names(target, tiny, api, tmp_path):
    policies = {"a": KeyPolicy(models=["sql"]), "b": KeyPolicy(models=["tiny"])}
    async with serving([target], api=api, keys={"a": "a", "b": "b"}, admin_key="admin", policies=policies) as gateway:
        path = str(save_adapter(tmp_path, tiny))
        assert await refusal(gateway, LOAD, "admin", lora_name="sql", lora_path=path) == (200, None)
        for key, own, other in (("a", "sql", "tiny"), ("b", "tiny", "sql")):
            _, listed = await gateway.call("GET", "/v1/models", headers=bearing(key))
            assert [each["id"] for each in listed["data"]] == [own]
            assert await refusal(gateway, COMPLETIONS, key, **SHORT, model=other) == (403, "model_not_allowed")
            for named in ({"model": own}, {}):
                assert (await gateway.call("POST", COMPLETIONS, json=SHORT | named, headers=bearing(key)))[1][
                    "model"
                ] == own


async def test_a_pause_waits_for_streams_and_holds_new_requests_until_the_resume(target, tiny, api, tmp_path):
    later = save_next_version(tmp_path / "later", tiny)
    async with serving([target], api=api) as gateway:
        resume = target.stall()
        running = asyncio.create_task(gateway.post(COMPLETIONS, **SHORT))
        await eventually(lambda: target.requests)
        pausing = asyncio.create_task(gateway.post("/pause?mode=keep&clear_cache=false"))
        await eventually(lambda: gateway.admission.engine.is_paused)
        held = asyncio.create_task(gateway.post(COMPLETIONS, **SHORT))
        assert await gateway.call("GET", "/is_paused") == (200, {"is_paused": True})
        assert ((await gateway.status())["paused"], pausing.done()) == (True, False)
        resume.set()
        await pausing
        updated = await gateway.post("/update_weights", weight_dir=str(later))
        assert ((await gateway.call("GET", "/health"))[0], held.done()) == (200, False)
        await gateway.post("/resume")
        assert (await running)["system_fingerprint"] != (await held)["system_fingerprint"]
        assert (await held)["system_fingerprint"] == updated["system_fingerprint"]


async def test_a_reset_forgets_the_cached_prefixes(target, api):
    async def cached():
        return (await gateway.post(COMPLETIONS, **SHORT))["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with serving([target], api=api) as gateway:
        assert [await cached(), await cached()] == [0, 32]
        await gateway.post("/reset_prefix_cache")
        assert [await cached(), await cached()] == [0, 32]


async def test_token_ids_go_in_and_out_as_in_a_completion(target):
    sampling = {"max_tokens": 6, "temperature": 0.7, "seed": 3, "logprobs": 1, "n": 2, "ignore_eos": True}
    async with serving([target]) as gateway:
        expected = (await gateway.post(COMPLETIONS, prompt=[5, 6, 7], return_token_ids=True, **sampling))["choices"]
        found = (await gateway.post(GENERATE, model="tiny", token_ids=[5, 6, 7], sampling_params=sampling))["choices"]
        assert await refusal(gateway, GENERATE, token_ids=[999]) == (400, None)
        assert await refusal(gateway, GENERATE, token_ids=[1], sampling_params=[1]) == (400, None)
    for ours, theirs in zip(found, expected, strict=True):
        entries = ours["logprobs"]["content"]
        assert (ours["token_ids"], ours["finish_reason"]) == (theirs["token_ids"], "length")
        assert [each["logprob"] for each in entries] == theirs["logprobs"]["token_logprobs"]
        assert [each["token"] for each in entries] == [f"token_id:{token}" for token in ours["token_ids"]]


async def test_processed_log_probabilities_are_those_of_the_draw_whether_drafted_or_not(cluster, target, similar):
    body = {"messages": HELLO, "max_tokens": 20, "temperature": 0.7, "top_k": 2, "seed": 1, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 3}
    async with serving([target], [cluster.drafter(similar)], api=ApiOptions(processed_logprobs=True)) as gateway:
        drafted, plain = [await gateway.post(CHAT, **body, draft=each) for each in (True, False)]
    assert drafted["usage"]["drafts"]["accepted"]
    assert drafted["choices"] == plain["choices"]
    for entry in plain["choices"][0]["logprobs"]["content"]:
        top = [each["logprob"] for each in entry["top_logprobs"]]
        assert (entry["logprob"] in top[:2], top[2:]) == (True, [-9999.0])
        assert sum(map(math.exp, top)) == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
async def test_the_command_needs_no_flag_but_the_modules(daemon, tiny, tmp_path):
    modules = [f"--lora-modules={name}={save_adapter(tmp_path / name, tiny, ord(name))}" for name in "ab"]
    served = daemon("serve", "--port=0", f"--target-model={tiny}", "--no-drafter", *modules)
    async with Client((await served.ready())["url"]) as gateway:
        replies = [await gateway.post(COMPLETIONS, **SHORT, model=model) for model in ("a", "b", None)]
        assert len({each["system_fingerprint"] for each in replies}) == 3
        assert f"adapter b of {tiny}: " in (await run_beside("status", f"--gateway={gateway.url}")).stdout
    served.process.terminate()
    assert await served.exit_code() == 0


def test_the_command_names_a_module_that_it_cannot_read(tmp_path):
    run("serve", f"--lora-modules=a={tmp_path}").assert_clean_failure("there is no adapter_config.json")
